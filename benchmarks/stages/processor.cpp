// Prints how many cycles, loads and stores one core does in a second. Every load and store is of 8
// bytes, hits the first-level cache, and is in another cache line than the one before, as with the
// bins of a histogram.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>

namespace {

constexpr int kUnrolled = 64, kTurns = 20000, kTrials = 50;
alignas(64) volatile std::uint64_t lines[kUnrolled][8];

template <typename Operation>
double per_second(Operation operation) {
  double best = 0.0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    for (int turn = 0; turn < kTurns; ++turn) {
#pragma GCC unroll 64
      for (int i = 0; i < kUnrolled; ++i) operation(i);
    }
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, kUnrolled * kTurns / taken.count());
  }
  return best;
}

}  // namespace

int main() {
  std::uint64_t value = 1;
  // Each addition waits for the last one, and takes one cycle.
  const double cycles = per_second([value](int) mutable {
    value += value;
    asm volatile("" : "+r"(value));
  });
  // A base in a register keeps the instructions short, and the decoder out of the result.
  auto* base = lines;
  asm("" : "+r"(base), "+r"(value));
  const double loads = per_second([=](int i) { asm volatile("" : : "r"(base[i][i % 8])); });
  const double stores = per_second([=](int i) { base[i][i % 8] = value; });
  std::printf("%g %g %g\n", cycles, loads, stores);
}
