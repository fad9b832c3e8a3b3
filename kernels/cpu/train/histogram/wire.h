// Histograms as CPU ranks exchange them. Each rank owns a share of the tree's columns: it receives
// their sums by a reduce-scatter, searches them, and alone keeps their histograms.
//
// Columns travel in segments. The ranks first add up their largest bins of each segment and task,
// which bounds every sum to come. A bin's lanes then share a 64-bit word wherever those bounds
// prove that no lane can carry into the next, so adding words adds the lanes exactly.
#pragma once

#include <vector>

#include "cpu/binning/bin.h"

namespace gbdist {

struct Ranks {
  bool exchanging;  // If false, there is one rank and nothing is packed.
  i32 rank, world_size;
};

// Neighbours in the tree's list of columns, all in one block.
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
