// Finds how many of a sorted list of thresholds each value is above.
#pragma once

#include <vector>

#include "common/portable.h"

namespace gbdist {

constexpr i64 kRankedAtOnce = 64;
constexpr u8 kMissingRank = 255;
constexpr i64 kMaxThresholds = kMissingRank - 1;

// With AVX2 or AVX-512, a vector's lanes are buckets of consecutive thresholds, and a permutation
// gives each value the thresholds of its own bucket. That needs no gather, which would be slower.
class ThresholdSearch {
 public:
  // At most kMaxThresholds of them, ascending.
  explicit ThresholdSearch(std::vector<double> thresholds);

  i64 size() const { return size_; }

  // For each of kRankedAtOnce values, the number of thresholds below it, or kMissingRank for NaN.
  void rank(const float* values, u8* ranks) const;
  void rank(const double* values, u8* ranks) const;

 private:
  i64 size_;
  i32 bucket_size_ = 0;
  bool fits_float_ = true;
  std::vector<double> thresholds_;  // With infinities after them, up to a power of two.
  // Vector j has the threshold before position j of each bucket. Other processors have one
  // bucket, or none if it would be long.
  std::vector<float> buckets_;
};

}  // namespace gbdist
