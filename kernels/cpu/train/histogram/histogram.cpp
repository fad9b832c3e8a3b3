#include "cpu/train/histogram/histogram.h"

#include <algorithm>

#include "cpu/runtime/dispatch.h"
#include "cpu/train/histogram/planes.h"

namespace gbdist {
namespace {

using TwoLanes = i64 __attribute__((vector_size(16)));
using FourLanes = i64 __attribute__((vector_size(32)));

constexpr i32 kPackedHessianBits = 31;
constexpr i64 kPackedStride = 264;  // Bins; not a multiple of 4 KiB, which would share cache sets.
constexpr i32 kFewestPackedRows = 640;  // Fewer don't repay the check and the unpacking.
constexpr i32 kLongestBackoff = 1024;
constexpr i32 kRowsPerStep = 8;  // Between prefetches.

}  // namespace

struct HistogramBuilder::ChunkBuffers {
  Planes planes;
  alignas(64) i64 values[kChunkRows * 4];
  alignas(64) u64 packed_values[kChunkRows];
  alignas(64) u64 packed_bins[kPlaneColumns][kPackedStride];  // All 0 between passes.
  u32 rows[2][kChunkRows + 16];
};

namespace {

// Brings the rows of the next chunk into the second-level cache, a few at a time.
struct Prefetcher {
  const u32* row;
  const u32* end;
  const u8* cells;
  const u8* values;
  i64 row_bytes, value_bytes;

  void step(i32 count) {
    for (const u32* stop = smaller(row + count, end); row < stop; ++row) {
      __builtin_prefetch(cells + *row * row_bytes, 0, 2);
      __builtin_prefetch(values + *row * value_bytes, 0, 2);
    }
  }
};

template <typename Lanes>
void copy_values(const RowValues& from, const u32* rows, i32 size, Lanes* to) {
  const auto copy = [=](const auto* pairs) {
    for (i32 i = 0; i < size; ++i) {
      Lanes value = {pairs[rows[i]].gradient, pairs[rows[i]].hessian};
      if constexpr (sizeof(Lanes) > 16) value[2] = 1;
      to[i] = value;
    }
  };
  from.weighted ? copy(from.weighted) : copy(from.pairs);
}

// Returns the rows' total hessian, or 0 if their gradients are too large to be packed.
i64 pack_values(const RowValues& from, const u32* rows, i64 size, u64* __restrict packed) {
  i64 total = 0, excess = 0;
  const auto pack = [&](i64 i, i64 gradient, i64 hessian) {
    packed[i] = (static_cast<u64>(gradient) << kPackedHessianBits) + hessian;
    total += hessian;
    excess += larger(larger(gradient, -gradient) - hessian, 0ll);
  };
  if (from.weighted) {
    for (i64 i = 0; i < size; ++i) {
      pack(i, from.weighted[rows[i]].gradient, from.weighted[rows[i]].hessian);
    }
  } else {
    // Gathering first leaves a loop that vectorises.
    for (i64 i = 0; i < size; ++i) packed[i] = __builtin_bit_cast(u64, from.pairs[rows[i]]);
    for (i64 i = 0; i < size; ++i) pack(i, static_cast<i32>(packed[i]), packed[i] >> 32);
  }
  return excess <= 1ll << kPackedHessianBits ? total : 0;
}

// Moves a column's packed bins to its histogram, unless a hessian has carried. Clears them anyway.
bool unpack_bins(u64* __restrict packed, i64 length, i64 total_hessian, i64* __restrict bins) {
  constexpr u64 kMask = (1ull << kPackedHessianBits) - 1;
  i64 found = 0;
  for (i64 bin = 0; bin < length; ++bin) found += packed[bin] & kMask;
  for (i64 bin = 0; bin < length && found == total_hessian; ++bin) {
    bins[2 * bin] += static_cast<i64>(packed[bin]) >> kPackedHessianBits;
    bins[2 * bin + 1] += packed[bin] & kMask;
  }
  std::fill_n(packed, length, 0);
  return found == total_hessian;
}

// The innermost loop. histogram(k) gives the bins of the plane's k-th column.
template <i32 kColumns, typename Bin, typename Value, typename Histograms>
void add_plane(const Bin* plane, const Value* values, i32 size, Histograms histogram, i32 pace,
               Prefetcher& prefetcher) {
  Value* bins[kColumns];
  for (i32 k = 0; k < kColumns; ++k) bins[k] = histogram(k);
  const auto add_row = [&](i32 row) {
    const Value value = values[row];
#pragma GCC unroll 8
    for (i32 k = 0; k < kColumns; ++k) bins[k][plane[row * kPlaneColumns + k]] += value;
  };
  for (; size >= kRowsPerStep; size -= kRowsPerStep) {
    prefetcher.step(pace);
#pragma GCC unroll 8
    for (i32 row = 0; row < kRowsPerStep; ++row) add_row(row);
    values += kRowsPerStep;
    plane += kRowsPerStep * kPlaneColumns;
  }
  for (i32 row = 0; row < size; ++row) add_row(row);
}

template <i32 kMost = kPlaneColumns, typename Bin, typename Value, typename... Others>
__attribute__((noinline)) void add_plane_of(i32 n_columns, const Bin* plane, const Value* values,
                                            Others&&... others) {
  if constexpr (kMost > 1) {
    if (n_columns < kMost) return add_plane_of<kMost - 1>(n_columns, plane, values, others...);
  }
#if defined(__x86_64__)
  if constexpr (sizeof(Value) > 16) {
    if (instruction_set() >= InstructionSet::kAvx2) {
      return run_avx2([&] { add_plane<kMost>(plane, values, others...); });
    }
  }
#endif
  add_plane<kMost>(plane, values, others...);
}

template <typename Bin, typename Lanes>
class DenseAccumulator {
 public:
  DenseAccumulator(const BinnedMatrix& matrix, const RowValues& values, const BlockColumns& used,
                   HistogramBuilder::ChunkBuffers& chunk,
                   HistogramBuilder::PackingBackoff* backoffs, Lanes* bins)
      : matrix_(matrix),
        values_(values),
        used_(used),
        block_(*used.block),
        chunk_(chunk),
        backoffs_(backoffs + block_.first_column),
        bins_(bins) {
    prefetcher_.values = values.weighted ? reinterpret_cast<const u8*>(values.weighted)
                                         : reinterpret_cast<const u8*>(values.pairs);
    prefetcher_.value_bytes = values.weighted ? sizeof(WeightedPair) : sizeof(GradientPair);
  }

