// Vector instructions chosen at run time. `vectorised(body)` compiles `body`, with all that it
// calls, once for each instruction set, and runs the best one that this processor has. Contraction
// to FMA is off, so they all give the same bits.
#pragma once

namespace gbdist {

enum class InstructionSet { kBaseline, kAvx2, kAvx512 };

// The best that the processor has, capped by the environment variable GBDIST_ISA.
InstructionSet instruction_set();

#if defined(__x86_64__)
#define GBDIST_AVX2 __attribute__((target("avx2,bmi,bmi2,popcnt")))
#define GBDIST_AVX512 \
  __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,avx2,bmi,bmi2,popcnt")))

template <typename Body>
GBDIST_AVX512 __attribute__((flatten, noinline)) void run_avx512(Body body) {
  body();
}

template <typename Body>
GBDIST_AVX2 __attribute__((flatten, noinline)) void run_avx2(Body body) {
  body();
}
#endif

template <typename Body>
void vectorised(Body body) {
#if defined(__x86_64__)
  if (instruction_set() == InstructionSet::kAvx512) return run_avx512(body);
  if (instruction_set() == InstructionSet::kAvx2) return run_avx2(body);
#endif
  body();
}

}  // namespace gbdist
