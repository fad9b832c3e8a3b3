// The exact sum of a metric over rows.
#include "common/exact_sum.h"
#include "common/metrics.h"
#include "cuda/runtime/threads.cuh"

using namespace gbdist;

// `scores` is (outputs, rows), and `limbs` start at 0.
extern "C" __global__ void __launch_bounds__(kBlock)
    sum_metric(Metric metric, const double* quantiles, const double* labels, const double* weights,
               const double* scores, i64 n_rows, i64* limbs) {
  // Most terms fall on the same few limbs, so each lane has its own copy of them.
  __shared__ u32 low[kExactLimbs * kWarp];
  __shared__ i32 high[kExactLimbs * kWarp];
  for (i32 i = threadIdx.x; i < kExactLimbs * kWarp; i += blockDim.x) {
    low[i] = kCellZero;
    high[i] = 0;
  }
  __syncthreads();
  for (i64 row = grid_thread(); row < n_rows; row += grid_threads()) {
    const double value = metric_term(metric, quantiles, labels[row], scores + row, n_rows);
    const ExactTerm term = exact_term(weights ? value * weights[row] : value);
#pragma unroll
    for (i32 digit = 0; digit < 3; ++digit) {
      const i32 cell = (term.first + digit) * kWarp + lane();
      atomicAdd(&high[cell], add_to_cell(&low[cell], term.digits[digit]));
    }
  }
  __syncthreads();
  for (i32 limb = threadIdx.x; limb < kExactLimbs; limb += blockDim.x) {
    i64 total = 0;
    for (i32 copy = 0; copy < kWarp; ++copy) {
      const i32 cell = limb * kWarp + (copy + limb) % kWarp;
      total += cell_value(low[cell]) + carried(high[cell]);
    }
    add_global(&limbs[limb], total);
  }
}
