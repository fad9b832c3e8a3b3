// The area under a curve of one class against the rest, over the rows of all ranks.
//
// Each rank sorts its own rows by a key: the class's rows first and then the others, each by
// falling probability. The ranks then gather their sorted keys, a window at a time. For each of its
// distinct probabilities a rank finds, by binary search, the weight that every rank has above it
// and at it. That gives the probability's term, which the lowest rank that has it adds to its sum.
//
// The grid's second axis is the class, and several are done at once.
#include "common/links.h"
#include "common/metrics/order.h"
#include "cuda/metrics/exact_sum.cuh"
#include "cuda/runtime/sort.cuh"

using namespace gbdist;

// Arrays are (classes, rows) unless they say otherwise.
struct SortedRows {
  u64* keys;
  u64* spare_keys;
  i64* weights;  // Null for all 1, as the next then is. Once sorted, they become running sums.
  i64* spare_weights;
  i64* tile_sums;  // (classes, tiles, kDigits). A block takes a tile of `tile_rows` rows.
  i64 n_rows;
  i64 tile_rows;

  GBDIST_INLINE i64 class_start() const { return blockIdx.y * n_rows; }
  GBDIST_INLINE i64 tile_start() const { return class_start() + blockIdx.x * tile_rows; }
  GBDIST_INLINE i32 tile_size() const {
    return smaller(tile_rows, n_rows - blockIdx.x * tile_rows);
  }
  GBDIST_INLINE i64* sums_of(i64 tile) const {
    return tile_sums + (blockIdx.y * gridDim.x + tile) * kDigits;
  }
};

// Each rank's sorted keys from `first` to `first + size`, with kPadding past its last. A rank's
// part has `size` keys for each class, and if there are weights, then as many running sums.
struct KeyWindow {
  u64* parts;
  i64 part_size;
  i64 sums_offset;  // From a key to its running sum; 0 if there are no weights.
  i64 first;
  i64 size;
  CurvePoint* points;  // (classes, rows): what the windows so far have added up. Null for one.
  i32 rank;
  i32 n_ranks;
};

namespace {

constexpr u64 kNegative = 1ull << 62, kPadding = ~0ull;

// The bits of a number from 0 to 1 are below kNegative. NaN comes before any number.
GBDIST_INLINE u64 key_of(double probability, bool is_positive) {
  const u64 key = probability == probability ? kNegative - 1 - to_bits(probability) : 0;
  return is_positive ? key : key | kNegative;
}

GBDIST_INLINE i32 key_digit(u64 key, i32 shift) { return (key >> shift) % kDigits; }

// One class of one rank's part of a window. Its running sums start from the window's first key.
struct KeyRun {
  const u64* keys;
  i64 sums_offset;
  i64 size;

  // The weight of the keys that are less than `key`.
  GBDIST_INLINE i64 weight_before(u64 key) const {
    if (keys[0] >= key) return 0;
    const auto key_at = [&](i64 place) { return static_cast<i64>(keys[place] >= key); };
    const i64 last = keys[size - 1] < key ? size - 1 : last_at_most(0, size, key_at);
    return sums_offset ? keys[last + sums_offset] : last + 1;
  }
};

}  // namespace

// `scores` is (outputs, rows). With several outputs, `softmaxes` has an entry for each row, which
// is found once for all classes: when `is_first`.
extern "C" __global__ void make_keys(SortedRows rows, const i32* classes, i32 n_classes,
                                     const double* labels, const i64* weights, const double* scores,
                                     i32 n_outputs, Softmax* softmaxes, i32 is_first) {
  for (i64 row = grid_thread(); row < rows.n_rows; row += grid_threads()) {
    if (softmaxes && is_first) softmaxes[row] = softmax_of(scores + row, rows.n_rows, n_outputs);
    for (i32 k = 0; k < n_classes; ++k) {
      const double probability =
          softmaxes ? softmaxes[row].probability(scores[classes[k] * rows.n_rows + row])
                    : sigmoid(scores[row]);
      rows.keys[k * rows.n_rows + row] = key_of(probability, labels[row] == classes[k]);
      if (weights) rows.weights[k * rows.n_rows + row] = weights[row];
    }
  }
}

// A pass of the sort is these two kernels. Every other pass goes from the spare arrays back.
extern "C" __global__ void __launch_bounds__(kBlock) count_digits(SortedRows rows, i32 shift) {
  __shared__ i32 counts[kDigits];
  const u64* keys = (shift / kDigitBits % 2 ? rows.spare_keys : rows.keys) + rows.tile_start();
  counts[threadIdx.x] = 0;
  __syncthreads();
  for (i32 i = threadIdx.x; i < rows.tile_size(); i += kBlock) {
    atomicAdd(&counts[key_digit(keys[i], shift)], 1);
  }
  __syncthreads();
  rows.sums_of(blockIdx.x)[threadIdx.x] = counts[threadIdx.x];
}

