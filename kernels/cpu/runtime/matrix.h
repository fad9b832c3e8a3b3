// Borrowed views of raw feature matrices.
#pragma once

#include <variant>

#include "common/portable.h"

namespace gbdist {

template <typename T>
struct DenseMatrix {
  using Value = T;
  static constexpr bool kSparse = false;

  const T* values;
  i64 n_rows, n_columns;
  i64 row_stride, column_stride;  // In elements; they may be negative or 0.

  T at(i64 row, i64 column) const { return values[row * row_stride + column * column_stride]; }
};

// Compressed rows with ascending columns.
template <typename T>
struct SparseMatrix {
  using Value = T;
  static constexpr bool kSparse = true;

  const T* values;
  i64 n_rows, n_columns;
  const i64* starts;
  const i32* columns;
};

using Matrix = std::variant<DenseMatrix<float>, DenseMatrix<double>, SparseMatrix<float>,
                            SparseMatrix<double>>;

}  // namespace gbdist
