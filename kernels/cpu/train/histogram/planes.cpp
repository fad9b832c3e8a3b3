#include "cpu/train/histogram/planes.h"

#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace gbdist {
namespace {

#if defined(__x86_64__)
// A shuffle picks from 16 bytes, so each half of a row is offered to every place. An index with its
// top bit set picks nothing.
GBDIST_AVX2 void copy_shuffled(Block block, const u8* places, const u32* rows, i64 size, u8* to) {
  static_assert(kBlockColumns == sizeof(__m256i));
  const __m256i wanted = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(places));
  const __m256i from_low = _mm256_add_epi8(wanted, _mm256_set1_epi8(0x70));
  const __m256i from_high = _mm256_sub_epi8(wanted, _mm256_set1_epi8(16));
  const i64 second = block.row_bytes > 16;
  for (i64 i = 0; i < size; ++i, to += kBlockColumns) {
    const auto* halves =
        reinterpret_cast<const __m128i*>(block.cells + i64{rows[i]} * block.row_bytes);
    const __m256i low = _mm256_broadcastsi128_si256(_mm_loadu_si128(halves));
    const __m256i high = _mm256_broadcastsi128_si256(_mm_loadu_si128(halves + second));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                        _mm256_shuffle_epi8(low, from_low) | _mm256_shuffle_epi8(high, from_high));
  }
}
#endif

// Reading far past a short row would wait for a cache line that was not prefetched.
template <i32 kBytes, typename Bin>
void copy_whole(Block block, const u32* rows, i64 size, Bin* to) {
  if constexpr (kBytes > 8) {
    if (block.row_bytes < kBytes) return copy_whole<kBytes / 2>(block, rows, size, to);
  }
#pragma GCC unroll 4
  for (i64 i = 0; i < size; ++i) {
    std::memcpy(to + i * kBlockColumns, block.cells + i64{rows[i]} * block.row_bytes, kBytes);
  }
}

}  // namespace

Planes::Planes(const Block& block, const i32* columns, i32 n_columns)
    : block_(block), n_columns_(n_columns), count_(divide_up(n_columns, kPlaneColumns)) {
  for (i32 i = 0; i < n_columns; ++i) places_[i] = columns[i] - block.first_column;
  for (i32 plane = 0; plane < count_; ++plane) {
    has_gaps_ |= places_[first(plane + 1) - 1] - places_[first(plane)] >= width(plane);
  }
}

template <typename Bin>
void Planes::copy_rows(const u32* rows, i32 size, Bin* to) const {
  if (!has_gaps_) return copy_whole<kBlockColumns * sizeof(Bin)>(block_, rows, size, to);
#if defined(__x86_64__)
  if constexpr (sizeof(Bin) == 1) {
    if (instruction_set() >= InstructionSet::kAvx2)
      return copy_shuffled(block_, places_, rows, size, to);
  }
#endif
  for (i64 i = 0; i < size; ++i, to += kBlockColumns) {
    const Bin* row = reinterpret_cast<const Bin*>(block_.cells + i64{rows[i]} * block_.row_bytes);
#pragma GCC unroll 4
    for (i32 k = 0, end = n_columns_; k < end; ++k) to[k] = row[places_[k]];
  }
}

template void Planes::copy_rows(const u32*, i32, u8*) const;
template void Planes::copy_rows(const u32*, i32, u16*) const;

}  // namespace gbdist
