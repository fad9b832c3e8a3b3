// A finished forest in device memory. gbdist/backends/cuda/forest.py fills in the record.
#pragma once

#include "common/forest.h"
#include "cuda/runtime/matrix.cuh"

namespace gbdist {

// Knowing the alignment lets the compiler fetch a node's four 32-bit fields in one load.
struct alignas(16) AlignedNode : ForestNode {};

struct DeviceForest {
  const AlignedNode* nodes;
  const i64* tree_starts;
  const u32* category_bits;
  i32 n_trees;
  i32 n_outputs;

  // The index, within its tree, of the row's leaf.
  template <typename Matrix>
  GBDIST_INLINE i32 leaf(i32 tree, const Matrix& matrix, i64 row) const {
    const AlignedNode* root = nodes + tree_starts[tree];
    for (i32 index = 0;;) {
      const AlignedNode node = root[index];
      if (node.feature < 0) return index;
      index = node.left + !goes_left(node, category_bits, matrix.at(row, node.feature));
    }
  }
};

}  // namespace gbdist
