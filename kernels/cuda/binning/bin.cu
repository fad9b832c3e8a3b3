// From raw values to bins, and the survey of a matrix that is on the device.
#include "cuda/binning/binned.cuh"
#include "cuda/runtime/matrix.cuh"
#include "cuda/runtime/threads.cuh"

using namespace gbdist;

// Consecutive raw rows, which become the binned rows from `first_row` on.
struct RawChunk {
  RawMatrix matrix;
  const u8* extra_bins;  // (n_extra, rows): columns after the matrix's that are bins already.
  const Column* columns;
  const double* edges;
  i64 first_row;
  i32 n_extra;
  i32 row_threads;  // For sparse rows.
};

extern "C" __global__ void bin_dense(RawChunk in, BinnedRows binned) {
  const RawMatrix& matrix = in.matrix;
  for (i64 i = grid_thread(); i < matrix.n_rows * binned.row_words; i += grid_threads()) {
    const i64 row = i / binned.row_words;
    binned.words[in.first_row * binned.row_words + i] =
        binned.pack(i % binned.row_words, matrix.n_columns + in.n_extra, [&](i32 column) -> i32 {
          const i32 extra = column - matrix.n_columns;
          if (extra >= 0) return in.extra_bins[extra * matrix.n_rows + row];
          return find_bin(in.columns[column], in.edges, matrix.at(row, column));
        });
  }
}

extern "C" __global__ void bin_sparse(RawChunk in, BinnedRows binned) {
  const RawMatrix& matrix = in.matrix;
  for (i64 i = grid_thread(); i < matrix.n_rows * in.row_threads; i += grid_threads()) {
    const i64 row = i / in.row_threads, start = matrix.row_starts[row];
    const i32 member = i % in.row_threads, n_stored = matrix.row_starts[row + 1] - start;
    u32* cells = binned.cells + binned.row_starts[in.first_row + row];
    for (i32 cell = member; cell < n_stored; cell += in.row_threads) {
      const Column column = in.columns[matrix.cell_columns[start + cell]];
      cells[cell] = column.offset + find_bin(column, in.edges, matrix.stored(start + cell));
    }
    for (i32 extra = member; extra < in.n_extra; extra += in.row_threads) {
      cells[n_stored + extra] =
          in.columns[matrix.n_columns + extra].offset + in.extra_bins[extra * matrix.n_rows + row];
    }
  }
}

// Writes a dense matrix in C order, as floats or else as doubles.
extern "C" __global__ void copy_values(RawMatrix matrix, float* floats, double* doubles) {
  for (i64 i = grid_thread(); i < matrix.n_rows * matrix.n_columns; i += grid_threads()) {
    const double value = matrix.at(i / matrix.n_columns, i % matrix.n_columns);
    if (floats) {
      floats[i] = static_cast<float>(value);
    } else {
      doubles[i] = value;
    }
  }
}

// Reads what other blocks update with atomics. A plain read would be a data race.
template <typename T>
GBDIST_INLINE T peek(const T* address) {
  return *static_cast<const volatile T*>(address);
}

// Collects the distinct values of the columns from `first_column` on, each in a hash set of
// `set_size`, a power of two above `limit`. A column stops once its count is past the limit.
// A set holds the complement of a value's bits, so that 0, which is that of a NaN, means empty.
extern "C" __global__ void survey_columns(RawMatrix matrix, i32 first_column, i32 n_columns,
                                          i32 limit, i64 set_size, u64* sets, i32* counts,
                                          i32* has_missing) {
  for (i64 i = grid_thread(); i < matrix.n_rows * n_columns; i += grid_threads()) {
    const i32 column = i % n_columns;
    const double value = matrix.at(i / n_columns, first_column + column) + 0.0;
    if (value != value) {
      if (!peek(&has_missing[column])) atomicOr(&has_missing[column], 1);
      continue;
    }
    // A read may be stale, which costs only time: entries never change, and counts only grow.
    if (peek(&counts[column]) > limit) continue;
    const u64 entry = ~to_bits(value), hash = draw(entry, 0);
    for (i64 probe = 0; probe < set_size; ++probe) {
      u64* slot = sets + column * set_size + ((hash + probe) & (set_size - 1));
      const u64 seen = peek(slot), found = seen ? seen : atomicCAS(slot, 0ull, entry);
      if (found == 0) atomicAdd(&counts[column], 1);
      if (found == 0 || found == entry) break;
      if (probe % 8 == 7 && peek(&counts[column]) > limit) break;  // The set may be full.
    }
  }
}
