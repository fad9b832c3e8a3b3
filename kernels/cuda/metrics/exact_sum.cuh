// A block's part of an exact sum, in the form of common/exact_sum.h.
#pragma once

#include "common/exact_sum.h"
#include "cuda/runtime/threads.cuh"

namespace gbdist {

// Lives in shared memory. Most terms fall on the same few limbs, so each lane has its own copy.
// All of the block's threads call `clear` and `flush`.
struct BlockSum {
  u32 low[kExactLimbs * kWarp];
  i32 high[kExactLimbs * kWarp];

  GBDIST_INLINE void clear() {
    for (i32 i = threadIdx.x; i < kExactLimbs * kWarp; i += blockDim.x) {
      low[i] = kCellZero;
      high[i] = 0;
    }
    __syncthreads();
  }

  GBDIST_INLINE void add(double value) {
    const ExactTerm term = exact_term(value);
#pragma unroll
    for (i32 digit = 0; digit < 3; ++digit) {
      const i32 cell = (term.first + digit) * kWarp + lane();
      atomicAdd(&high[cell], add_to_cell(&low[cell], term.digits[digit]));
    }
  }

  GBDIST_INLINE void flush(i64* limbs) const {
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
};

}  // namespace gbdist
