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

// Of the numbers whose `ordered_key` starts with these bits, the smallest in magnitude.
GBDIST_INLINE double nearest_zero(u64 prefix, i32 bits) {
  const u64 key = prefix << (64 - bits);
  return from_bits(key & kSignBit ? key ^ kSignBit : ~prefix << (64 - bits));
}

// The `width` bits of the residual's key that follow its first `known`, or -1 if those first bits
// are not the leaf's `prefix`.
GBDIST_INLINE i32 residual_digit(double residual, u64 prefix, i32 known, i32 width) {
  const u64 leading = ordered_key(residual) >> (64 - known - width);
  return (leading >> width) == prefix ? static_cast<i32>(leading & ((1u << width) - 1)) : -1;
}

// The search for a quantile of each node's residuals. Arrays are indexed by node.
struct Selection {
  u64* prefixes;   // The digits of the quantile's key that are known. They start at 0.
  i64* remaining;  // The weight up to the quantile, of the residuals that have those digits.
  i64* totals;     // The weight of all the node's residuals.
  double* values;  // The quantile, to the digits that are known; 0 for a node with no rows.
  double quantile;
  i32 upper;  // Whether to take the upper of two residuals between which the quantile falls.
  i32 width;  // The bits of a digit.

  // Takes the node's weights by the digit that follows the first `known` bits, over all ranks.
  GBDIST_INLINE void select_digit(i64 node, const i64* counts, i32 known) const {
    if (known == 0) {
      i64 total = 0;
      for (i32 digit = 0; digit < 1 << width; ++digit) total += counts[digit];
      totals[node] = total;
      remaining[node] = place(total);
    }
    i32 digit = 0;
    i64 rest = remaining[node];
    while (digit + 1 < 1 << width && counts[digit] < rest) rest -= counts[digit++];
    remaining[node] = rest;
    prefixes[node] = prefixes[node] << width | digit;
    values[node] = totals[node] > 0 ? nearest_zero(prefixes[node], known + width) : 0.0;
  }

  // The cumulative weight at which the quantile lies.
  GBDIST_INLINE i64 place(i64 total) const {
    const double share = quantile * total, whole = static_cast<i64>(share);
    return clamp(static_cast<i64>(upper || whole < share ? whole + 1.0 : whole), 1ll, total);
  }
};

// A row's weighted distance from `centre` in units of delta * 2^-kGradientBits, cut off at delta.
GBDIST_INLINE i64 clipped_residual(double residual, double centre, double delta, double weight) {
  const double share = clamp((residual - centre) / delta, -1.0, 1.0);
  return weigh(nearest_integer(share * (1 << kGradientBits)), weight);
}

}  // namespace gbdist
