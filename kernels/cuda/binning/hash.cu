// Hashes rows where they are, for the digest that ties a checkpoint to its data. The host's version
// is gbdist/numerics/hashing.py.
#include "cuda/runtime/matrix.cuh"
#include "cuda/runtime/threads.cuh"

namespace gbdist {

GBDIST_INLINE u64 cell_word(double value) {
  const u64 bits = value == 0.0 ? 0 : to_bits(value == value ? value : not_a_number());
  return bits ^ (bits >> 32);
}

extern "C" __global__ void hash_rows(RawMatrix matrix, const u64* factors, u64* hashes) {
  for (i64 row = grid_thread(); row < matrix.n_rows; row += grid_threads()) {
    u64 hash = 0;
    for (i32 column = 0; column < matrix.n_columns; ++column) {
      hash += cell_word(matrix.at(row, column)) * factors[column];
    }
    hashes[row] = hash;
  }
}

}  // namespace gbdist
