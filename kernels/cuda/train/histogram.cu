// Sums of derivatives by bin, for all tasks of a step in one launch.
//
// The tasks' rows are laid end to end and cut into equal shares, so that blocks finish together
// however uneven the nodes are. A block takes one share and one tile of columns, sums it in shared
// memory with 32-bit atomics (see `add_to_cell`), and adds the result to the global int64 sums.
//
// Shared memory is [plane][bin][column of the tile]. A thread loads one 64-bit word of one row, and
// the threads on different rows start at different bins of their word. So with a tile of 32 columns
// a warp touches each column once in each instruction, and never a bank twice.
#include "cuda/train/tree.cuh"

#ifndef BIN_BYTES
#define BIN_BYTES 1  // 0 for sparse rows, which are one column with all the bins.
#endif
#ifndef WEIGHTED
#define WEIGHTED 0  // 1 for int64 terms: those of weighted rows, or of the wide form.
#endif
#ifndef COUNTED
#define COUNTED 0
#endif

using namespace gbdist;

// Where a column of the rows being summed is in a histogram. Its size is 0 if it has no place.
struct alignas(8) BinRange {
  i32 offset;
  i32 size;
};

struct Tiling {
  BinnedRows rows;  // The tree's, or a copy of its sampled columns.
  const BinRange* spans;
  i32 n_tiles;
  i32 row_threads;  // A power of two: for dense rows, the words of a tile.
  i32 shared_bins;  // Higher bins go straight to global memory.
  i32 min_share;
};

namespace {

constexpr bool kSparse = BIN_BYTES == 0;
constexpr i32 kBinBits = kSparse ? 32 : 8 * BIN_BYTES;
constexpr i32 kWordBins = kSparse ? 1 : 64 / kBinBits;
constexpr i32 kLanes = 2 + COUNTED;
// An unweighted term is at most 2^24, so a cell carries at most once in 256 additions, and the
// carry can go to global memory. Weighted terms may carry every time, and get two planes for it.
constexpr i32 kPlanes = kLanes + 2 * WEIGHTED;
constexpr i32 kRowsInFlight = WEIGHTED ? 2 : 3;
// Clearing and flushing shared memory costs about as much as summing kFlushRows rows in it, and a
// row costs kDirectCost times as much without it.
constexpr i32 kFlushRows = 512;
constexpr i32 kDirectCost = 8;
constexpr i32 kDirectRows = kFlushRows / kDirectCost;

// A rank has under 2^31 rows, so the costs of a step add up within 32 bits.
GBDIST_INLINE u32 cost_of(u32 n_rows) {
  return n_rows < kDirectRows ? kDirectCost * n_rows : n_rows + kFlushRows;
}

struct RowGradient {
  i64 gradient;
  i64 hessian;
};

struct Carries {
  i32 gradient;
  i32 hessian;
};

GBDIST_INLINE RowGradient term_of(const Tree& tree, u32 row) {
  if (WEIGHTED) {
    const longlong2 pair = __ldg(tree.weighted_pairs + row);
    return {pair.x, pair.y};
  }
  const int2 pair = __ldg(tree.pairs + row);
  return {pair.x, static_cast<u32>(pair.y)};
}

// The bins that a thread has of one row, shuffled so that it starts at its own column of the tile.
struct BinWord {
  u64 bins;
  u32 first_column;

  GBDIST_INLINE u32 bin(i32 j) const { return (bins >> (j * kBinBits)) & ((1ull << kBinBits) - 1); }
  GBDIST_INLINE u32 column(i32 j) const { return first_column ^ j; }
};

// One block's part of one histogram.
struct HistogramTile {
  u32* cells;
  i64* histogram;
  const BinRange* spans;
  i32 n_columns;
  i32 n_bins;

  GBDIST_INLINE i32 plane_size() const { return n_bins * n_columns; }
  GBDIST_INLINE bool holds(u32 bin) const { return BIN_BYTES == 1 || bin < n_bins; }

  GBDIST_INLINE u32* cell(const BinWord& word, i32 j, i32 plane) const {
    // In bytes, and with the XOR last, since that compiles to the fewest instructions.
    const u32 offset = (word.bin(j) * (4 * n_columns) + 4 * word.first_column) ^ (4 * j);
    return reinterpret_cast<u32*>(reinterpret_cast<u8*>(cells + plane * plane_size()) + offset);
  }

  // Null for a column that the tree leaves out.
  GBDIST_INLINE i64* global_sums(u32 column, u32 bin) const {
    const BinRange span = spans[column];
    return bin < span.size ? histogram + static_cast<i64>(span.offset + bin) * kLanes : nullptr;
  }

