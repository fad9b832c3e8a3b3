// A chunk of a dense block's rows, copied into planes of a few columns each. A pass over one plane
// touches only histograms that fit the first-level cache together.
#pragma once

#include "cpu/binning/bin.h"
#include "cpu/runtime/dispatch.h"

namespace gbdist {

constexpr i32 kChunkRows = 2048;
constexpr i32 kPlaneColumns = 8;

class Planes {
 public:
  void clear() { count_ = starts_[0] = 0; }

  // Shares these ascending columns of a block evenly among new planes. At most two calls between
  // clears.
  void add(const u8* columns, i32 n_columns);

  template <typename Bin>
  void copy_rows(const Block& block, const u32* rows, i32 size);

  i32 count() const { return count_; }
  i32 width(i32 plane) const { return starts_[plane + 1] - starts_[plane]; }
  const u8* columns(i32 plane) const { return columns_ + starts_[plane]; }

  // [row][kPlaneColumns]
  template <typename Bin>
  const Bin* bins(i32 plane) const {
    return reinterpret_cast<const Bin*>(cells_[plane]);
  }

 private:
  static constexpr i32 kMostPlanes = kBlockColumns / kPlaneColumns + 1;

  // For planes of neighbouring columns.
  template <typename Bin, i32 kPlanes = kMostPlanes>
  void copy_stretches(const Block& block, const u32* rows, i32 size);
#if defined(__x86_64__)
  template <i32 kPairs = (kMostPlanes + 1) / 2>
  GBDIST_AVX2 void copy_shuffled(const Block& block, const u32* rows, i32 size);
#endif

  alignas(64) u8 cells_[kMostPlanes][kChunkRows * kPlaneColumns * sizeof(u16) + 64];
  u8 columns_[kBlockColumns];
  i32 starts_[kMostPlanes + 1];
  i32 count_;
};

}  // namespace gbdist
