// Histograms as CPU ranks exchange them. Each rank owns a share of the tree's columns: it receives
// their sums by a reduce-scatter, searches them, and alone keeps their histograms.
//
// Columns travel in segments. For each segment and task, the ranks first all-reduce their largest
// bin, which gives an upper bound on every global sum. A bin's gradient, hessian and count then
// share a 64-bit word wherever that bound proves that none can overflow into the next. So adding
// the words adds each of them exactly.
#pragma once

#include <vector>

#include "cpu/binning/bin.h"

namespace gbdist {

struct Ranks {
  bool distributed;  // If false, there is one rank and nothing is packed.
  i32 rank, world_size;
};

// Consecutive entries of the tree's list of columns, all in one block and with one owner.
struct Segment {
  i32 first_listed, n_columns;
  i64 n_bins;
  i32 owner;
};

std::vector<Segment> cut_segments(const BinnedMatrix& matrix, const std::vector<i32>& columns,
                                  i32 world_size);

// Reads and writes one segment of one task. Column c's bins start at (offset(c) - origin) * lanes.
class SegmentCodec {
 public:
  SegmentCodec(const BinnedMatrix& matrix, const i32* columns, const Segment& segment, i32 lanes)
      : matrix_(matrix), columns_(columns), segment_(segment), lanes_(lanes) {}

  Sums local_bound(const i64* bins, i64 origin) const;
  i64 words(const Sums& bound) const;
  void pack(const Sums& bound, const i64* bins, i64 origin, i64* words) const;
  void unpack(const Sums& bound, const i64* words, i64* bins, i64 origin) const;

 private:
  template <typename Visit>
  void for_columns(i64 origin, Visit visit) const;

  const BinnedMatrix& matrix_;
  const i32* columns_;
  const Segment& segment_;
  i32 lanes_;
};

}  // namespace gbdist
