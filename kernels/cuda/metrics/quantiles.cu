// A step of the search for the leaves' quantiles, between two counts of their residuals.
#include "common/refit.h"
#include "cuda/runtime/threads.cuh"

using namespace gbdist;

// `counts` is (nodes, digits), and is left at 0 for the next count.
extern "C" __global__ void select_digits(Selection selection, i64* counts, i64 n_nodes, i32 known) {
  for (i64 node = grid_thread(); node < n_nodes; node += grid_threads()) {
    i64* own = counts + (node << selection.width);
    selection.select_digit(node, own, known);
    for (i32 digit = 0; digit < 1 << selection.width; ++digit) own[digit] = 0;
  }
}
