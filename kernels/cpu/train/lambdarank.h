// LambdaRank's derivatives on the CPU. Each thread takes whole queries.
#pragma once

#include "cpu/runtime/thread_pool.h"

namespace gbdist {

// The record Queries of gbdist/backends/protocol.py.
struct Queries {
  i64 n_queries;
  const i64* starts;
  const i64* members;
  const double* gains;
  const double* discounts;
  i32 depth;
  double order_noise;
  u64 noise_key;
  double hessian_factor;
};

// Writes the derivatives of the local rows.
void rank_queries(ThreadPool& pool, const Queries& queries, const double* scores, i64 n_rows,
                  const double* foreign_scores, double* gradients, double* hessians);

}  // namespace gbdist
