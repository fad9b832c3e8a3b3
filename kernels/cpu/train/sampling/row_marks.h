// Marks the rows that a tree leaves out.
#pragma once

#include "common/random.h"
#include "cpu/runtime/dispatch.h"
#include "cpu/runtime/thread_pool.h"

namespace gbdist {

// Sets left_out[row] to 0 if is_sampled(row, its global position), and otherwise to 1.
template <typename IsSampled>
void mark_rows(ThreadPool& pool, const Run* runs, i32 n_runs, i64 n_rows, u8* left_out,
               IsSampled is_sampled) {
  // The arguments are copies, or each byte that is stored could have changed them.
  const auto mark = [](IsSampled test, i64 begin, i64 end, i64 shift, u8* __restrict marks) {
    for (i64 row = begin; row < end; ++row) marks[row] = !test(row, row + shift);
  };
  pool.for_ranges(n_rows, 8192, [&](i64 begin, i64 end, int) {
    for (i32 run = 0; run < n_runs; ++run) {
      const i64 start = runs[run].local_start, shift = runs[run].global_start - start;
      const i64 stop = smaller(run + 1 < n_runs ? runs[run + 1].local_start : n_rows, end);
      if (stop > larger(start, begin)) {
        vectorised([&] { mark(is_sampled, larger(start, begin), stop, shift, left_out); });
      }
    }
  });
}

}  // namespace gbdist
