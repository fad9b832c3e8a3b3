// Finding the bins of many values of one column.
#pragma once

#include <algorithm>
#include <vector>

#include "common/refit.h"
#include "cpu/runtime/buffer.h"
#include "cpu/runtime/dispatch.h"

namespace gbdist {

// A column's edges as a complete binary tree in an array, of integers that order like them. A step
// of the search is then a comparison and an addition, with no branch.
class EdgeTree {
 public:
  static constexpr i64 kMostValues = 512;

  EdgeTree(const Column& column, const double* edges) : n_bins_(column.n_bins) {
    for (depth_ = 0; (1 << depth_) < n_bins_;) ++depth_;
    keys_.resize(1 << depth_);
    for (i32 level = 0; level < depth_; ++level) {
      for (i32 i = 0; i < 1 << level; ++i) {
        const i32 bin = ((2 * i + 1) << (depth_ - level - 1)) - 1;
        keys_[(1 << level) + i] = ordered_key(edges[column.offset + smaller(bin, n_bins_ - 1)]);
      }
    }
  }

  // find_bin on `size` values, rounded up to kSearches, whose chains of loads overlap.
  void find_bins(const double* values, i64 size, i32* __restrict bins) const {
    u64 wanted[kMostValues];
    const i64 rounded = divide_up(size, kSearches) * kSearches;
    vectorised([&] {
      for (i64 i = 0; i < rounded; ++i) wanted[i] = ordered_key(values[i]);
    });
    const u64* keys = keys_.data();
    for (i64 i = 0; i < rounded; i += kSearches) {
      u64 nodes[kSearches];
      std::fill_n(nodes, kSearches, 1);
      for (i32 level = depth_; level > 0; --level) {
#pragma GCC unroll 8
        for (i32 k = 0; k < kSearches; ++k) nodes[k] += nodes[k] + (keys[nodes[k]] < wanted[i + k]);
      }
#pragma GCC unroll 8
      for (i32 k = 0; k < kSearches; ++k) bins[i + k] = nodes[k];
    }
    vectorised([=, first_leaf = 1 << depth_, missing = n_bins_] {
      for (i64 i = 0; i < size; ++i)
        bins[i] = values[i] != values[i] ? missing : bins[i] - first_leaf;
    });
  }

 private:
  static constexpr i32 kSearches = 8;

  std::vector<u64> keys_;
  i32 depth_, n_bins_;
};

}  // namespace gbdist