  GBDIST_INLINE void add_to_global(u32 column, u32 bin, const Sums& sums) const {
    i64* target = global_sums(column, bin);
    if (!target) return;
    add_global(target, sums.gradient);
    add_global(target + 1, sums.hessian);
    if (COUNTED) add_global(target + 2, sums.count);
  }

  GBDIST_INLINE void clear() const {
    for (i32 i = threadIdx.x; i < kPlanes * plane_size(); i += blockDim.x) {
      cells[i] = i < 2 * plane_size() ? kCellZero : 0;
    }
  }

  // All of a word's atomics are issued before any of their results is waited for.
  GBDIST_INLINE void add(const BinWord& word, const RowGradient& term) const {
    Carries carries[kWordBins] = {};
    bool holds_all = true;
#pragma unroll
    for (i32 j = 0; j < kWordBins; ++j) {
      if (holds(word.bin(j))) {
        carries[j].gradient = add_to_cell(cell(word, j, 0), term.gradient);
        carries[j].hessian = add_to_cell(cell(word, j, 1), term.hessian);
        if (COUNTED) atomicAdd(cell(word, j, 2), 1u);
      } else {
        holds_all = false;
      }
    }
    WEIGHTED ? keep(word, carries) : spill(word, carries);
    if (!holds_all) add_directly(word, term, n_bins);
  }

  // Adds the bins from `lowest` on to global memory.
  GBDIST_INLINE void add_directly(const BinWord& word, const RowGradient& term, u32 lowest) const {
#pragma unroll 1
    for (i32 j = 0; j < kWordBins; ++j) {
      if (word.bin(j) < lowest) continue;
      add_to_global(word.column(j), word.bin(j), {term.gradient, term.hessian, 1});
    }
  }

  GBDIST_INLINE void keep(const BinWord& word, const Carries* carries) const {
#pragma unroll
    for (i32 j = 0; j < kWordBins; ++j) {
      if (carries[j].gradient) atomicAdd(cell(word, j, kLanes), u32(carries[j].gradient));
      if (carries[j].hessian) atomicAdd(cell(word, j, kLanes + 1), u32(carries[j].hessian));
    }
  }

  // These carries are 0 or have their term's sign and size 1, so they gather into one set of bits,
  // and the usual case takes one branch.
  GBDIST_INLINE void spill(const BinWord& word, const Carries* carries) const {
    i32 gradients = 0, hessians = 0;
#pragma unroll
    for (i32 j = kWordBins - 1; j >= 0; --j) {
      gradients += gradients + carries[j].gradient;
      hessians += hessians + carries[j].hessian;
    }
    for (u32 bits = abs(gradients) | hessians << kWordBins; bits; bits &= bits - 1) {
      const u32 bit = __ffs(bits) - 1, j = bit % kWordBins, is_hessian = bit / kWordBins;
      if (i64* target = global_sums(word.column(j), word.bin(j))) {
        add_global(target + is_hessian, carried(is_hessian || gradients > 0 ? 1 : -1));
      }
    }
  }

