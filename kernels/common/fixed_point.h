// Derivatives as integers, so that sums over rows don't depend on their order.
#pragma once

#include "common/elementary.h"
#include "common/records.h"

namespace gbdist {

// No fixed-point derivative is larger than 2^kGradientBits before weighting.
constexpr i32 kGradientBits = 24;

struct Derivatives {
  double gradient;
  double hessian;
};

// The largest absolute values of one output's derivatives, as the bits of doubles. Those sort as
// the numbers do, with NaN last, so an integer maximum finds them on any device and across ranks.
struct Peaks {
  i64 gradient;
  i64 hessian;
};

GBDIST_INLINE i64 peak_of(double x) { return static_cast<i64>(to_bits(x) & ~kSignBit); }

// The exponent e for which peak * 2^e is in (2^(kGradientBits - 1), 2^kGradientBits], or the
// largest that a double has if the peak is too small for that.
GBDIST_INLINE i32 fixed_point_exponent(i64 peak) {
  const i32 ceiling = static_cast<i32>((peak + (1ull << 52) - 1) >> 52) - 1023;
  return smaller(kGradientBits - ceiling, 1023);
}

struct Scales {
  double gradient;
  double hessian;
};

GBDIST_INLINE Scales scales_of(const Peaks& peaks) {
  return {power_of_two(fixed_point_exponent(peaks.gradient)),
          power_of_two(fixed_point_exponent(peaks.hessian))};
}

GBDIST_INLINE bool peaks_are_finite(const Peaks& peaks) {
  return static_cast<u64>(larger(peaks.gradient, peaks.hessian)) < kInfinityBits;
}

// Rounds to nearest, ties to even, for |x| < 2^31. Unlike a cast, it is defined for any x.
GBDIST_INLINE i32 nearest_integer(double x) { return static_cast<i32>(to_bits(x + 0x1.8p52)); }

GBDIST_INLINE GradientPair to_fixed_point(const Derivatives& d, const Scales& scales) {
  return {nearest_integer(d.gradient * scales.gradient),
          larger(nearest_integer(d.hessian * scales.hessian), 1)};
}

// Weighting comes after rounding, so a weight of k adds exactly what k copies of the row would.
GBDIST_INLINE i64 weigh(i32 fixed, double weight) {
  return static_cast<i64>(round_to_even(fixed * weight));
}

// The same, for what must stay positive: hessians and the weights themselves.
GBDIST_INLINE i64 weigh_positive(i32 fixed, double weight) {
  return larger(weigh(fixed, weight), 1ll);
}

}  // namespace gbdist
