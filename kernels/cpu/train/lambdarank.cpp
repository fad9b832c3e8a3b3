#include "cpu/train/lambdarank.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "common/lambdarank.h"

namespace gbdist {

void rank_queries(ThreadPool& pool, const Queries& queries, const double* scores, i64 n_rows,
                  const double* foreign_scores, double* gradients, double* hessians) {
  pool.for_ranges(queries.n_queries, 16, [&](i64 begin, i64 end, int) {
    std::vector<i32> order;
    std::vector<double> ordering, ranked_scores, ranked_gains;
    for (i64 query = begin; query < end; ++query) {
      const i64 start = queries.starts[query];
      const i32 size = queries.starts[query + 1] - start;
      const i64* members = queries.members + start;
      const auto score = [&](i32 m) {
        return members[m] < n_rows ? scores[members[m]] : foreign_scores[members[m] - n_rows];
      };
      ordering.resize(size);
      for (i32 m = 0; m < size; ++m) {
        ordering[m] = ordering_score(score(m), m, queries.order_noise, queries.noise_key);
      }
      order.resize(size);
      std::iota(order.begin(), order.end(), 0);
      // Unlike std::sort, this stays within bounds if a score is NaN.
      std::stable_sort(order.begin(), order.end(),
                       [&](i32 a, i32 b) { return ranks_before(ordering[a], a, ordering[b], b); });
      ranked_scores.resize(size);
      ranked_gains.resize(size);
      for (i32 place = 0; place < size; ++place) {
        ranked_scores[place] = score(order[place]);
        ranked_gains[place] = queries.gains[start + order[place]];
      }
      for (i32 place = 0; place < size; ++place) {
        const i64 row = members[order[place]];
        if (row >= n_rows) continue;
        const Derivatives d = lambdarank_derivatives(ranked_scores.data(), ranked_gains.data(),
                                                     queries.discounts, size, place, queries.depth);
        gradients[row] = d.gradient;
        hessians[row] = d.hessian * queries.hessian_factor;
      }
    }
  });
}

}  // namespace gbdist
