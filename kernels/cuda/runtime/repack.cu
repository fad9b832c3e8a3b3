// Copies between an array of any strides and its elements in C order, since NCCL takes only the
// latter.
#include "common/portable.h"

namespace gbdist {

template <typename Word>
GBDIST_INLINE void copy_word(char* to, const char* from) {
  *reinterpret_cast<Word*>(to) = *reinterpret_cast<const Word*>(from);
}

// `axes` holds a length and a stride in bytes for each axis, the innermost first. The array is
// seen as `count` words of `width` bytes.
extern "C" __global__ void repack(char* strided, char* packed, const i64* axes, i32 n_axes,
                                  i64 count, i32 width, bool unpack) {
  const i64 step = i64{gridDim.x} * blockDim.x;
  for (i64 i = i64{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step) {
    i64 rest = i, offset = 0;
    for (i32 axis = 0; axis < n_axes; ++axis) {
      offset += rest % axes[2 * axis] * axes[2 * axis + 1];
      rest /= axes[2 * axis];
    }
    char* to = unpack ? strided + offset : packed + i * width;
    const char* from = unpack ? packed + i * width : strided + offset;
    if (width == 8) copy_word<u64>(to, from);
    if (width == 4) copy_word<u32>(to, from);
    if (width == 2) copy_word<u16>(to, from);
    if (width == 1) copy_word<u8>(to, from);
  }
}

}  // namespace gbdist
