#include "cpu/train/histogram/planes.h"

#include <algorithm>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "cpu/runtime/dispatch.h"

namespace gbdist {

void Planes::add(const u8* columns, i32 n_columns) {
  const i32 first = starts_[count_], n_planes = divide_up(n_columns, kPlaneColumns);
  std::copy_n(columns, n_columns, columns_ + first);
  for (i32 p = 1; p <= n_planes; ++p) starts_[++count_] = first + p * n_columns / n_planes;
}

template <typename Bin, i32 kPlanes>
void Planes::copy_stretches(const Block& block, const u32* rows, i32 size) {
  if constexpr (kPlanes > 1) {
    if (count_ < kPlanes) return copy_stretches<Bin, kPlanes - 1>(block, rows, size);
  }
  constexpr i64 kBytes = kPlaneColumns * sizeof(Bin);
  i64 starts[kPlanes];  // Local copies, which the stores below can't alias.
  for (i32 p = 0; p < kPlanes; ++p) starts[p] = *columns(p) * sizeof(Bin);
  const Block source = block;
  for (i64 i = 0; i < size; ++i) {
    const u8* row = source.cells + i64{rows[i]} * source.row_bytes;
#pragma GCC unroll 5
    for (i32 p = 0; p < kPlanes; ++p) std::memcpy(cells_[p] + i * kBytes, row + starts[p], kBytes);
  }
}

#if defined(__x86_64__)
// A shuffle picks from 16 bytes, so each half of a row is offered to every place of two planes.
template <i32 kPairs>
GBDIST_AVX2 void Planes::copy_shuffled(const Block& block, const u32* rows, i32 size) {
  if constexpr (kPairs > 1) {
    if (count_ <= 2 * kPairs - 2) return copy_shuffled<kPairs - 1>(block, rows, size);
  }
  u8 picks[2][kPairs][16];
  std::memset(picks, 0x80, sizeof(picks));  // Which picks nothing.
  for (i32 p = 0; p < count_; ++p) {
    for (i32 k = 0; k < width(p); ++k) {
      picks[columns(p)[k] / 16][p / 2][p % 2 * kPlaneColumns + k] = columns(p)[k] % 16;
    }
  }
  __m128i masks[2][kPairs];
  std::memcpy(masks, picks, sizeof(picks));
  const Block source = block;
  for (i64 i = 0; i < size; ++i) {
    const u8* row = source.cells + i64{rows[i]} * source.row_bytes;
    const __m128i low = _mm_loadu_si128(reinterpret_cast<const __m128i*>(row));
    const __m128i high = _mm_loadu_si128(reinterpret_cast<const __m128i*>(row + 16));
#pragma GCC unroll 3
    for (i32 pair = 0; pair < kPairs; ++pair) {
      const __m128i both =
          _mm_shuffle_epi8(low, masks[0][pair]) | _mm_shuffle_epi8(high, masks[1][pair]);
      _mm_storel_epi64(reinterpret_cast<__m128i*>(cells_[2 * pair] + i * kPlaneColumns), both);
      if (2 * pair + 1 == kMostPlanes) break;
      _mm_storeh_pi(reinterpret_cast<__m64*>(cells_[2 * pair + 1] + i * kPlaneColumns),
                    _mm_castsi128_ps(both));
    }
  }
}
#endif

template <typename Bin>
void Planes::copy_rows(const Block& block, const u32* rows, i32 size) {
  bool stretches = true;
  for (i32 p = 0; p < count_; ++p) stretches &= columns(p)[width(p) - 1] - *columns(p) < width(p);
  if (stretches) return copy_stretches<Bin>(block, rows, size);
#if defined(__x86_64__)
  if (sizeof(Bin) == 1 && instruction_set() >= InstructionSet::kAvx2) {
    return copy_shuffled(block, rows, size);
  }
#endif
  const i64 stride = block.row_bytes / sizeof(Bin);
  const Bin* source = reinterpret_cast<const Bin*>(block.cells);
  for (i32 p = 0; p < count_; ++p) {
    i64 at[kPlaneColumns];
    for (i32 k = 0; k < kPlaneColumns; ++k) at[k] = columns(p)[smaller(k, width(p) - 1)];
    Bin* plane = reinterpret_cast<Bin*>(cells_[p]);
    for (i64 i = 0; i < size; ++i) {
      const Bin* row = source + rows[i] * stride;
#pragma GCC unroll 8
      for (i32 k = 0; k < kPlaneColumns; ++k) plane[i * kPlaneColumns + k] = row[at[k]];
    }
  }
}

template void Planes::copy_rows<u8>(const Block&, const u32*, i32);
template void Planes::copy_rows<u16>(const Block&, const u32*, i32);

}  // namespace gbdist
