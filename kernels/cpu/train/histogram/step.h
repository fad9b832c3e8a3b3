// The histograms and split search of one step's tasks, shared among threads.
//
// Work is dealt out by task, then by block, and last by rows. In a group of one, a thread that sums
// a whole block of a task searches it at once, and those bins never leave its cache. The other
// bins wait in `partials_`, for the rest of their rows or for the other ranks'.
#pragma once

#include <vector>

#include "cpu/train/histogram/histogram.h"
#include "cpu/train/histogram/wire.h"
#include "cpu/train/split.h"

namespace gbdist {

class Step {
 public:
  Step(ThreadPool& pool, const BinnedMatrix& matrix, const Partition& partition, Tree& tree,
       const Ranks& ranks);

  void start_tree(const RowValues& values, const i32* columns, i32 n_columns);

  // Sums the local rows. In a group of one, it also searches.
  void build();

  // In a larger group, these follow: see wire.h. `bounds` has one entry per task and segment.
  i64 n_bounds() const { return tree_.tasks.size() * segments_.size(); }
  void local_bounds(Sums* bounds);
  i64 plan_words(const Sums* bounds);  // Returns the words for each rank.
  void pack(i64* words);
  void search_owned(const i64* words);

  // Two splits for each task: the best that this rank found.
  void best_splits(Split* splits) const;

 private:
  // Some blocks of a task, over some of its rows.
  struct Item {
    i32 task, first_block, end_block;
    i64 first_row, n_rows;
    i64 partial;  // Where its bins go in `partials_`; -1 to search them at once.
    i64 cost;
  };

  // The parts of one block of one task, which lie one after the other in `partials_`.
  struct Pile {
    i32 task, block, n_parts;
    i64 partial;
  };

  struct Worker {
    Searcher searcher;
    Summer summer;
    Buffer<i64> bins;
  };

  void plan_items();
  void plan_task(i32 task, i64 grain);
  i64 cost(i32 task) const;
  void sum_item(const Item& item, Worker& worker);
  void finish_piles();
  template <typename Body>
  void for_segments(bool owned_only, Body body);

  bool alone() const { return !ranks_.exchanging; }
  i64 origin(i32 block) const { return matrix_.offset(blocks_[block].block->first_column); }
  i64 block_size(i32 block) const;

  ThreadPool& pool_;
  const BinnedMatrix& matrix_;
  const Partition& partition_;
  Tree& tree_;
  Ranks ranks_;
  std::vector<Worker> workers_;

  RowValues values_;
  std::vector<i32> columns_;
  std::vector<BlockColumns> blocks_;  // Those with a column in the list.
  i64 listed_bins_;
  double cells_per_row_;

  std::vector<Item> items_;
  std::vector<Pile> piles_;
  i64 partials_used_;
  Buffer<i64> partials_;

  std::vector<Segment> segments_;
  std::vector<i32> segment_blocks_;
  std::vector<Sums> bounds_;
  std::vector<i64> word_starts_;  // Within the owner's share.
  std::vector<i64> owner_words_;
  i64 share_words_;
};

}  // namespace gbdist
