// LambdaRank: each pair of a query's rows with different labels pulls its scores apart, in
// proportion to what swapping the two would change in the query's NDCG.
#pragma once

#include "common/fixed_point.h"
#include "common/random.h"

namespace gbdist {

// Added to the difference of a pair's discounts. Far down the list that difference is nearly 0,
// so without this the trees would learn from a query's first few rows alone.
constexpr double kDiscountOffset = 0.25;

// The score by which a query's member is put in order: its own, plus triangular noise of up to
// `width`. Trees then learn from orders near the present one too. The draw is keyed by the score,
// so that it changes from round to round and is the same on every rank.
GBDIST_INLINE double ordering_score(double score, i32 member, double width, u64 key) {
  if (width == 0.0) return score;
  const u64 bits = draw(key ^ to_bits(score + 0.0), member);
  const i64 difference = static_cast<i64>(bits >> 32) - static_cast<i64>(bits & 0xffffffffull);
  return score + width * (static_cast<double>(difference) * 0x1p-32);
}

// The order of a query: best score first, then the earlier row. Members are in global row order.
GBDIST_INLINE bool ranks_before(double score, i32 member, double other_score, i32 other_member) {
  return score > other_score || (score == other_score && member < other_member);
}

// The derivatives of the row at `place`. `scores` and `gains` are the query's, in ranked order;
// a gain is proportional to the label over the query's ideal DCG, and discounts[p] is 1 / log2(p +
// 2). Each row adds up its own pairs in a fixed order, so no floating-point sum is shared between
// threads. A pair counts only if one of its rows is among the `depth` best-scored.
GBDIST_INLINE Derivatives lambdarank_derivatives(const double* scores, const double* gains,
                                                 const double* discounts, i32 size, i32 place,
                                                 i32 depth) {
  Derivatives sum = {0.0, 0.0};
  const i32 end = place < depth ? size : depth;
  for (i32 other = 0; other < end; ++other) {
    const double advantage = gains[place] - gains[other];
    if (advantage == 0.0) continue;
    const double sign = advantage > 0.0 ? 1.0 : -1.0;
    const double weight =
        magnitude(advantage) * (magnitude(discounts[place] - discounts[other]) + kDiscountOffset);
    const double misordered = sigmoid(sign * (scores[other] - scores[place]));
    sum.gradient -= sign * (weight * misordered);
    sum.hessian += weight * (misordered * (1.0 - misordered));
  }
  return sum;
}

}  // namespace gbdist
