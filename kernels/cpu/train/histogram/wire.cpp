#include "cpu/train/histogram/wire.h"

#include <algorithm>

#include "cpu/runtime/dispatch.h"

namespace gbdist {
namespace {

// Enough that the bounds add little, and few enough that one heavy bin widens few others.
constexpr i64 kSegmentBins = 128;

i32 bit_length(i64 x) { return x == 0 ? 0 : 64 - __builtin_clzll(x); }

// Where each lane lies in a bin's words. The gradient has a sign, so it is the top of its word.
struct WordLayout {
  struct Field {
    i32 lane, word, shift, bits;
  } fields[3];
  i32 n_fields = 0, n_words = 0;

  WordLayout(const Sums& bound, i32 lanes) {
    if (bound.hessian == 0) return;  // No rank has a row here.
    add(1, bit_length(bound.hessian));
    if (lanes > 2) add(2, bit_length(bound.count));
    add(0, bit_length(bound.gradient) + 1);
  }

  void add(i32 lane, i32 bits) {
    i32 shift = n_fields ? fields[n_fields - 1].shift + fields[n_fields - 1].bits : 64;
    if (shift + bits > 64) {
      shift = 0;
      ++n_words;
    }
    fields[n_fields++] = {lane, n_words - 1, shift, bits};
  }
};

}  // namespace

std::vector<Segment> cut_segments(const BinnedMatrix& matrix, const std::vector<i32>& columns,
                                  i32 world_size) {
  std::vector<Segment> segments;
  i64 total = 0;
  for (i32 i = 0; i < static_cast<i32>(columns.size()); ++i) {
    if (i == 0 || segments.back().n_bins >= kSegmentBins ||
        matrix.block_of(columns[i]) != matrix.block_of(columns[i - 1])) {
      segments.push_back({i, 0, 0, 0});
    }
    const Column& column = matrix.columns[columns[i]];
    ++segments.back().n_columns;
    segments.back().n_bins += column.n_bins + column.has_missing;
    total += column.n_bins + column.has_missing;
  }
  i64 before = 0;
  for (Segment& segment : segments) {
    segment.owner = (before + segment.n_bins / 2) * world_size / total;
    before += segment.n_bins;
  }
  return segments;
}

// Calls visit(the column's first lane, its first bin in the segment, its bins, its padded length).
template <typename Visit>
void SegmentCodec::for_columns(i64 origin, Visit visit) const {
  vectorised([&] {
    i64 first = 0;
    for (i32 i = 0; i < segment_.n_columns; ++i) {
      const i32 index = columns_[segment_.first_listed + i];
      const i64 n_bins = matrix_.columns[index].n_bins + matrix_.columns[index].has_missing;
      visit((matrix_.offset(index) - origin) * lanes_, first, n_bins, matrix_.length(index));
      first += n_bins;
    }
  });
}

Sums SegmentCodec::local_bound(const i64* bins, i64 origin) const {
  Sums bound = {};
  const auto measure = [&](auto lanes) {
    for_columns(origin, [&](i64 at, i64, i64 n_bins, i64) {
      Sums most = bound;
      for (i64 bin = 0; bin < n_bins; ++bin) {
        const i64* sums = bins + at + bin * lanes;
        most.gradient = larger(most.gradient, sums[0] < 0 ? -sums[0] : sums[0]);
        most.hessian = larger(most.hessian, sums[1]);
        if (lanes > 2) most.count = larger(most.count, sums[2]);
      }
      bound = most;
    });
  };
  lanes_ == 2 ? measure(std::integral_constant<i64, 2>())
              : measure(std::integral_constant<i64, 4>());
  return bound;
}

i64 SegmentCodec::words(const Sums& bound) const {
  return WordLayout(bound, lanes_).n_words * segment_.n_bins;
}

void SegmentCodec::pack(const Sums& bound, const i64* bins, i64 origin, i64* words) const {
  const WordLayout packing(bound, lanes_);
  const i64 lanes = lanes_;
  for_columns(origin, [&](i64 at, i64 first, i64 n_bins, i64) {
    for (i32 f = 0; f < packing.n_fields; ++f) {
      const WordLayout::Field field = packing.fields[f];
      const i64* __restrict from = bins + at + field.lane;
      i64* __restrict to = words + field.word * segment_.n_bins + first;
      const u64 kept = field.shift == 0 ? 0 : ~0ull;
      for (i64 bin = 0; bin < n_bins; ++bin) {
        to[bin] = (to[bin] & kept) | static_cast<u64>(from[bin * lanes]) << field.shift;
      }
    }
  });
}

void SegmentCodec::unpack(const Sums& bound, const i64* words, i64* bins, i64 origin) const {
  const WordLayout packing(bound, lanes_);
  const i64 lanes = lanes_;
  for_columns(origin, [&](i64 at, i64 first, i64 n_bins, i64 length) {
    const i64 written = packing.n_fields ? n_bins : 0;
    std::fill(bins + at + written * lanes, bins + at + length * lanes, 0);
    for (i32 f = 0; f < packing.n_fields; ++f) {
      const WordLayout::Field field = packing.fields[f];
      const i64* __restrict from = words + field.word * segment_.n_bins + first;
      i64* __restrict to = bins + at + field.lane;
      const i64 mask = field.lane == 0 ? -1 : (1ull << field.bits) - 1;
      for (i64 bin = 0; bin < n_bins; ++bin) to[bin * lanes] = from[bin] >> field.shift & mask;
    }
  });
}

}  // namespace gbdist
