// One row's term of each metric that is a weighted mean, by scikit-learn's definitions.
#pragma once

#include "common/links.h"

namespace gbdist {

GBDIST_INLINE double portable_power(double x, double exponent) {
  return x > 0.0 ? portable_exp(exponent * portable_log(x)) : 0.0;
}

GBDIST_INLINE double deviance(double power, double label, double mean) {
  if (!(mean > 0.0)) return infinity();
  if (power == 1.0) {
    return 2.0 * ((label > 0.0 ? label * portable_log(label / mean) : 0.0) - label + mean);
  }
  if (power == 2.0) return 2.0 * (portable_log(mean / label) + label / mean - 1.0);
  return 2.0 * (portable_power(label, 2.0 - power) / ((1.0 - power) * (2.0 - power)) -
                label * portable_power(mean, 1.0 - power) / (1.0 - power) +
                portable_power(mean, 2.0 - power) / (2.0 - power));
}

// The mean over outputs. Predictions are sorted, so the j-th smallest answers the j-th quantile.
GBDIST_INLINE double pinball(const double* quantiles, i32 n_outputs, double label,
                             const double* scores, i64 stride) {
  double total = 0.0;
  for (i32 k = 0; k < n_outputs; ++k) {
    const double score = scores[k * stride];
    const i32 place = sorted_place(n_outputs, scores, stride, k);
    total += (label - score) * (label > score ? quantiles[place] : quantiles[place] - 1.0);
  }
  return total / n_outputs;
}

GBDIST_INLINE double log_loss(i32 n_outputs, double label, const double* scores, i64 stride) {
  constexpr double kEpsilon = 0x1p-52;
  const double probability = n_outputs == 1
                                 ? sigmoid(label > 0.0 ? scores[0] : -scores[0])
                                 : softmax_of(scores, stride, n_outputs)
                                       .probability(scores[static_cast<i64>(label) * stride]);
  return -portable_log(clamp(probability, kEpsilon, 1.0 - kEpsilon));
}

// The row's raw scores are scores[0], scores[stride], and so on.
GBDIST_INLINE double metric_term(const Metric& metric, const double* quantiles, double label,
                                 const double* scores, i64 stride) {
  switch (metric.kind) {
    case kPinballMetric:
      return pinball(quantiles, metric.n_outputs, label, scores, stride);
    case kLogLossMetric:
      return log_loss(metric.n_outputs, label, scores, stride);
    case kErrorMetric:
      return predicted_class(metric.n_outputs, scores, stride) != label;
    default:
      break;
  }
  const double prediction = linked(metric.link, scores[0]);
  const double error = magnitude(prediction - label);
  switch (metric.kind) {
    case kSquaredMetric:
      return error * error;
    case kHuberMetric:
      return error <= metric.parameter ? 0.5 * error * error
                                       : metric.parameter * (error - 0.5 * metric.parameter);
    case kDevianceMetric:
      return deviance(metric.parameter, label, prediction);
    default:
      return error;
  }
}

}  // namespace gbdist
