// From a raw value to its bin, and from a bin to a side of a split.
#pragma once

#include "common/records.h"

namespace gbdist {

// The bin within its column. `edges` covers all columns.
GBDIST_INLINE i32 find_bin(const Column& column, const double* edges, double value) {
  if (value != value) return column.n_bins;
  edges += column.offset;
  i32 first = 0;
  for (i32 length = column.n_bins; length > 1;) {
    const i32 half = length / 2;
    first += edges[first + half - 1] < value ? half : 0;
    length -= half;
  }
  return first;
}

// What a replayed tree takes for a row's value: the number of its bin, or NaN if it is missing.
GBDIST_INLINE float bin_value(const Column& column, i32 bin) {
  return bin == column.n_bins ? static_cast<float>(not_a_number()) : static_cast<float>(bin);
}

// The bin, within its column, of one cell of a sparse row. [begin, end) are the row's stored
// cells as ascending histogram positions.
GBDIST_INLINE i32 sparse_bin(const Column& column, const u32* begin, const u32* end) {
  const u32 offset = column.offset;
  for (i64 length = end - begin; length > 0;) {
    const i64 half = length / 2;
    const bool after = begin[half] < offset;
    begin += after ? half + 1 : 0;
    length = after ? length - half - 1 : half;
  }
  const bool stored = begin < end && *begin < offset + column.n_bins + column.has_missing;
  return stored ? static_cast<i32>(*begin - offset) : column.zero_bin;
}

GBDIST_INLINE bool goes_left(const Split& split, const Column& column, i32 bin) {
  if (bin == column.n_bins) return split.missing_left;
  if (column.categorical) return (split.categories[bin / 32] >> (bin % 32)) & 1;
  return bin <= split.bin;
}

}  // namespace gbdist
