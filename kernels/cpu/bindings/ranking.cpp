// The loops of the metrics that depend on the rows' order by score.
#include <algorithm>
#include <numeric>
#include <vector>

#include "common/metrics/order.h"
#include "cpu/bindings/bindings.h"

namespace gbdist {
namespace {

// From the weights of the rows at or above each distinct score, in descending order of score.
void curve_terms(i32 curve, Input<i64> positives, Input<i64> negatives, Output<double> terms) {
  CurvePoint point = {0, 0, 0, 0};
  for (std::size_t i = 0; i < terms.size(); ++i) {
    const i64 above[] = {positives.data()[i], negatives.data()[i]};
    point = {above[0], above[1], above[0] - point.positives, above[1] - point.negatives};
    terms.data()[i] = curve_term(curve, point, positives.data()[terms.size() - 1]);
  }
}

// Query q is the stretch from starts[q] to starts[q + 1] of the other arrays.
void discounted_gains(Input<double> scores, Input<double> gains, Input<double> discounts,
                      Input<i64> starts, Output<double> totals) {
  std::vector<i64> members;
  std::vector<double> ranked_scores, ranked_gains;
  for (std::size_t query = 0; query < totals.size(); ++query) {
    const i64 start = starts.data()[query], size = starts.data()[query + 1] - start;
    members.resize(size);
    std::iota(members.begin(), members.end(), start);
    // A stable sort fixes the order of every sum, and stays within bounds if a score is NaN.
    std::stable_sort(members.begin(), members.end(),
                     [by = scores.data()](i64 a, i64 b) { return by[a] > by[b]; });
    ranked_scores.clear();
    ranked_gains.clear();
    for (const i64 member : members) {
      ranked_scores.push_back(scores.data()[member]);
      ranked_gains.push_back(gains.data()[member]);
    }
    totals.data()[query] =
        discounted_gain(ranked_scores.data(), ranked_gains.data(), discounts.data() + start, size);
  }
}

}  // namespace

void bind_ranking(nb::module_& module) {
  module.def("curve_terms", curve_terms, WithoutGil());
  module.def("discounted_gains", discounted_gains, WithoutGil());
}

}  // namespace gbdist
