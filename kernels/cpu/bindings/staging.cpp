// Fills a GPU's pinned memory on several threads. One thread copies more slowly than PCIe carries.
#include <cstring>

#include "cpu/bindings/bindings.h"

namespace gbdist {
namespace {

constexpr i64 kTaskBytes = 64 << 10;

// Copies a dense matrix of the same type to `out`, in C order.
template <typename T>
void copy_cells(ThreadPool& pool, const BoundMatrix& matrix, Output<T> out) {
  const DenseMatrix<T>& in = std::get<DenseMatrix<T>>(matrix.view);
  if (in.n_rows * in.n_columns != static_cast<i64>(out.size())) {
    throw std::invalid_argument("The matrix and its copy differ in size.");
  }
  pool.for_ranges(out.size(), kTaskBytes / sizeof(T), [&](i64 cell, i64 end, int) {
    for (i64 row = cell / in.n_columns, column = cell % in.n_columns; cell < end; ++row) {
      const i64 count = smaller(in.n_columns - column, end - cell);
      const T* from = in.values + row * in.row_stride + column * in.column_stride;
      T* to = out.data() + cell;
      if (in.column_stride == 1) {
        std::memcpy(to, from, count * sizeof(T));
      } else {
        for (i64 i = 0; i < count; ++i) std::memcpy(to + i, from + i * in.column_stride, sizeof(T));
      }
      cell += count;
      column = 0;
    }
  });
}

}  // namespace

void bind_staging(nb::module_& module) {
  const auto any = nb::arg();
  module.def("copy_cells", copy_cells<float>, any, any, nb::arg().noconvert(), WithoutGil());
  module.def("copy_cells", copy_cells<double>, any, any, nb::arg().noconvert(), WithoutGil());
}

}  // namespace gbdist
