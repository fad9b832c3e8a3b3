// The loop of NDCG. An eval set's scores come to the host for it, whatever the device.
#include <algorithm>
#include <vector>

#include "cpu/bindings/bindings.h"

namespace gbdist {
namespace {

struct QueryMember {
  double score;
  double gain;
};

// Tied members share their places' discounts.
double discounted_gain(std::vector<QueryMember>& members, const double* discounts) {
  // A stable sort fixes the order of every sum, and stays within bounds if a score is NaN.
  std::stable_sort(members.begin(), members.end(),
                   [](const QueryMember& a, const QueryMember& b) { return a.score > b.score; });
  double total = 0.0;
  for (std::size_t place = 0; place < members.size();) {
    const std::size_t first = place;
    double gain = 0.0, discount = 0.0;
    do {
      gain += members[place].gain;
      discount += discounts[place];
    } while (++place < members.size() && members[place].score == members[first].score);
    total += gain / static_cast<double>(place - first) * discount;
  }
  return total;
}

// Query q is the stretch from starts[q] to starts[q + 1] of the other arrays.
void discounted_gains(Input<double> scores, Input<double> gains, Input<double> discounts,
                      Input<i64> starts, Output<double> totals) {
  std::vector<QueryMember> members;
  for (std::size_t query = 0; query < totals.size(); ++query) {
    members.clear();
    for (i64 at = starts.data()[query]; at < starts.data()[query + 1]; ++at) {
      members.push_back({scores.data()[at], gains.data()[at]});
    }
    totals.data()[query] = discounted_gain(members, discounts.data() + starts.data()[query]);
  }
}

}  // namespace

void bind_ranking(nb::module_& module) {
  module.def("discounted_gains", discounted_gains, WithoutGil());
}

}  // namespace gbdist
