// TreeSHAP, with a thread for each row and output. All threads take the same walk, so a warp reads
// one node at a time and never diverges. Rows are the last axis of every array, so accesses
// coalesce.
#include "common/shap.h"
#include "cuda/predict/forest.cuh"
#include "cuda/runtime/threads.cuh"

using namespace gbdist;

// `values` is (slots, rows).
extern "C" __global__ void gather_slots(RawMatrix matrix, const i32* columns, i64 n_slots,
                                        double* values) {
  for (i64 i = grid_thread(); i < n_slots * matrix.n_rows; i += grid_threads()) {
    values[i] = matrix.at(i % matrix.n_rows, columns[i / matrix.n_rows]);
  }
}

// `contributions` is (outputs, cells, rows), `states` is (outputs, depth, rows), and `kept` is
// (outputs, depth, kShapPoints, rows). Output k has the passes from pass_starts[k] to the next.
template <bool kPairs>
GBDIST_INLINE void run_passes(const DeviceForest& forest, const ShapPass* passes,
                              const i64* pass_starts, const ShapNode* entries, i64 n_rows,
                              i64 n_cells, i64 depth, const double* values, double* contributions,
                              i64* states, double* kept, ShapPairs pairs) {
  for (i64 i = grid_thread(); i < n_rows * forest.n_outputs; i += grid_threads()) {
    const i64 output = i / n_rows, row = i % n_rows;
    const ShapWalk<1> walk = {forest.category_bits,
                              n_rows,
                              values + row,
                              contributions + output * n_cells * n_rows + row,
                              states + output * depth * n_rows + row,
                              kept + output * depth * kShapPoints * n_rows + row};
    for (i64 pass = pass_starts[output]; pass < pass_starts[output + 1]; ++pass) {
      walk.run<kPairs>(forest.nodes, entries, passes[pass], pairs);
    }
  }
}

extern "C" __global__ void add_shap(DeviceForest forest, const ShapPass* passes,
                                    const i64* pass_starts, const ShapNode* entries, i64 n_rows,
                                    i64 n_cells, i64 depth, const double* values,
                                    double* contributions, i64* states, double* kept) {
  run_passes<false>(forest, passes, pass_starts, entries, n_rows, n_cells, depth, values,
                    contributions, states, kept, {});
}

extern "C" __global__ void add_interactions(DeviceForest forest, const ShapPass* passes,
                                            const i64* pass_starts, const ShapNode* entries,
                                            i64 n_rows, i64 n_cells, i64 depth,
                                            const double* values, double* contributions,
                                            i64* states, double* kept, const i64* pair_starts,
                                            const i32* pair_cells) {
  run_passes<true>(forest, passes, pass_starts, entries, n_rows, n_cells, depth, values,
                   contributions, states, kept, {pair_starts, pair_cells});
}
