// The histogram of one block of columns over some of a node's rows.
//
// A bin is `lanes` adjacent int64 (gradient, hessian and perhaps count), so that one vector
// addition updates it. A dense block's rows are
// added a chunk at a time and a plane at a time (planes.h), while the next chunk is prefetched, so
// that a node with scattered rows is about as quick as the root.
//
// One 64-bit addition is faster still, so each chunk is first summed with the gradient in the top
// 33 bits of a word and the hessian in the low 31. Two checks prove the result exact:
// - Hessians are positive. So if the bins of a column add up to the chunk's total hessian, none has
//   overflowed into its gradient, and each is below 2^31.
// - A bin's |gradient| is at most its hessian plus the chunk's sum of max(|gradient| - hessian, 0).
//   So it fits if that sum is at most 2^31.
// A column that fails a check is summed again in full width.
#pragma once

#include <vector>

#include "common/fixed_point.h"
#include "cpu/train/partition.h"

namespace gbdist {

// What each row adds to its bins.
struct RowValues {
  const GradientPair* pairs;
  const WeightedPair* weighted;  // Used in place of `pairs` unless it is null.
  i32 lanes;                     // 2, or 4 with a count and padding.
};

// The columns of one block that a tree may use.
struct BlockColumns {
  const Block* block;
  const i32* columns;
  i32 n_columns;
  i32 first_listed;  // Where `columns` starts in the tree's list.
};

// Builds histograms on one thread, and holds that thread's working memory.
class HistogramBuilder {
 public:
  // Overwrites `bins`, which starts with the block's first column. A sparse column's zero bin stays
  // empty. `next` is the block that will be summed over the same rows after this one, or null.
  void sum(const BinnedMatrix& matrix, const RowValues& values, const BlockColumns& used,
           const Block* next, const RowPartitioner::Cursor& rows, i64* bins);

  struct ChunkBuffers;

  // After a column fails a check, the next `length` chunks sum it in full width, of which `left`
  // are still to come. The length grows with each failure in a row.
  struct PackingBackoff {
    i32 length, left;
  };

 private:
  Buffer<u8> chunk_;
  std::vector<PackingBackoff> backoffs_;
};

}  // namespace gbdist
