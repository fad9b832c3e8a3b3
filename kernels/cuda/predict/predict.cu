// Scores and leaves of raw or binned rows. Neighbouring threads take neighbouring rows down the
// same tree, so they share its upper nodes.
#include "cuda/binning/binned.cuh"
#include "cuda/predict/forest.cuh"
#include "cuda/runtime/threads.cuh"

using namespace gbdist;

// Consecutive binned rows, read as the `bin_value` of each bin.
struct BinValues {
  BinnedRows rows;
  const Column* columns;
  i64 first_row;
  i64 n_rows;

  GBDIST_INLINE double at(i64 row, i32 column) const {
    return bin_value(columns[column], rows.bin(first_row + row, column, columns));
  }
};

// `scores` is (outputs, rows).
template <typename Matrix>
GBDIST_INLINE void add_leaf_values(const DeviceForest& forest, const Matrix& matrix,
                                   double* scores) {
  for (i64 i = grid_thread(); i < matrix.n_rows * forest.n_outputs; i += grid_threads()) {
    const i64 row = i % matrix.n_rows;
    double score = scores[i];
    for (i32 tree = i / matrix.n_rows; tree < forest.n_trees; tree += forest.n_outputs) {
      score += forest.nodes[forest.tree_starts[tree] + forest.leaf(tree, matrix, row)].value;
    }
    scores[i] = score;
  }
}

extern "C" __global__ void add_trees(DeviceForest forest, RawMatrix matrix, double* scores) {
  add_leaf_values(forest, matrix, scores);
}

extern "C" __global__ void replay_trees(DeviceForest forest, BinValues matrix, double* scores) {
  add_leaf_values(forest, matrix, scores);
}

// `leaves` is (trees, rows).
extern "C" __global__ void find_leaves(DeviceForest forest, RawMatrix matrix, i32* leaves) {
  for (i64 i = grid_thread(); i < matrix.n_rows * forest.n_trees; i += grid_threads()) {
    leaves[i] = forest.leaf(i / matrix.n_rows, matrix, i % matrix.n_rows);
  }
}
