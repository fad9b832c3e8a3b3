// The histogram of one block of columns over some of a node's rows.
//
// A bin is `lanes` int64 in a row, so that one vector addition updates it. A dense block's rows are
// added a chunk at a time and a plane at a time (planes.h), while the next chunk is prefetched, so
// that a node with scattered rows is about as quick as the root.
//
// One 64-bit addition is quicker still, so a chunk is first tried with 31 bits of hessian under 33
// of gradient. That is exact whenever two checks pass. Hessians are positive, so if a column's
// bins add up to the chunk's total hessian, none has carried and each is below 2^31. A bin's
// gradient is at most its hessian plus what the chunk's gradients exceed their hessians by, so it
// fits if that excess is within 2^31. A column that fails is added again in full width.
#pragma once

#include <vector>

#include "cpu/train/partition.h"

namespace gbdist {

struct WeightedPair {
  i64 gradient;
  i64 hessian;
};

// What each row adds to its bins.
struct RowValues {
  const GradientPair* pairs;
  const WeightedPair* weighted;  // Used in place of `pairs` unless it is null.
  i32 lanes;                     // 2, or 4 with a count and an unused lane.
};

// The columns of one block that a tree may use.
struct BlockColumns {
  const Block* block;
  const i32* columns;
  i32 n_columns;
  i32 first_listed;  // Where `columns` starts in the tree's list.
};

// One thread's working memory.
class Summer {
 public:
  // Overwrites `bins`, which starts with the block's first column. A sparse column's zero bin stays
  // empty. `next` is the block that will be summed over the same rows after this one, or null.
  void sum(const BinnedMatrix& matrix, const RowValues& values, const BlockColumns& used,
           const Block* next, const Partition::Cursor& rows, i64* bins);

  struct Chunk;

  // A column that failed the check is not packed for some chunks: more after each failure.
  struct Rest {
    i32 length, left;
  };

 private:
  Buffer<u8> chunk_;
  std::vector<Rest> rests_;
};

}  // namespace gbdist
