// A gradient and a hessian in one 64-bit word, so that one integer addition updates a bin.
//
// The top `t` bits hold the hessian, in units that drop the low bits which are 0 in every row. The
// other 64 - t bits hold gradient + r * units, where r = 2^(63 - 2t). A row is packed only if that
// is in [0, 2r * units). So the low field can't overflow before the top one does, and the
// processor's carry flag reports every overflow. A bin that carries is moved to the full-width
// histogram, and a row that can't be packed is added there directly. The sums are thus exact for
// any `t`, which is chosen from a sample of rows to make both events rare.
#pragma once

#include <optional>

#include "common/fixed_point.h"

namespace gbdist {

class Packing {
 public:
  // The quickest for rows like these, or none if full-width sums would be quicker.
  static std::optional<Packing> choose(const WeightedPair* sample, i32 size);

  // Returns 0 if the row can't be packed.
  u64 pack(const WeightedPair& pair) const {
    const u64 units = static_cast<u64>(pair.hessian) >> unit_bits_;
    const i64 low = pair.gradient + (units << ratio_bits_), limit = units << (ratio_bits_ + 1);
    const bool fits = ((pair.hessian & lost_bits_) == 0) & (low >= 0) & (low < limit);
    return ((units << low_bits_) + low) & -static_cast<u64>(fits);
  }

  WeightedPair unpack(u64 word) const {
    const u64 units = word >> low_bits_;
    return {static_cast<i64>((word & (top_one_ - 1)) - (units << ratio_bits_)),
            static_cast<i64>(units << unit_bits_)};
  }

  // How many typical rows a bin can take, and still be well short of a carry.
  i64 safe_rows() const { return safe_rows_; }

 private:
  Packing(i64 unit_bits, i64 top_bits, double mean_units);

  i64 unit_bits_, low_bits_, ratio_bits_;
  u64 top_one_, lost_bits_;
  i64 safe_rows_;
};

// Adds `word` to `bin`, and counts a carry.
inline void add_counting_carry(u64& bin, u64 word, u32& carries) {
#if defined(__x86_64__)
  // Compilers load, add and store separately, which takes a third longer.
  asm("add %2, %0\n\tadc $0, %1" : "+m"(bin), "+r"(carries) : "r"(word) : "cc");
#else
  carries += __builtin_add_overflow(bin, word, &bin);
#endif
}

}  // namespace gbdist
