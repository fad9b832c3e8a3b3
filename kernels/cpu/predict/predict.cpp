#include "cpu/predict/predict.h"

namespace gbdist {

UsedColumns::UsedColumns(const ForestView& forest) {
  for (i64 index = 0; index < forest.n_nodes(); ++index) {
    const i32 column = forest.nodes[index].feature;
    if (column >= width()) slots_.resize(column + 1, -1);
    if (column >= 0) slots_[column] = 0;
  }
  for (i32 column = 0; column < width(); ++column) {
    if (slots_[column] < 0) continue;
    slots_[column] = static_cast<i32>(size());
    columns_.push_back(column);
  }
}

}  // namespace gbdist
