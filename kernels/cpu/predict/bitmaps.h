// One bit for each row of a block, in the widest vectors that the processor has. Row 64 * i + p is
// bit i of byte p: in that order, bytes turn into bitmaps and back by shifts within a word.
#pragma once

#include <memory>

#include "common/portable.h"
#include "cpu/runtime/dispatch.h"

namespace gbdist {

constexpr i64 kBitmapRows = 512;
constexpr i64 kBitmapWords = kBitmapRows / 64;

template <int kVectorBytes>
struct Bitmap {
  typedef u64 Vector __attribute__((vector_size(kVectorBytes), may_alias));
  static constexpr int kVectors = kBitmapRows / 8 / kVectorBytes;

  Vector vectors[kVectors];

  // Addresses must be multiples of 64.
  static GBDIST_INLINE Bitmap load(const void* address) {
    return make([&](Vector& out, int i) { out = static_cast<const Vector*>(address)[i]; });
  }
  GBDIST_INLINE void store(void* address) const {
    for (int i = 0; i < kVectors; ++i) static_cast<Vector*>(address)[i] = vectors[i];
  }
  static GBDIST_INLINE Bitmap repeat(u64 word) {
    return make([&](Vector& out, int) { out = Vector{} + word; });
  }

  GBDIST_INLINE Bitmap operator&(const Bitmap& other) const {
    return make([&](Vector& out, int i) { out = vectors[i] & other.vectors[i]; });
  }
  GBDIST_INLINE Bitmap operator|(const Bitmap& other) const {
    return make([&](Vector& out, int i) { out = vectors[i] | other.vectors[i]; });
  }
  GBDIST_INLINE Bitmap operator^(const Bitmap& other) const {
    return make([&](Vector& out, int i) { out = vectors[i] ^ other.vectors[i]; });
  }
  // These two shift each word by itself.
  GBDIST_INLINE Bitmap operator<<(int bits) const {
    return make([&](Vector& out, int i) { out = vectors[i] << bits; });
  }
  GBDIST_INLINE Bitmap operator>>(int bits) const {
    return make([&](Vector& out, int i) { out = vectors[i] >> bits; });
  }

 private:
  template <typename Fill>
  static GBDIST_INLINE Bitmap make(Fill fill) {
    Bitmap result;
    for (int i = 0; i < kVectors; ++i) fill(result.vectors[i], i);
    return result;
  }
};

// Transposes squares of kSize by kSize bits in kSize consecutive bitmaps: within each field of
// kSize bits, bit j of bitmap i changes places with bit i of bitmap j.
template <typename Bits, int kSize, int kStep = kSize / 2>
GBDIST_INLINE void transpose_bits(u64* bitmaps) {
  const Bits low_halves = Bits::repeat(~0ull / ((1ull << kStep) + 1));
  for (int pair = 0; pair < kSize / 2; ++pair) {
    u64* const first = bitmaps + (pair + (pair & -kStep)) * kBitmapWords;
    u64* const second = first + kStep * kBitmapWords;
    const Bits upper = Bits::load(first), lower = Bits::load(second);
    const Bits differences = ((upper >> kStep) ^ lower) & low_halves;
    (upper ^ (differences << kStep)).store(first);
    (lower ^ differences).store(second);
  }
  if constexpr (kStep > 1) transpose_bits<Bits, kSize, kStep / 2>(bitmaps);
}

// Like `vectorised`. The body's argument is a null pointer to the Bitmap type that it should use.
template <typename Body>
void with_bitmaps(Body body) {
#if defined(__x86_64__)
  if (instruction_set() == InstructionSet::kAvx512) {
    return run_avx512([&] { body(static_cast<Bitmap<64>*>(nullptr)); });
  }
  if (instruction_set() == InstructionSet::kAvx2) {
    return run_avx2([&] { body(static_cast<Bitmap<32>*>(nullptr)); });
  }
#endif
  body(static_cast<Bitmap<16>*>(nullptr));
}

// Uninitialised memory for some bitmaps.
class BitmapBuffer {
 public:
  explicit BitmapBuffer(i64 n_bitmaps) : lines_(new Line[n_bitmaps + 1]) {}
  u64* words() const { return reinterpret_cast<u64*>(lines_.get()); }

 private:
  struct alignas(64) Line {
    u64 words[kBitmapWords];
  };
  std::unique_ptr<Line[]> lines_;
};

}  // namespace gbdist
