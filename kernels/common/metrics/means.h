// One row's term of each metric that is a weighted mean, by scikit-learn's definitions.
#pragma once

#include "common/links.h"
#include "common/survival/aft.h"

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
GBDIST_INLINE double pinball(const double* quantiles, i32 link, i32 n_outputs, double label,
                             const double* scores, i64 stride) {
  double total = 0.0;
  for (i32 k = 0; k < n_outputs; ++k) {
    const double score = linked(link, scores[k * stride]);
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

// For one label, and the `n_outputs` raw scores that answer it.
GBDIST_INLINE double label_term(const Metric& metric, const double* quantiles, i32 n_outputs,
                                double label, const double* scores, i64 stride) {
  switch (metric.kind) {
    case kPinballMetric:
      return pinball(quantiles, metric.link, n_outputs, label, scores, stride);
    case kLogLossMetric:
      return log_loss(n_outputs, label, scores, stride);
    case kErrorMetric:
      return predicted_class(n_outputs, scores, stride) != label;
    case kCrossEntropyMetric:
      return label * log_loss(1, 1.0, scores, stride) +
             (1.0 - label) * log_loss(1, 0.0, scores, stride);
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
    case kPercentageMetric:
      return error / larger(magnitude(label), 0x1p-52);
    case kExpectileMetric:
      return (label > prediction ? metric.parameter : 1.0 - metric.parameter) * (error * error);
    default:
      return error;
  }
}

// The row's raw scores are scores[0], scores[stride], and so on, as are its labels if it has
// several. The term of several targets is the mean of theirs.
GBDIST_INLINE double metric_term(const Metric& metric, const double* quantiles,
                                 const double* labels, const double* scores, i64 stride) {
  if (metric.kind == kAftMetric) {
    return aft_likelihood(metric.noise, metric.parameter, labels[0], labels[stride], scores[0])
        .loss;
  }
  if (!metric.own_labels)
    return label_term(metric, quantiles, metric.n_outputs, labels[0], scores, stride);
  double total = 0.0;
  for (i32 k = 0; k < metric.n_outputs; ++k) {
    total += label_term(metric, quantiles, 1, labels[k * stride], scores + k * stride, stride);
  }
  return total / metric.n_outputs;
}

}  // namespace gbdist
