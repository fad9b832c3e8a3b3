// The exact sum of a metric over rows, or over queries. `limbs` start at 0.
#include "common/metrics/means.h"
#include "common/metrics/order.h"
#include "cuda/metrics/exact_sum.cuh"

using namespace gbdist;

// `scores` is (outputs, rows).
extern "C" __global__ void __launch_bounds__(kBlock)
    sum_metric(Metric metric, const double* quantiles, const double* labels, const double* weights,
               const double* scores, i64 n_rows, i64* limbs) {
  __shared__ BlockSum sum;
  sum.clear();
  for (i64 row = grid_thread(); row < n_rows; row += grid_threads()) {
    const double value = metric_term(metric, quantiles, labels + row, scores + row, n_rows);
    sum.add(weights ? value * weights[row] : value);
  }
  sum.flush(limbs);
}

// `scores` and `gains` are the members', as `order_queries` of lambdarank.cu leaves them.
extern "C" __global__ void __launch_bounds__(kBlock)
    sum_ndcg(const i64* starts, const double* scores, const double* gains, const double* discounts,
             const double* weights, i64 n_queries, i64* limbs) {
  __shared__ BlockSum sum;
  sum.clear();
  for (i64 query = grid_thread(); query < n_queries; query += grid_threads()) {
    const i64 start = starts[query], size = starts[query + 1] - start;
    sum.add(discounted_gain(scores + start, gains + start, discounts, size) * weights[query]);
  }
  sum.flush(limbs);
}
