#include "cpu/predict/ranks.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "cpu/predict/predict.h"
#include "cpu/runtime/dispatch.h"

namespace gbdist {
namespace {

constexpr i64 kMaxCounted = 64;

// For few thresholds, this beats halving with any vectors at all.
void rank_by_counting(const float* limits, i64 size, const float* values, u8* __restrict ranks) {
  constexpr i64 kWidth = 16;
  for (i64 first = 0; first < kRankedAtOnce; first += kWidth) {
    const float* x = values + first;
    i32 below[kWidth] = {};
    for (i64 k = 0; k < size; ++k) {
#pragma GCC unroll 4
      for (i64 i = 0; i < kWidth; ++i) below[i] += x[i] > limits[k];
    }
    for (i64 i = 0; i < kWidth; ++i) ranks[first + i] = x[i] != x[i] ? kMissingRank : below[i];
  }
}

template <typename T>
void rank_by_halving(const std::vector<double>& thresholds, const T* values, u8* ranks) {
  u32 below[kRankedAtOnce] = {};
  for (u32 step = thresholds.size() / 2; step > 0; step /= 2) {
    const double* probes = thresholds.data() + step - 1;
    for (i64 i = 0; i < kRankedAtOnce; ++i) below[i] += step & -u32{values[i] > probes[below[i]]};
  }
  for (i64 i = 0; i < kRankedAtOnce; ++i) {
    ranks[i] = values[i] != values[i] ? kMissingRank : below[i];
  }
}

#if defined(__x86_64__)
GBDIST_AVX512 void rank_avx512(const float* buckets, i32 bucket_size, const float* values,
                               u8* ranks) {
  constexpr int kLanes = 16, kVectors = kRankedAtOnce / kLanes;
  constexpr __mmask16 kAll = 0xffff;  // The forms without a mask make GCC 12 warn.
  const __m512 starts = _mm512_loadu_ps(buckets);
  __m512 x[kVectors];
  __m512i bucket[kVectors] = {}, rank[kVectors];
  for (int v = 0; v < kVectors; ++v) x[v] = _mm512_loadu_ps(values + v * kLanes);
  for (int step = kLanes / 2; step > 0; step /= 2) {
    for (int v = 0; v < kVectors; ++v) {
      const __m512i probe = _mm512_add_epi32(bucket[v], _mm512_set1_epi32(step));
      const __m512 limit = _mm512_maskz_permutexvar_ps(kAll, probe, starts);
      bucket[v] =
          _mm512_mask_mov_epi32(bucket[v], _mm512_cmp_ps_mask(x[v], limit, _CMP_GT_OQ), probe);
    }
  }
  for (int v = 0; v < kVectors; ++v) {
    rank[v] = _mm512_mullo_epi16(bucket[v], _mm512_set1_epi32(bucket_size));
  }
  for (i32 position = 1; position < bucket_size; ++position) {
    const __m512 limits = _mm512_loadu_ps(buckets + position * kLanes);
    for (int v = 0; v < kVectors; ++v) {
      const __m512 limit = _mm512_maskz_permutexvar_ps(kAll, bucket[v], limits);
      const __mmask16 above = _mm512_cmp_ps_mask(x[v], limit, _CMP_GT_OQ);
      rank[v] = _mm512_mask_add_epi32(rank[v], above, rank[v], _mm512_set1_epi32(1));
    }
  }
  for (int v = 0; v < kVectors; ++v) {
    const __mmask16 present = _mm512_cmp_ps_mask(x[v], x[v], _CMP_ORD_Q);
    const __m128i bytes = _mm512_mask_cvtepi32_epi8(_mm_set1_epi8(-1), present, rank[v]);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(ranks + v * kLanes), bytes);
  }
}

GBDIST_AVX2 void rank_avx2(const float* buckets, i32 bucket_size, const float* values, u8* ranks) {
  constexpr int kLanes = 8, kVectors = 4;
  const __m256 starts = _mm256_loadu_ps(buckets);
  for (i64 first = 0; first < kRankedAtOnce; first += kVectors * kLanes) {
    __m256 x[kVectors];
    __m256i bucket[kVectors] = {}, rank[kVectors];
    for (int v = 0; v < kVectors; ++v) x[v] = _mm256_loadu_ps(values + first + v * kLanes);
    for (int step = kLanes / 2; step > 0; step /= 2) {
      for (int v = 0; v < kVectors; ++v) {
        const __m256i probe = _mm256_add_epi32(bucket[v], _mm256_set1_epi32(step));
        const __m256 above =
            _mm256_cmp_ps(x[v], _mm256_permutevar8x32_ps(starts, probe), _CMP_GT_OQ);
        bucket[v] |= probe & _mm256_castps_si256(above);
      }
    }
    for (int v = 0; v < kVectors; ++v) {
      const __m256i missing = _mm256_castps_si256(_mm256_cmp_ps(x[v], x[v], _CMP_UNORD_Q));
      rank[v] = _mm256_mullo_epi16(bucket[v], _mm256_set1_epi32(bucket_size)) |
                (missing & _mm256_set1_epi32(kMissingRank));
    }
    for (i32 position = 1; position < bucket_size; ++position) {
      const __m256 limits = _mm256_loadu_ps(buckets + position * kLanes);
      for (int v = 0; v < kVectors; ++v) {
        const __m256 limit = _mm256_permutevar8x32_ps(limits, bucket[v]);
        rank[v] =
            _mm256_sub_epi32(rank[v], _mm256_castps_si256(_mm256_cmp_ps(x[v], limit, _CMP_GT_OQ)));
      }
    }
    // Packing works within each half of a vector, which the last step undoes.
    const __m256i bytes = _mm256_packus_epi16(_mm256_packus_epi32(rank[0], rank[1]),
                                              _mm256_packus_epi32(rank[2], rank[3]));
    _mm256_storeu_si256(
        reinterpret_cast<__m256i*>(ranks + first),
        _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }
}
#endif

// The least float that is not below `value`. Against a threshold that is a float, the two agree.
GBDIST_INLINE float round_up(double value) {
  const float nearest = static_cast<float>(value);
  const i32 bits = __builtin_bit_cast(i32, nearest);
  return __builtin_bit_cast(float, bits + (nearest < value ? (bits < 0 ? -1 : 1) : 0));
}

}  // namespace

ThresholdSearch::ThresholdSearch(std::vector<double> thresholds)
    : size_(thresholds.size()), thresholds_(std::move(thresholds)) {
  thresholds_.resize(i64{2} << (63 - __builtin_clzll(size_)), infinity());
  const InstructionSet instructions = instruction_set();
  const i64 n_lanes = instructions == InstructionSet::kAvx512 ? 16
                      : instructions == InstructionSet::kAvx2 ? 8
                                                              : 1;
  if (n_lanes == 1 && size_ > kMaxCounted) return;
  bucket_size_ = static_cast<i32>(size_ / n_lanes + 1);
  buckets_.resize(n_lanes * bucket_size_, __builtin_inff());
  for (i64 rank = 1; rank <= size_; ++rank) {
    const float limit = round_down<float>(thresholds_[rank - 1]);
    buckets_[rank % bucket_size_ * n_lanes + rank / bucket_size_] = limit;
    fits_float_ &= limit == thresholds_[rank - 1];
  }
}

void ThresholdSearch::rank(const float* values, u8* ranks) const {
  if (buckets_.empty()) return rank_by_halving(thresholds_, values, ranks);
#if defined(__x86_64__)
  if (instruction_set() != InstructionSet::kBaseline) {
    const bool is_wide = instruction_set() == InstructionSet::kAvx512;
    return (is_wide ? rank_avx512 : rank_avx2)(buckets_.data(), bucket_size_, values, ranks);
  }
#endif
  rank_by_counting(buckets_.data() + 1, size_, values, ranks);
}

void ThresholdSearch::rank(const double* values, u8* ranks) const {
  if (buckets_.empty() || !fits_float_) return rank_by_halving(thresholds_, values, ranks);
  float rounded[kRankedAtOnce];
  vectorised([&] {
    for (i64 i = 0; i < kRankedAtOnce; ++i) rounded[i] = round_up(values[i]);
  });
  rank(rounded, ranks);
}

}  // namespace gbdist
