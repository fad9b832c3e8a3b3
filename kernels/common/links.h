// From a row's raw scores to its predictions. The scores are scores[0], scores[stride], and so on.
#pragma once

#include "common/losses.h"

namespace gbdist {

// For the links that take each score by itself.
GBDIST_INLINE double linked(i32 link, double score) {
  return link == kExpLink ? portable_exp(score) : link == kSigmoidLink ? sigmoid(score) : score;
}

// Where sorting the scores puts that of `output`.
GBDIST_INLINE i32 sorted_place(i32 n_outputs, const double* scores, i64 stride, i32 output) {
  const double score = scores[output * stride];
  i32 place = 0;
  for (i32 j = 0; j < n_outputs; ++j) {
    place += scores[j * stride] < score || (scores[j * stride] == score && j < output);
  }
  return place;
}

GBDIST_INLINE i32 predicted_class(i32 n_outputs, const double* scores, i64 stride) {
  if (n_outputs == 1) return scores[0] > 0.0;
  i32 best = 0;
  for (i32 k = 1; k < n_outputs; ++k) best = scores[k * stride] > scores[best * stride] ? k : best;
  return best;
}

}  // namespace gbdist
