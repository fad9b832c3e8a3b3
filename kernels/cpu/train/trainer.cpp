#include "cpu/train/trainer.h"

#include "common/refit.h"
#include "cpu/runtime/dispatch.h"

namespace gbdist {
namespace {

i32 lanes_of(const TreeRules& rules) { return rules.min_samples_leaf > 0 ? 4 : 2; }

i64 most_nodes(const TrainerSetup& setup) {
  const i64 leaves = smaller(1ll << smaller(setup.rules.max_depth, 40), setup.total_rows);
  return 2 * (setup.schedule.max_leaves ? smaller(leaves, setup.schedule.max_leaves) : leaves);
}

}  // namespace

Trainer::Trainer(ThreadPool& threads, const BinnedMatrix& matrix, const TrainerSetup& setup)
    : pool(threads),
      gradients(setup.targets, setup.loss, setup.quantiles),
      partition(matrix, most_nodes(setup), threads.size()),
      tree(setup.rules, setup.schedule, setup.columns, setup.groups,
           matrix.n_positions() * lanes_of(setup.rules)),
      step(threads, matrix, partition, tree, setup.ranks),
      setup_(setup),
      stripe_sums_(partition.n_stripes()) {}

// Adds up term(row) over the sampled rows.
template <typename Term>
Sums Trainer::sum_rows(Term term) {
  pool.for_each(partition.n_stripes(), [&](i64 stripe, int) {
    vectorised([&] {
      Sums sum = {};
      partition.for_rows(0, stripe, true, [&](u32 row) {
        const auto pair = term(row);
        sum = sum + Sums{pair.gradient, pair.hessian, 1};
      });
      stripe_sums_[stripe] = sum;
    });
  });
  Sums total = {};
  for (const Sums& sum : stripe_sums_) total = total + sum;
  if (setup_.rules.min_samples_leaf == 0) total.count = 0;
  return total;
}

void Trainer::start_tree(i32 output, const TreeDraws& draws, const i32* columns, i32 n_columns) {
  output_ = output;
  partition.reset(pool, draws, setup_.runs, setup_.n_runs);
  const GradientPair* pairs = gradients.pairs(output);
  const double* weights = setup_.targets.weights;
  const Widening& form = gradients.form(output);
  WeightedPair* weighted =
      form.wide || weights ? weighted_.reserve(setup_.targets.n_rows) : nullptr;
  if (form.wide) {
    local_root = sum_rows([=](u32 row) { return weighted[row] = round_wide_pair(pairs[row]); });
  } else if (weights) {
    local_root = sum_rows(
        [=](u32 row) { return weighted[row] = weigh_narrow_pair(pairs[row], weights[row]); });
  } else {
    local_root = sum_rows([=](u32 row) { return pairs[row]; });
  }
  tree.start(gradients.peaks(output), form, draws);
  if (!setup_.ranks.distributed) tree.set_root(local_root);
  step.start_tree({pairs, weighted, lanes_of(setup_.rules)}, columns, n_columns);
}

void Trainer::apply_splits(const Split* splits) {
  for (std::size_t i = 0; i < 2 * tree.tasks.size(); ++i) {
    tree.set_best_split(tree.tasks[i / 2], i % 2, splits[i]);
  }
  tree.tasks.clear();
  partition_rows();
}

void Trainer::apply_own_splits() {
  own_splits_.resize(2 * tree.tasks.size());
  step.best_splits(own_splits_.data());
  apply_splits(own_splits_.data());
}

// Nodes whose children can't split make no task, so it goes on until there is one or none is left.
void Trainer::partition_rows() {
  while (tree.tasks.empty()) {
    const std::vector<i32>& opened = tree.open_nodes();
    if (opened.empty()) return;
    partition.divide(pool, tree.nodes, opened);
    tree.plan_tasks(setup_.ranks.distributed ? nullptr : &partition);
  }
}

void Trainer::count_rows(i64* counts) const {
  for (std::size_t node = 0; node < tree.nodes.size(); ++node) {
    counts[node] = tree.nodes[node].left < 0 ? partition.all_rows(tree.grown_index(node)) : 0;
  }
}

void Trainer::add_leaf_values(const double* values) {
  double* scores = setup_.targets.scores + output_ * setup_.targets.n_rows;
  pool.for_each(partition.n_stripes(), [&](i64 stripe, int) {
    for (std::size_t node = 0; node < tree.nodes.size(); ++node) {
      if (tree.nodes[node].left >= 0) continue;
      const double value = values ? values[node] : tree.nodes[node].value;
      partition.for_rows(tree.grown_index(node), stripe, false,
                         [=](u32 row) { scores[row] += value; });
    }
  });
}

// Calls visit(leaf, residual, weight) on every sampled row; one thread takes all of a leaf's.
template <typename Visit>
void Trainer::for_residuals(Visit visit) const {
  const Targets& targets = setup_.targets;
  const double* scores = targets.scores + output_ * targets.n_rows;
  const double* labels = targets.labels + setup_.loss.own_labels * output_ * targets.n_rows;
  pool.for_each(tree.nodes.size(), [&](i64 node, int) {
    for (i32 stripe = 0; stripe < partition.n_stripes() && tree.nodes[node].left < 0; ++stripe) {
      vectorised([&] {
        partition.for_rows(tree.grown_index(node), stripe, true, [&](u32 row) {
          visit(node, labels[row] - scores[row], targets.weights ? targets.weights[row] : 1);
        });
      });
    }
  });
}

void Trainer::count_residuals(const u64* prefixes, i32 known, i32 width, i64* counts) const {
  for_residuals([=](i64 node, double residual, double weight) {
    const i32 digit = residual_digit(residual, prefixes[node], known, width);
    if (digit >= 0) counts[(node << width) + digit] += fixed_point_weight(weight);
  });
}

void Trainer::sum_clipped_residuals(const double* centres, double delta, i64* sums) const {
  for_residuals([=](i64 node, double residual, double weight) {
    sums[node] += clipped_residual(residual, centres[node], delta, weight);
  });
}

}  // namespace gbdist
