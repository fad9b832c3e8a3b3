// Each row's derivatives: their peaks, and their fixed-point form.
#include "common/lambdarank.h"
#include "common/losses.h"
#include "cuda/runtime/threads.cuh"

using namespace gbdist;

// Arrays with outputs are (outputs, rows).
struct Objective {
  Loss loss;
  const double* quantiles;
  const double* labels;
  const double* scores;
  double* gradients;  // These two only for kSupplied.
  double* hessians;
  i64 n_rows;

  GBDIST_INLINE Softmax softmax(i64 row) const {
    return loss.kind == kSoftmax ? softmax_of(scores + row, n_rows, loss.n_outputs) : Softmax{};
  }

  GBDIST_INLINE Derivatives at(i32 output, i64 row, const Softmax& softmax) const {
    const i64 i = output * n_rows + row;
    if (loss.kind == kSupplied) return {gradients[i], hessians[i]};
    if (loss.kind == kSoftmax) {
      return softmax_derivatives(softmax.probability(scores[i]), labels[row] == output,
                                 loss.parameter);
    }
    return derivatives(loss.kind, loss.parameter, quantiles[output], labels[row], scores[i]);
  }
};

// See Queries in gbdist/backends/protocol.py. The last three arrays are scratch, one per member.
struct Ranking {
  const i64* starts;
  const i64* members;
  const double* gains;
  const double* discounts;
  const double* foreign_scores;
  double* ranked_scores;
  double* ranked_gains;
  i32* places;
  i64 n_queries;

  GBDIST_INLINE i64 query_of(i64 member) const {
    return last_at_most(member, n_queries, [&](i64 query) { return starts[query]; });
  }

  GBDIST_INLINE double score(const Objective& objective, i64 member) const {
    const i64 row = members[member];
    return row < objective.n_rows ? objective.scores[row] : foreign_scores[row - objective.n_rows];
  }
};

GBDIST_INLINE void raise_peak(i64* peak, i64 value) {
  for (i32 step = 1; step < kWarp; step *= 2) {
    value = larger(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  if (lane() == 0) atomicMax(peak, value);
}

extern "C" __global__ void spread_scores(const double* starts, i64 n_rows, i64 size,
                                         double* scores) {
  for (i64 i = grid_thread(); i < size; i += grid_threads()) scores[i] = starts[i / n_rows];
}

extern "C" __global__ void clear_peaks(Peaks* peaks, i32 n_outputs) {
  for (i64 i = grid_thread(); i < n_outputs; i += grid_threads()) peaks[i] = {0, 0};
}

extern "C" __global__ void measure_derivatives(Objective objective, Peaks* peaks) {
  for (i32 output = 0; output < objective.loss.n_outputs; ++output) {
    Peaks found = {0, 0};
    for (i64 row = grid_thread(); row < objective.n_rows; row += grid_threads()) {
      const Derivatives d = objective.at(output, row, objective.softmax(row));
      found.gradient = larger(found.gradient, peak_of(d.gradient));
      found.hessian = larger(found.hessian, peak_of(d.hessian));
    }
    raise_peak(&peaks[output].gradient, found.gradient);
    raise_peak(&peaks[output].hessian, found.hessian);
  }
}

extern "C" __global__ void round_derivatives(Objective objective, const Peaks* peaks, int2* pairs) {
  for (i64 row = grid_thread(); row < objective.n_rows; row += grid_threads()) {
    const Softmax softmax = objective.softmax(row);
    for (i32 output = 0; output < objective.loss.n_outputs; ++output) {
      const GradientPair pair =
          to_fixed_point(objective.at(output, row, softmax), scales_of(peaks[output]));
      pairs[output * objective.n_rows + row] = make_int2(pair.gradient, pair.hessian);
    }
  }
}

extern "C" __global__ void gather_scores(Objective objective, const i64* rows, i64 size,
                                         double* gathered) {
  for (i64 i = grid_thread(); i < size; i += grid_threads()) {
    gathered[i] = objective.scores[rows[i]];
  }
}

// Sorts each query by counting, for each member, those that rank before it.
extern "C" __global__ void order_queries(Objective objective, Ranking ranking) {
  const i64 n_members = ranking.starts[ranking.n_queries];
  for (i64 member = grid_thread(); member < n_members; member += grid_threads()) {
    const i64 query = ranking.query_of(member), start = ranking.starts[query];
    const i32 size = ranking.starts[query + 1] - start;
    const double score = ranking.score(objective, member);
    i32 place = 0;
    for (i32 other = 0; other < size; ++other) {
      place += ranks_before(ranking.score(objective, start + other), other, score, member - start);
    }
    ranking.places[member] = place;
    ranking.ranked_scores[start + place] = score;
    ranking.ranked_gains[start + place] = ranking.gains[member];
  }
}

extern "C" __global__ void rank_queries(Objective objective, Ranking ranking) {
  const i64 n_members = ranking.starts[ranking.n_queries];
  for (i64 member = grid_thread(); member < n_members; member += grid_threads()) {
    const i64 row = ranking.members[member];
    if (row >= objective.n_rows) continue;
    const i64 query = ranking.query_of(member), start = ranking.starts[query];
    const Derivatives d = lambdarank_derivatives(
        ranking.ranked_scores + start, ranking.ranked_gains + start, ranking.discounts,
        ranking.starts[query + 1] - start, ranking.places[member]);
    objective.gradients[row] = d.gradient;
    objective.hessians[row] = d.hessian;
  }
}