  // Four neighbouring threads take four bins of a column, which share sectors of global memory.
  GBDIST_INLINE void flush() const {
    const i32 column = threadIdx.x / 4 % n_columns;
    const i32 end = smaller(n_bins, spans[column].size);
    const i32 first = threadIdx.x / (4 * n_columns) * 4 + threadIdx.x % 4;
    for (i32 bin = first; bin < end; bin += blockDim.x / n_columns) {
      const u32* cell = cells + bin * n_columns + column;
      Sums sums = {cell_value(cell[0]), cell_value(cell[plane_size()]), 0};
      if (COUNTED) sums.count = cell[2 * plane_size()];
      if (WEIGHTED) {
        sums.gradient += carried(cell[kLanes * plane_size()]);
        sums.hessian += carried(cell[(kLanes + 1) * plane_size()]);
      }
      add_to_global(column, bin, sums);
    }
  }
};

// Calls `add(word, term)` on this thread's part of the rows.
template <typename Add>
GBDIST_INLINE void for_each_word(const Tree& tree, const Tiling& tiling, i32 first_word,
                                 const i32* rows, u32 n_rows, Add add) {
  const BinnedRows& binned = tiling.rows;
  const u32 member = threadIdx.x & (tiling.row_threads - 1);
  const u32 team = threadIdx.x / tiling.row_threads, n_teams = blockDim.x / tiling.row_threads;
  if (kSparse) {
    for (u32 i = team; i < n_rows; i += n_teams) {
      const RowGradient term = term_of(tree, rows[i]);
      const i64 begin = binned.row_starts[rows[i]], end = binned.row_starts[rows[i] + 1];
      for (i64 cell = begin + member; cell < end; cell += tiling.row_threads) {
        add(BinWord{binned.cells[cell], 0}, term);
      }
    }
    return;
  }
  if (first_word + member >= binned.row_words) return;
  const u64* words = binned.words + first_word + member;
  const u32 turn = team % kWordBins;
  const u32 selector = 0x3210 ^ (turn * BIN_BYTES * 0x1111);  // Puts bin j ^ turn at j.
  for (u32 first = team; first < n_rows; first += kRowsInFlight * n_teams) {
    u64 bins[kRowsInFlight];
    RowGradient terms[kRowsInFlight];
#pragma unroll
    for (i32 k = 0; k < kRowsInFlight; ++k) {
      // Reading the last row again past the end keeps all the loads clear of branches.
      const u32 row = __ldg(rows + smaller(first + k * n_teams, n_rows - 1));
      bins[k] = __ldg(words + static_cast<u64>(row) * static_cast<u32>(binned.row_words));
      terms[k] = term_of(tree, row);
    }
#pragma unroll
    for (i32 k = 0; k < kRowsInFlight; ++k) {
      if (k > 0 && first + k * n_teams >= n_rows) break;
      const u32 low = bins[k], high = bins[k] >> 32;
      const u64 shuffled = __byte_perm(low, high, selector) | u64{__byte_perm(high, low, selector)}
                                                                  << 32;
      add(BinWord{shuffled, member * kWordBins + turn}, terms[k]);
    }
  }
}

GBDIST_INLINE void sum_rows(const Tree& tree, const Tiling& tiling, const HistogramTile& tile,
                            i32 first_word, const i32* rows, i32 n_rows) {
  if (n_rows < kDirectRows) {
    return for_each_word(tree, tiling, first_word, rows, n_rows,
                         [&](BinWord word, RowGradient term) { tile.add_directly(word, term, 0); });
  }
  tile.clear();
  __syncthreads();
  for_each_word(tree, tiling, first_word, rows, n_rows,
                [&](BinWord word, RowGradient term) { tile.add(word, term); });
  __syncthreads();
  tile.flush();
  __syncthreads();
}

}  // namespace

// Neighbouring blocks take the same rows, so between them they use all of each line they fetch.
extern "C" __global__ void __launch_bounds__(1024, 1)
    build_histograms(TreeStorage storage, Tiling tiling) {
  const Tree tree(storage);
  extern __shared__ u32 cells[];
  const i32 n_sides = 2 * tree.counters->n_tasks, step = tree.subtract ? 2 : 1;
  // The root's side 1 is the rows that were not sampled.
  const i32 end = tree.tasks[0].parent < 0 ? smaller(n_sides, 1) : n_sides;
  u32 total = 0;
  for (i32 i = 0; i < end; i += step) total += cost_of(tree.task_rows[i]);
  const u32 n_shares = gridDim.x / tiling.n_tiles;
  const u32 share = larger<u32>((total + n_shares - 1) / n_shares, tiling.min_share);

  const i32 first_word = blockIdx.x % tiling.n_tiles * tiling.row_threads;
  HistogramTile tile = {cells, nullptr, tiling.spans + first_word * kWordBins,
                        kSparse ? 1 : tiling.row_threads * kWordBins, tiling.shared_bins};
  // In units of cost: what is still to pass over, and then to take.
  u32 skip = blockIdx.x / tiling.n_tiles * share, take = share;
  for (i32 i = 0; i < end && take > 0; i += step) {
    const u64 n_rows = tree.task_rows[i];
    const u32 cost = cost_of(n_rows), from = smaller(skip, cost), size = smaller(take, cost - from);
    skip -= from;
    take -= size;
    if (size == 0) continue;
    const Task& task = tree.tasks[i / 2];
    const i32* rows = tree.rows_at(task.depth) + (i % 2 ? task.end - n_rows : task.begin);
    const i32 first = n_rows * from / cost, last = n_rows * (from + size) / cost;
    tile.histogram = tree.built_for(i / 2, i % 2);
    sum_rows(tree, tiling, tile, first_word, rows + first, last - first);
  }
}

// Copies the tree's columns side by side, so that a tree with few of them reads only those.
extern "C" __global__ void compact_columns(TreeStorage storage, BinnedRows compact) {
  const Tree tree(storage);
  for (i64 i = grid_thread(); i < compact.n_rows * compact.row_words; i += grid_threads()) {
    const i64 row = i / compact.row_words;
    compact.words[i] = compact.pack(i % compact.row_words, tree.n_tree_columns, [&](i32 position) {
      return tree.rows.bin(row, tree.tree_columns[position].column, tree.columns);
    });
  }
}
