// The survey reads every row for what a sample would miss: NaN, and the rare values of columns with
// few distinct values. The other columns get their edges from a copy of some sampled rows.
#pragma once

#include <vector>

#include "cpu/runtime/matrix.h"
#include "cpu/runtime/thread_pool.h"

namespace gbdist {

// Fills `has_missing` and `counts` (-1 for over `limit` values), and returns the counted values.
std::vector<double> survey(ThreadPool& pool, const Matrix& matrix, i64 limit, bool* has_missing,
                           i64* counts);

// out[c * n_rows + r] = matrix(rows[r], columns[c]), for a dense matrix.
template <typename T>
void copy_columns(ThreadPool& pool, const Matrix& matrix, const i64* rows, i64 n_rows,
                  const i64* columns, i64 n_columns, T* out);

}  // namespace gbdist
