// One pass of a radix sort, for a block of kBlock threads.
#pragma once

#include "cuda/runtime/threads.cuh"

namespace gbdist {

constexpr i32 kDigitBits = 8, kDigits = 1 << kDigitBits;
static_assert(kDigits == kBlock, "A thread adds up the counts of one digit.");

template <typename T, typename Weight>
struct Entries {
  T* values;
  Weight* weights;  // Null if there are none.
};

// A stable sort of `size` entries by `digit_of(value)`. Each warp counts, and then moves, its own
// run of them. Thread d calls `first_place(count)` with the number of entries that have digit d,
// and the result says where in `out` they begin.
template <typename T, typename Weight, typename Digit, typename FirstPlace>
GBDIST_INLINE void sort_by_digit(const T* values, const Weight* weights, i32 size, Digit digit_of,
                                 FirstPlace first_place, Entries<T, Weight> out) {
  constexpr i32 kWarps = kBlock / kWarp;
  __shared__ i32 places[kWarps][kDigits];
  i32* next = places[warp()];
  const i32 run = (size + kBlock - 1) / kBlock * kWarp;
  const i32 begin = warp() * run, end = smaller(begin + run, size);
  for (i32 w = 0; w < kWarps; ++w) places[w][threadIdx.x] = 0;
  __syncthreads();
  for (i32 i = begin + lane(); i < end; i += kWarp) atomicAdd(&next[digit_of(values[i])], 1);
  __syncthreads();

  i32 count = 0;
  for (i32 w = 0; w < kWarps; ++w) count += places[w][threadIdx.x];
  i32 start = first_place(count);
  for (i32 w = 0; w < kWarps; ++w) {
    const i32 length = places[w][threadIdx.x];
    places[w][threadIdx.x] = start;
    start += length;
  }
  __syncthreads();

  for (i32 first = begin; first < end; first += kWarp) {
    const i32 i = first + lane();
    const T value = i < end ? values[i] : T{0};
    const i32 digit = i < end ? digit_of(value) : kDigits;
    const u32 alike = __match_any_sync(kAllLanes, digit);
    const i32 earlier = __popc(alike & ((1u << lane()) - 1));
    const bool leads = i < end && earlier == 0;
    const i32 claimed = leads ? atomicAdd(&next[digit], __popc(alike)) : 0;
    const i32 place = __shfl_sync(kAllLanes, claimed, __ffs(alike) - 1) + earlier;
    if (i < end) out.values[place] = value;
    if (i < end && weights) out.weights[place] = weights[i];
    __syncwarp();  // The next values claim their places after these.
  }
  __syncthreads();
}

}  // namespace gbdist
