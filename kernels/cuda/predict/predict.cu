// Scores and leaves of raw rows. Neighbouring threads take neighbouring rows down the same tree, so
// they share its upper nodes.
#include "cuda/predict/forest.cuh"
#include "cuda/runtime/threads.cuh"

using namespace gbdist;

// `scores` is (outputs, rows).
extern "C" __global__ void add_trees(DeviceForest forest, RawMatrix matrix, double* scores) {
  for (i64 i = grid_thread(); i < matrix.n_rows * forest.n_outputs; i += grid_threads()) {
    const i64 row = i % matrix.n_rows;
    double score = scores[i];
    for (i32 tree = i / matrix.n_rows; tree < forest.n_trees; tree += forest.n_outputs) {
      score += forest.nodes[forest.tree_starts[tree] + forest.leaf(tree, matrix, row)].value;
    }
    scores[i] = score;
  }
}

// `leaves` is (trees, rows).
extern "C" __global__ void find_leaves(DeviceForest forest, RawMatrix matrix, i32* leaves) {
  for (i64 i = grid_thread(); i < matrix.n_rows * forest.n_trees; i += grid_threads()) {
    leaves[i] = forest.leaf(i / matrix.n_rows, matrix, i % matrix.n_rows);
  }
}
