#include "cpu/train/histogram/packing.h"

namespace gbdist {
namespace {

// Rough costs, in cycles for each bin update that they affect.
constexpr double kCostOfUnpackedRow = 5.0;
constexpr double kCostOfCarry = 25.0;
constexpr double kCostOfFullWidth = 0.6;

constexpr i64 kMostTopBits = 31, kFewestTopBits = 12;

}  // namespace

Packing::Packing(i64 unit_bits, i64 top_bits, double mean_units)
    : unit_bits_(unit_bits),
      low_bits_(64 - top_bits),
      ratio_bits_(63 - 2 * top_bits),
      top_one_(1ull << low_bits_),
      lost_bits_(~(((1ull << top_bits) - 1) << unit_bits)),
      safe_rows_((1ll << top_bits) / (3 * mean_units)) {}

std::optional<Packing> Packing::choose(const WeightedPair* sample, i32 size) {
  u64 used_bits = 1ull << kMostTopBits;  // Keeps an unpacked hessian below 2^62.
  double total = 0.0;
  for (i32 i = 0; i < size; ++i) {
    used_bits |= sample[i].hessian;
    total += sample[i].hessian;
  }
  const i64 unit_bits = __builtin_ctzll(used_bits);
  const double mean_units = total / size / (1ll << unit_bits);

  std::optional<Packing> best;
  double least_cost = kCostOfFullWidth;
  for (i64 top_bits = kMostTopBits; top_bits >= kFewestTopBits; --top_bits) {
    double cost = kCostOfCarry * mean_units / (1ll << top_bits);
    if (cost >= least_cost) break;
    const Packing packing(unit_bits, top_bits, mean_units);
    i32 unpacked = 0;
    for (i32 i = 0; i < size; ++i) unpacked += packing.pack(sample[i]) == 0;
    cost += kCostOfUnpackedRow * unpacked / size;
    if (cost < least_cost) {
      least_cost = cost;
      best = packing;
    }
  }
  return best;
}

}  // namespace gbdist