extern "C" __global__ void __launch_bounds__(kBlock) move_by_digit(SortedRows rows, i32 shift) {
  const bool back = shift / kDigitBits % 2;
  const auto entries = [&](bool spare, i64 start) -> Entries<u64, i64> {
    i64* weights = spare ? rows.spare_weights : rows.weights;
    return {(spare ? rows.spare_keys : rows.keys) + start, weights ? weights + start : nullptr};
  };
  const auto first_place = [&](i32) {
    i32 in_all_tiles = 0, in_earlier_tiles = 0, total = 0;
    for (i32 tile = 0; tile < gridDim.x; ++tile) {
      const i32 count = rows.sums_of(tile)[threadIdx.x];
      in_all_tiles += count;
      if (tile < blockIdx.x) in_earlier_tiles += count;
    }
    return block_offset(in_all_tiles, &total) + in_earlier_tiles;
  };
  const Entries<u64, i64> in = entries(back, rows.tile_start());
  sort_by_digit<u64, i64>(
      in.values, in.weights, rows.tile_size(), [&](u64 key) { return key_digit(key, shift); },
      first_place, entries(!back, rows.class_start()));
}

// These two turn the sorted weights into running sums: first within each tile, and then throughout.
extern "C" __global__ void __launch_bounds__(kBlock) sum_within_tiles(SortedRows rows) {
  i64* weights = rows.weights + rows.tile_start();
  i64 total = 0;
  for (i32 first = 0; first < rows.tile_size(); first += kBlock) {
    const i32 i = first + threadIdx.x;
    const i64 weight = i < rows.tile_size() ? weights[i] : 0, before = block_offset(weight, &total);
    if (i < rows.tile_size()) weights[i] = before + weight;
  }
  if (threadIdx.x == 0) *rows.sums_of(blockIdx.x) = total;
}

extern "C" __global__ void __launch_bounds__(kBlock) sum_across_tiles(SortedRows rows) {
  i64 before = 0;
  for (i32 tile = 0; tile < blockIdx.x; ++tile) before += *rows.sums_of(tile);
  for (i32 i = threadIdx.x; i < rows.tile_size(); i += kBlock) {
    rows.weights[rows.tile_start() + i] += before;
  }
}

// Writes this rank's part of the window.
extern "C" __global__ void fill_window(SortedRows rows, KeyWindow window) {
  u64* part = window.parts + window.rank * window.part_size + blockIdx.y * window.size;
  const i64 start = rows.class_start() + window.first;
  for (i64 i = grid_thread(); i < window.size; i += grid_threads()) {
    const bool is_row = window.first + i < rows.n_rows;
    part[i] = is_row ? rows.keys[start + i] : kPadding;
    if (rows.weights && is_row) {
      part[i + window.sums_offset] =
          rows.weights[start + i] - (window.first ? rows.weights[start - 1] : 0);
    }
  }
}

// `positives` has each class's weight over all ranks. `limbs` is (classes, kExactLimbs), and is
// null for every window but the last.
extern "C" __global__ void __launch_bounds__(kBlock)
    tally_window(SortedRows rows, KeyWindow window, i32 curve, const i64* positives, i64* limbs) {
  __shared__ BlockSum sum;
  if (limbs) sum.clear();
  const u64* keys = rows.keys + rows.class_start();
  const bool of_positives = advances_on_positives(curve);
  for (i64 i = grid_thread(); i < rows.n_rows; i += grid_threads()) {
    // The terms of probabilities that only the other rows have are 0.
    if ((keys[i] < kNegative) != of_positives || (i > 0 && keys[i - 1] == keys[i])) continue;
    // Every positive key is less than every negative one, so `negatives` will count those too.
    CurvePoint point = {0, -positives[blockIdx.y], 0, 0};
    if (window.first > 0) point = window.points[rows.class_start() + i];
    const u64 positive = keys[i] & ~kNegative, negative = keys[i] | kNegative;
    for (i32 rank = 0; rank < window.n_ranks && point.positives >= 0; ++rank) {
      const KeyRun run = {window.parts + rank * window.part_size + blockIdx.y * window.size,
                          window.sums_offset, window.size};
      const i64 up_to[] = {run.weight_before(positive + 1), run.weight_before(negative + 1)};
      const i64 tied[] = {up_to[0] - run.weight_before(positive),
                          up_to[1] - run.weight_before(negative)};
      point = {point.positives + up_to[0], point.negatives + up_to[1],
               point.tied_positives + tied[0], point.tied_negatives + tied[1]};
      // The term is a lower rank's.
      if (rank < window.rank && (of_positives ? tied[0] : tied[1]) > 0) point.positives = -1;
    }
    if (!limbs) {
      window.points[rows.class_start() + i] = point;
    } else if (point.positives >= 0) {
      sum.add(curve_term(curve, point, positives[blockIdx.y]));
    }
  }
  if (limbs) sum.flush(limbs + blockIdx.y * kExactLimbs);
}
