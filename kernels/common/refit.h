// Leaf values for losses with no useful hessian: a quantile of the leaf's residuals, found digit
// by digit from integer counts that ranks can add up.
#pragma once

#include "common/fixed_point.h"

namespace gbdist {

// An unsigned integer that sorts in the same order as the double does.
GBDIST_INLINE u64 ordered_key(double x) {
  const u64 bits = to_bits(x + 0.0);  // Adding 0 turns -0 into +0.
  return bits & kSignBit ? ~bits : bits | kSignBit;
}

// The `width` bits of the residual's key that follow its first `known`, or -1 if those first bits
// are not the leaf's `prefix`.
GBDIST_INLINE i32 residual_digit(double residual, u64 prefix, i32 known, i32 width) {
  const u64 leading = ordered_key(residual) >> (64 - known - width);
  return (leading >> width) == prefix ? static_cast<i32>(leading & ((1u << width) - 1)) : -1;
}

// A row's weighted distance from `centre` in units of delta * 2^-kGradientBits, cut off at delta.
GBDIST_INLINE i64 clipped_residual(double residual, double centre, double delta, double weight) {
  const double share = clamp((residual - centre) / delta, -1.0, 1.0);
  return weigh(nearest_integer(share * (1 << kGradientBits)), weight);
}

}  // namespace gbdist
