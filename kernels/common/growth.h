// Making the nodes of a tree. To *open* a node is to give it two children. A tree starts as its
// root, and every node whose split `adopt_split` accepted is opened. With max_leaves, the node with
// the largest `improvement` is opened first (on a tie, the lowest index), until the tree has that
// many leaves.
#pragma once

#include "common/split.h"

namespace gbdist {

GBDIST_INLINE TreeNode make_node(const TreeRules& rules, const Criterion& c, const Sums& sums,
                                 double lower, double upper, u64 key, i32 parent, i32 depth) {
  TreeNode node = {};
  node.sums = sums;
  node.split.column = -1;
  node.lower = lower;
  node.upper = upper;
  const double step =
      scale_by(newton_step(c, sums, lower, upper), c.hessian_exponent - c.gradient_exponent);
  // Adding 0 turns -0 into +0, so that equal models have equal bytes.
  node.value = c.finite ? rules.learning_rate * clamp(step, -rules.max_step, rules.max_step) + 0.0
                        : not_a_number();
  node.cover = scale_by(static_cast<double>(sums.hessian), -c.hessian_exponent);
  node.key = key;
  node.parent = parent;
  node.left = -1;
  node.depth = depth;
  return node;
}

GBDIST_INLINE TreeNode make_root(const TreeRules& rules, const Criterion& c, const TreeDraws& draws,
                                 const Sums& sums) {
  return make_node(rules, c, sums, -infinity(), infinity(), draws.root_key, -1, 0);
}

// False when no split of the node could be accepted, so that its search can be skipped.
GBDIST_INLINE bool may_split(const TreeRules& rules, const Criterion& c, const TreeNode& node) {
  return c.finite && node.depth < rules.max_depth && node.sums.hessian / 2 >= c.min_hessian &&
         node.sums.count / 2 >= c.min_count;
}

// Gives the node its best split if that gains more than gamma, and more than rounding could.
GBDIST_INLINE bool adopt_split(const Criterion& c, const Split& split, TreeNode* node) {
  if (split.column < 0) return false;
  const double improvement = split.score - leaf_score(c, node->sums, node->lower, node->upper);
  if (!(improvement > c.gamma && improvement > magnitude(split.score) * c.least_gain)) return false;
  node->split = split;
  node->improvement = improvement;
  node->gain = scale_by(improvement, c.hessian_exponent - 2 * c.gradient_exponent);
  return true;
}

// Writes the children of nodes[index] to nodes[left] and nodes[left + 1].
GBDIST_INLINE void open_node(const TreeRules& rules, const Criterion& c, const Column* columns,
                             TreeNode* nodes, i32 index, i32 left) {
  TreeNode& node = nodes[index];
  const Sums sums[2] = {node.split.left, node.sums - node.split.left};
  const i32 monotone = columns[node.split.column].monotone;
  const double middle = monotone == 0 ? 0.0
                                      : 0.5 * (newton_step(c, sums[0], node.lower, node.upper) +
                                               newton_step(c, sums[1], node.lower, node.upper));
  const i32 depth = node.depth + 1;
  nodes[left] =
      make_node(rules, c, sums[0], monotone < 0 ? middle : node.lower,
                monotone > 0 ? middle : node.upper, draw(node.key, 1ull << 40), index, depth);
  nodes[left + 1] =
      make_node(rules, c, sums[1], monotone > 0 ? middle : node.lower,
                monotone < 0 ? middle : node.upper, draw(node.key, 1ull << 41), index, depth);
  node.left = left;
}

// The child with the smaller hessian, whose histogram is built from its rows: 0 for the left, 1 for
// the right. The sums are global, so every rank picks the same one.
GBDIST_INLINE i32 lighter_child(const TreeNode& node) {
  return node.split.left.hessian > node.sums.hessian - node.split.left.hessian;
}

}  // namespace gbdist
