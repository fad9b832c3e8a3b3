#include <nanobind/stl/optional.h>

#include "cpu/bindings/bindings.h"
#include "cpu/binning/bin.h"
#include "cpu/binning/edges.h"
#include "cpu/binning/survey.h"

namespace gbdist {
namespace {

using Doubles = nb::ndarray<nb::numpy, double, nb::ndim<1>>;

// Runs `compute` without the GIL, and hands its result to NumPy.
template <typename Compute>
Doubles as_array(Compute compute) {
  std::unique_ptr<std::vector<double>> values;
  {
    nb::gil_scoped_release released;
    values = std::make_unique<std::vector<double>>(compute());
  }
  nb::capsule owner(values.get(),
                    [](void* held) noexcept { delete static_cast<std::vector<double>*>(held); });
  std::vector<double>& owned = *values.release();
  return Doubles(owned.data(), {owned.size()}, owner);
}

template <typename T>
void bind_samples(nb::module_& module) {
  module.def(
      "copy_columns",
      [](ThreadPool& pool, const BoundMatrix& matrix, Input<i64> rows, Input<i64> columns,
         Output<T> out) {
        copy_columns(pool, matrix.view, rows.data(), rows.size(), columns.data(), columns.size(),
                     out.data());
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().noconvert(), WithoutGil());
  module.def(
      "find_edges",
      [](ThreadPool& pool, Input<T> values, std::optional<Input<i64>> weights, Input<i64> starts,
         i64 total_weight, Input<i64> budgets, bool thrifty, Output<i64> n_bins) {
        const ColumnSamples<T> samples = {static_cast<i64>(budgets.size()),
                                          starts.data(),
                                          values.data(),
                                          weights ? weights->data() : nullptr,
                                          total_weight,
                                          budgets.data(),
                                          thrifty};
        return as_array([&] { return find_edges(pool, samples, n_bins.data()); });
      },
      nb::arg(), nb::arg().noconvert(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(),
      nb::arg(), nb::arg());
}

}  // namespace

void bind_binning(nb::module_& module) {
  module.def("survey", [](ThreadPool& pool, const BoundMatrix& matrix, i64 limit,
                          Output<bool> has_missing, Output<i64> counts) {
    return as_array(
        [&] { return survey(pool, matrix.view, limit, has_missing.data(), counts.data()); });
  });
  bind_samples<float>(module);
  bind_samples<double>(module);

  nb::class_<BinSource>(module, "BinSource")
      .def(
          "__init__",
          [](BinSource* self, const BoundMatrix& raw, Input<u8> columns, Input<double> edges,
             Input<u8> extra_bins) {
            const i32 n_columns = columns.size() / sizeof(Column);
            new (self) BinSource{raw.view, records<Column>(columns), n_columns, edges.data(),
                                 extra_bins.data()};
          },
          nb::arg("raw"), nb::arg("columns").noconvert(), nb::arg("edges").noconvert(),
          nb::arg("extra_bins").noconvert(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(),
          nb::keep_alive<1, 4>(), nb::keep_alive<1, 5>());
  nb::class_<BinnedMatrix>(module, "BinnedMatrix")
      .def(nb::init<const BinSource&>())
      .def("bin_rows", &BinnedMatrix::bin_rows, WithoutGil())
      .def("finish", &BinnedMatrix::finish, WithoutGil());
}

}  // namespace gbdist
