// What the host compiler and NVRTC both need. NVRTC has no standard library, so nothing in
// kernels/common includes one.
#pragma once

#if defined(__CUDACC__) || defined(__CUDACC_RTC__)
#define GBDIST_INLINE __device__ __forceinline__
#else
#define GBDIST_INLINE inline __attribute__((always_inline))
#endif

namespace gbdist {

using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

#if defined(__CUDACC__) || defined(__CUDACC_RTC__)
GBDIST_INLINE u64 to_bits(double x) { return static_cast<u64>(__double_as_longlong(x)); }
GBDIST_INLINE double from_bits(u64 bits) { return __longlong_as_double(static_cast<i64>(bits)); }
GBDIST_INLINE u32 float_bits(float x) { return __float_as_uint(x); }
GBDIST_INLINE float float_from_bits(u32 bits) { return __uint_as_float(bits); }
GBDIST_INLINE double round_to_even(double x) { return ::rint(x); }
#else
GBDIST_INLINE u64 to_bits(double x) { return __builtin_bit_cast(u64, x); }
GBDIST_INLINE double from_bits(u64 bits) { return __builtin_bit_cast(double, bits); }
GBDIST_INLINE u32 float_bits(float x) { return __builtin_bit_cast(u32, x); }
GBDIST_INLINE float float_from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
GBDIST_INLINE double round_to_even(double x) { return __builtin_rint(x); }
#endif

constexpr u64 kInfinityBits = 0x7ff0000000000000ull;
constexpr u64 kSignBit = 0x8000000000000000ull;

GBDIST_INLINE double infinity() { return from_bits(kInfinityBits); }
GBDIST_INLINE double not_a_number() { return from_bits(0x7ff8000000000000ull); }
GBDIST_INLINE double magnitude(double x) { return from_bits(to_bits(x) & ~kSignBit); }

// Plain comparisons: the built-in min and max treat NaN and -0 differently on each device.
template <typename T>
GBDIST_INLINE T smaller(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
GBDIST_INLINE T larger(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
GBDIST_INLINE T clamp(T x, T low, T high) {
  return smaller(larger(x, low), high);
}

}  // namespace gbdist
