// The reductions that NCCL lacks: bitwise ones, and any on 16-bit integers. The communicator
// gathers every rank's buffer, and one of these kernels folds them.
#include "common/portable.h"

namespace gbdist {

// In the order of FOLDS in gbdist/distributed/nccl/collectives.py.
enum class Fold : i32 { kAnd, kOr, kXor, kSum, kMin, kMax };

template <typename T>
GBDIST_INLINE T combine(Fold fold, T a, T b) {
  if (fold == Fold::kAnd) return a & b;
  if (fold == Fold::kOr) return a | b;
  if (fold == Fold::kXor) return a ^ b;
  if (fold == Fold::kSum) return a + b;
  return fold == Fold::kMin ? smaller(a, b) : larger(a, b);
}

// `gathered` holds `count` elements from each rank in turn.
template <typename T>
GBDIST_INLINE void fold_ranks(const T* gathered, T* out, i64 count, i32 n_ranks, Fold fold) {
  const i64 step = i64{gridDim.x} * blockDim.x;
  for (i64 i = i64{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step) {
    T total = gathered[i];
    for (i32 rank = 1; rank < n_ranks; ++rank) {
      total = combine(fold, total, gathered[rank * count + i]);
    }
    out[i] = total;
  }
}

#define GBDIST_FOLD_KERNEL(name, T)                                                               \
  extern "C" __global__ void name(const T* gathered, T* out, i64 count, i32 n_ranks, Fold fold) { \
    fold_ranks(gathered, out, count, n_ranks, fold);                                              \
  }

GBDIST_FOLD_KERNEL(fold_uint8, u8)
GBDIST_FOLD_KERNEL(fold_int16, short)
GBDIST_FOLD_KERNEL(fold_uint16, u16)
GBDIST_FOLD_KERNEL(fold_uint64, u64)

}  // namespace gbdist
