#include <array>
#include <string>

#include "cpu/bindings/bindings.h"
#include "cpu/predict/predict.h"
#include "cpu/predict/shap.h"

namespace gbdist {
namespace {

// `_native.Forest`: a forest's arrays, and the layouts made from them so far. The GIL guards those.
class BoundForest {
 public:
  BoundForest(Input<u8> nodes, Input<i64> tree_starts, Input<u32> category_bits, i64 n_outputs)
      : nodes_(nodes),
        tree_starts_(tree_starts),
        category_bits_(category_bits),
        view_{records<ForestNode>(nodes), tree_starts.data(), category_bits.data(),
              static_cast<i64>(tree_starts.size()) - 1, n_outputs},
        used_(view_) {}

  void add_scores(ThreadPool& pool, const BoundMatrix& matrix, i64 begin, i64 end,
                  Output<double> scores, bool sliced) {
    check(matrix.view, begin, end, scores.size(), view_.n_outputs);
    run(pool, matrix.view, begin, end, {scores.data(), nullptr}, sliced);
  }

  void find_leaves(ThreadPool& pool, const BoundMatrix& matrix, i64 begin, i64 end,
                   Output<i32> leaves, bool sliced) {
    check(matrix.view, begin, end, leaves.size(), view_.n_trees);
    run(pool, matrix.view, begin, end, {nullptr, leaves.data()}, sliced);
  }

  void add_shap(ThreadPool& pool, const BoundMatrix& matrix, i64 begin, i64 end,
                Output<double> result, Input<u8> passes, Input<u8> entries, Input<i64> pair_starts,
                Input<i32> pair_cells, Input<i64> places, i64 width, bool is_first) const {
    check(matrix.view, begin, end, result.size(), view_.n_outputs * width);
    const ShapTable table = {records<ShapPass>(passes),
                             static_cast<i64>(passes.size() / sizeof(ShapPass)),
                             records<ShapNode>(entries),
                             {pair_starts.data(), pair_cells.data()},
                             places.data(),
                             static_cast<i64>(places.size()),
                             width,
                             is_first};
    nb::gil_scoped_release release;
    add_shap_values(pool, view_, used_, table, matrix.view, begin, end, result.data());
  }

 private:
  void check(const Matrix& matrix, i64 begin, i64 end, i64 n_results, i64 results_per_row) const {
    const i64 n_rows = std::visit([](auto view) { return view.n_rows; }, matrix);
    const i64 n_columns = std::visit([](auto view) { return view.n_columns; }, matrix);
    if (n_columns < used_.width()) {
      throw std::invalid_argument("X has " + std::to_string(n_columns) +
                                  " columns, but the trees read column " +
                                  std::to_string(used_.width() - 1) + ".");
    }
    if (begin < 0 || begin >= end || end > n_rows || n_results != n_rows * results_per_row) {
      throw std::invalid_argument("The rows and the results don't match the matrix.");
    }
  }

  void run(ThreadPool& pool, const Matrix& matrix, i64 begin, i64 end, PredictionOutput destination,
           bool sliced) {
    if (view_.n_trees == 0) return;
    std::unique_ptr<Predictor>& predictor = sliced ? slicer_ : walkers_[matrix.index()];
    if (!predictor)
      predictor = sliced ? make_sliced_predictor(view_, used_)
                         : make_walking_predictor(view_, used_, matrix);
    nb::gil_scoped_release release;
    predictor->run(pool, matrix, begin, end, destination);
  }

  Input<u8> nodes_;
  Input<i64> tree_starts_;
  Input<u32> category_bits_;
  ForestView view_;
  UsedColumns used_;
  std::array<std::unique_ptr<Predictor>, std::variant_size_v<Matrix>> walkers_;
  std::unique_ptr<Predictor> slicer_;
};

}  // namespace

void bind_prediction(nb::module_& module) {
  using nb::literals::operator""_a;
  nb::class_<BoundForest>(module, "Forest")
      .def(nb::init<Input<u8>, Input<i64>, Input<u32>, i64>())
      .def("add_scores", &BoundForest::add_scores, "pool"_a, "matrix"_a, "begin"_a, "end"_a,
           "scores"_a.noconvert(), "sliced"_a = false)
      .def("find_leaves", &BoundForest::find_leaves, "pool"_a, "matrix"_a, "begin"_a, "end"_a,
           "leaves"_a.noconvert(), "sliced"_a = false)
      .def("add_shap", &BoundForest::add_shap, "pool"_a, "matrix"_a, "begin"_a, "end"_a,
           "result"_a.noconvert(), "passes"_a, "entries"_a, "pair_starts"_a, "pair_cells"_a,
           "places"_a, "width"_a, "is_first"_a);
  module.def(
      "complete_interactions",
      [](ThreadPool& pool, Output<double> matrices, Input<i64> lower, Input<i64> higher) {
        complete_interactions(pool, matrices.data(), matrices.shape(0), matrices.shape(1),
                              lower.data(), higher.data(), lower.size());
      },
      "pool"_a, "matrices"_a.noconvert(), "lower"_a, "higher"_a, WithoutGil());
}

}  // namespace gbdist
