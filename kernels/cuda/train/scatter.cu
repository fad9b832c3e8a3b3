// Laying out a step's histograms for a reduce-scatter, which gives each rank the sums of its own
// columns. Each rank's share of the buffer is the root's sums, then its part of each histogram. The
// parts are padded to one size with numbers that nobody reads.
#include "cuda/train/tree.cuh"

using namespace gbdist;

// A warp moves a column at a time, and clears it for the next step. The grid is (blocks for each
// histogram, histograms).
extern "C" __global__ void __launch_bounds__(kBlock)
    pack_histograms(TreeStorage storage, i32 n_ranks, i64* sent) {
  const Tree tree(storage);
  const i32 index = blockIdx.y;
  if (index >= tree.counters->n_tasks * (tree.subtract ? 1 : 2)) return;
  const i64 share = kRootSums + gridDim.y * tree.part_size;
  for (i64 i = grid_thread(); index == 0 && i < n_ranks * kRootSums; i += grid_threads()) {
    sent[i / kRootSums * share + i % kRootSums] = tree.built[i % kRootSums];
  }
  for (i64 c = grid_thread() / kWarp; c < tree.n_tree_columns; c += grid_threads() / kWarp) {
    const TreeColumn entry = tree.tree_columns[c];
    const Column& column = tree.columns[entry.column];
    const i32 size = (column.n_bins + column.has_missing) * tree.lanes;
    i64* __restrict__ source =
        tree.built + kRootSums + index * tree.histogram_size + 1ll * entry.offset * tree.lanes;
    i64* __restrict__ target = sent + larger(entry.owner, 0) * share + kRootSums +
                               index * tree.part_size + 1ll * entry.part_offset * tree.lanes;
#pragma unroll 4
    for (i32 i = lane(); i < size; i += kWarp) {
      if (entry.owner >= 0) target[i] = source[i];
      source[i] = 0;
    }
  }
}
