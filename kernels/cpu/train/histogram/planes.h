// The columns that a tree uses in a dense block, divided into planes of a few columns each. A pass
// over one plane touches only histograms that fit the first-level cache together.
#pragma once

#include "cpu/binning/bin.h"
#include "cpu/runtime/dispatch.h"

namespace gbdist {

constexpr i32 kPlaneColumns = 8;

class Planes {
 public:
  // `columns` are the matrix's, and ascend.
  Planes(const Block& block, const i32* columns, i32 n_columns);

  i32 count() const { return count_; }
  // A plane's columns are `width` neighbours in the list, from `first`.
  i32 first(i32 plane) const { return plane * n_columns_ / count_; }
  i32 width(i32 plane) const { return first(plane + 1) - first(plane); }

  // Copies rows of the block to [size][kBlockColumns], with each plane's cells adjacent.
  template <typename Bin>
  void copy_rows(const u32* rows, i32 size, Bin* to) const;
  // Where a plane's cells then start in a row.
  i32 start(i32 plane) const { return has_gaps_ ? first(plane) : places_[first(plane)]; }

 private:
  const Block& block_;
  i32 n_columns_, count_;
  bool has_gaps_ = false;
  u8 places_[kBlockColumns] = {};  // Of the listed columns, in a row of the block.
};

}  // namespace gbdist