  void add_rows(const RowPartitioner::Cursor& start, const Block* next) {
    RowPartitioner::Cursor cursor = start;
    const i32 most = divide_up(start.left(), larger(divide_up(start.left(), kChunkRows), 1ll));
    u32 *rows = chunk_.rows[0], *coming = chunk_.rows[1];
    for (i32 size = cursor.take(rows, most); size > 0; std::swap(rows, coming)) {
      const i32 n_coming = cursor.take(coming, most);
      const bool turns = n_coming == 0 && next;
      prefetcher_.row = coming;
      prefetcher_.end =
          coming + (turns ? RowPartitioner::Cursor(start).take(coming, most) : n_coming);
      prefetcher_.cells = (turns ? *next : block_).cells;
      prefetcher_.row_bytes = (turns ? *next : block_).row_bytes;
      add_chunk(rows, size);
      size = n_coming;
    }
  }

 private:
  static constexpr bool kMayPack = sizeof(Bin) == 1 && sizeof(Lanes) == 16;

  Lanes* histogram(i32 column) const {
    return bins_ + matrix_.offset(block_.first_column + column) -
           matrix_.offset(block_.first_column);
  }

  // Puts the columns to be packed in the first planes, and returns how many planes those are.
  i32 lay_out(bool packing) {
    u8 columns[2][kBlockColumns];
    i32 counts[2] = {};
    for (i32 i = 0; i < used_.n_columns; ++i) {
      const i32 column = used_.columns[i] - block_.first_column;
      const bool whole = !packing || backoffs_[column].left > 0;
      backoffs_[column].left -= packing && whole;
      columns[whole][counts[whole]++] = column;
    }
    chunk_.planes.clear();
    chunk_.planes.add(columns[0], counts[0]);
    const i32 n_packed = chunk_.planes.count();
    chunk_.planes.add(columns[1], counts[1]);
    return n_packed;
  }

