// From a task's summed bins to both siblings' histograms and best splits, a column at a time, while
// the column is in the first-level cache.
//
// Histograms are kept as running sums, one plane per lane, so that one subtraction gives the
// sibling's and the scan needs no shuffle. Few columns can beat a node's best split so far. A
// vector loop with no division rules the others out, by a bound that errs only towards keeping a
// candidate; what remains is scored by kernels/common/split.h. So every choice is the exact one.
#pragma once

#include <vector>

#include "cpu/train/tree.h"

namespace gbdist {

// One thread's search.
class alignas(64) Searcher {
 public:
  // Forgets the splits found so far.
  void start(const BinnedMatrix& matrix, const Tree& tree, i32 lanes);

  // `columns` are the tree's from place `first_listed` of its list. The bins of column c start at
  // bins + (offset(c) - origin) * lanes; a sparse column's zero bin is filled in here.
  void search(i64 task, const i32* columns, i32 n_columns, i32 first_listed, i64* bins, i64 origin);

  // Two for each task.
  const std::vector<Split>& best() const { return best_; }

 private:
  const BinnedMatrix* matrix_;
  const Tree* tree_;
  i32 lanes_;
  std::vector<Split> best_;
  Buffer<i64> unkept_;
  Buffer<double> bounds_;
};

}  // namespace gbdist
