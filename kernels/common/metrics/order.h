// Metrics of the rows' order by score, by scikit-learn's definitions.
//
// The area under a ROC or precision-recall curve is a sum over the distinct scores. Weights are
// integers, so a term does not depend on the order or the ranks of the rows that tie.
#pragma once

#include "common/portable.h"

namespace gbdist {

enum Curve : i32 { kRocCurve, kPrecisionCurve };

// The weights of the positive and negative rows that have one score or a higher, and of those that
// have just that score.
struct CurvePoint {
  i64 positives;
  i64 negatives;
  i64 tied_positives;
  i64 tied_negatives;
};

// Whether positive rows, and not negative ones, give the curve its width.
GBDIST_INLINE bool advances_on_positives(i32 curve) { return curve == kPrecisionCurve; }

// A point's part of the area, times the weight of all rows that give the curve its width.
GBDIST_INLINE double curve_term(i32 curve, const CurvePoint& point, i64 all_positives) {
  const double positives = point.positives, tied_positives = point.tied_positives;
  if (curve == kPrecisionCurve) {
    return tied_positives * (positives / static_cast<double>(point.positives + point.negatives));
  }
  const double height = (positives - tied_positives / 2.0) / static_cast<double>(all_positives);
  return static_cast<double>(point.tied_negatives) * height;
}

// The DCG of a query whose members are in ranked order. Those that tie share their discounts.
GBDIST_INLINE double discounted_gain(const double* scores, const double* gains,
                                     const double* discounts, i64 size) {
  double total = 0.0;
  for (i64 place = 0; place < size;) {
    const i64 first = place;
    double gain = 0.0, discount = 0.0;
    do {
      gain += gains[place];
      discount += discounts[place];
    } while (++place < size && scores[place] == scores[first]);
    total += gain / static_cast<double>(place - first) * discount;
  }
  return total;
}

}  // namespace gbdist