  void add_chunk(const u32* rows, i32 size) {
    i64 total_hessian = 0;
    if (kMayPack && size >= kFewestPackedRows) {
      vectorised([&] { total_hessian = pack_values(values_, rows, size, chunk_.packed_values); });
    }
    const i32 n_packed = lay_out(total_hessian > 0);
    const Planes& planes = chunk_.planes;
    chunk_.planes.template copy_rows<Bin>(block_, rows, size);

    Lanes* values = nullptr;
    const auto add_whole = [&](i32 plane, i32 first, i32 width) {
      if (!values) {
        values = reinterpret_cast<Lanes*>(chunk_.values);
        copy_values(values_, rows, size, values);
      }
      const auto bins = [&](i32 k) { return histogram(planes.columns(plane)[first + k]); };
      add_plane_of(width, planes.bins<Bin>(plane) + first, values, size, bins, pace(), prefetcher_);
    };
    if constexpr (kMayPack) {
      for (i32 plane = 0; plane < n_packed; ++plane) {
        const auto bins = [&](i32 k) { return chunk_.packed_bins[k]; };
        add_plane_of(planes.width(plane), planes.bins<Bin>(plane), chunk_.packed_values, size, bins,
                     pace(), prefetcher_);
        for (i32 k = 0; k < planes.width(plane); ++k) {
          if (!unpack(planes.columns(plane)[k], bins(k), total_hessian)) add_whole(plane, k, 1);
        }
      }
    }
    for (i32 plane = n_packed; plane < planes.count(); ++plane) {
      add_whole(plane, 0, planes.width(plane));
    }
  }

  bool unpack(i32 column, u64* packed, i64 total_hessian) {
    const i64 length = smaller(matrix_.length(block_.first_column + column), 256ll);
    bool exact;
    vectorised([&] {
      exact = unpack_bins(packed, length, total_hessian, reinterpret_cast<i64*>(histogram(column)));
    });
    HistogramBuilder::PackingBackoff& backoff = backoffs_[column];
    backoff.left = backoff.length = exact ? 0 : smaller(4 * backoff.length + 1, kLongestBackoff);
    return exact;
  }

  // The rows to prefetch at each step, so that the chunk's passes together cover the next chunk.
  i32 pace() const { return divide_up(kRowsPerStep, chunk_.planes.count()); }

  const BinnedMatrix& matrix_;
  const RowValues& values_;
  const BlockColumns& used_;
  const Block& block_;
  HistogramBuilder::ChunkBuffers& chunk_;
  HistogramBuilder::PackingBackoff* backoffs_;
  Lanes* bins_;
  Prefetcher prefetcher_ = {};
};

template <typename Lanes>
void sum_sparse(const BinnedMatrix& matrix, const RowValues& values, RowPartitioner::Cursor cursor,
                HistogramBuilder::ChunkBuffers& chunk, Lanes* bins) {
  constexpr i32 kAhead = 4;
  const u32* positions = matrix.row_positions.data();
  const i64* starts = matrix.row_starts.data();
  u32* rows = chunk.rows[0];
  Lanes* added = reinterpret_cast<Lanes*>(chunk.values);
  while (const i32 size = cursor.take(rows, kChunkRows)) {
    copy_values(values, rows, size, added);
    std::fill_n(rows + size, 2 * kAhead, rows[size - 1]);
    for (i32 i = 0; i < size; ++i) {
      __builtin_prefetch(starts + rows[i + 2 * kAhead]);
      __builtin_prefetch(positions + starts[rows[i + kAhead]]);
      __builtin_prefetch(positions + starts[rows[i + kAhead]] + 16);
      const Lanes value = added[i];
      const u32* end = positions + starts[rows[i] + 1];
      for (const u32* cell = positions + starts[rows[i]]; cell < end; ++cell) bins[*cell] += value;
    }
  }
}

}  // namespace

void HistogramBuilder::sum(const BinnedMatrix& matrix, const RowValues& values,
                           const BlockColumns& used, const Block* next,
                           const RowPartitioner::Cursor& rows, i64* bins) {
  ChunkBuffers& chunk = *reinterpret_cast<ChunkBuffers*>(chunk_.reserve(sizeof(ChunkBuffers)));
  const Block& block = *used.block;
  const i64 length = matrix.offset(block.end_column) - matrix.offset(block.first_column);
  std::fill_n(bins, length * values.lanes, 0);
  if (!matrix.sparse) backoffs_.resize(matrix.n_columns);
  const auto sum_as = [&](auto* typed) {
    using Lanes = std::remove_pointer_t<decltype(typed)>;
    if (matrix.sparse) {
      vectorised([&] { sum_sparse(matrix, values, rows, chunk, typed); });
    } else if (matrix.wide_bins) {
      DenseAccumulator<u16, Lanes>(matrix, values, used, chunk, backoffs_.data(), typed)
          .add_rows(rows, next);
    } else {
      DenseAccumulator<u8, Lanes>(matrix, values, used, chunk, backoffs_.data(), typed)
          .add_rows(rows, next);
    }
  };
  values.lanes == 2 ? sum_as(reinterpret_cast<TwoLanes*>(bins))
                    : sum_as(reinterpret_cast<FourLanes*>(bins));
}

}  // namespace gbdist
