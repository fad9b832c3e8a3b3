// The decisions between the passes over rows: which nodes open, and which tasks come next. One
// block makes them, by prefix sums and never by atomics, so that every rank numbers its nodes and
// orders its histograms alike.
#include "cuda/train/tree.cuh"

using namespace gbdist;

namespace {

constexpr Route kLeaf = {-1, 0, 0, 0};

// Whether the children of nodes at this depth can split, and so will subtract from their histogram.
GBDIST_INLINE bool keeps_histograms(const Tree& tree, i32 depth) {
  return tree.subtract && depth + 1 < tree.rules.max_depth;
}

// Returns whether the children need a task.
GBDIST_INLINE bool open(const Tree& tree, i32 index, i32 left) {
  // Only the garbage that an aborted all-reduce leaves could make this many nodes.
  if (left + 2 > tree.max_nodes) return false;
  const Criterion& criterion = *tree.criterion;
  open_node(tree.rules, criterion, tree.columns, tree.nodes, index, left);
  const Split& split = tree.nodes[index].split;
  const Column& column = tree.columns[split.column];
  tree.routes[index] = {left, split.column, column.categorical ? -1 : split.bin,
                        split.missing_left ? column.n_bins : -1};
  tree.routes[left] = tree.routes[left + 1] = kLeaf;
  return may_split(tree.rules, criterion, tree.nodes[left]) ||
         may_split(tree.rules, criterion, tree.nodes[left + 1]);
}

// For a whole block: puts each thread's slot, unless it is -1, back on the free list.
GBDIST_INLINE void free_slots(const Tree& tree, i32 slot, TreeCounters* counters) {
  const i32 at = block_offset(slot >= 0, &counters->n_free_slots);
  if (slot >= 0) tree.free_slots[at] = slot;
}

// For a whole block: makes task `index` of the children of each thread's `parent`, unless it is -1.
GBDIST_INLINE void make_tasks(const Tree& tree, i32 parent, i32 index, TreeCounters* counters) {
  const NodeState state = parent >= 0 ? tree.node_states[parent] : NodeState{0, 0, -1};
  const i32 depth = parent >= 0 ? tree.nodes[parent].depth + 1 : 0;
  const bool keeps = parent >= 0 && keeps_histograms(tree, depth);
  const i32 free_end = block_offset(-keeps, &counters->n_free_slots);
  const i32 n_chunks = (state.end - state.begin + (kChunkRows - 1ll)) / kChunkRows;
  const i32 first_chunk = block_offset(n_chunks, &counters->n_chunks);
  if (parent < 0) return;
  const i32 left = tree.nodes[parent].left, lighter = lighter_child(tree.nodes[parent]);
  tree.tasks[index] = {{left + lighter, left + 1 - lighter},
                       {keeps ? tree.free_slots[free_end - 1] : -1, state.slot},
                       parent,
                       depth,
                       state.begin,
                       state.end,
                       first_chunk,
                       lighter == 0};
  tree.task_rows[2 * index] = tree.task_rows[2 * index + 1] = 0;
}

GBDIST_INLINE bool is_ready(const Tree& tree, i32 node) {
  return tree.nodes[node].left < 0 && tree.nodes[node].split.column >= 0;
}

// Of two nodes that are ready or -1, the one to open first.
GBDIST_INLINE i32 first_to_open(const Tree& tree, i32 a, i32 b) {
  if (a < 0 || b < 0) return larger(a, b);
  const double gain_a = tree.nodes[a].improvement, gain_b = tree.nodes[b].improvement;
  return gain_a == gain_b ? smaller(a, b) : gain_a > gain_b ? a : b;
}

GBDIST_INLINE i32 best_ready_node(const Tree& tree, i32 n_nodes) {
  __shared__ i32 warp_best[kBlock / kWarp];
  i32 best = -1;
  for (i32 node = threadIdx.x; node < n_nodes; node += blockDim.x) {
    if (is_ready(tree, node)) best = first_to_open(tree, best, node);
  }
  for (i32 step = 1; step < kWarp; step *= 2) {
    best = first_to_open(tree, best, __shfl_xor_sync(kAllLanes, best, step));
  }
  if (lane() == 0) warp_best[warp()] = best;
  __syncthreads();
  for (i32 other = 0; other < blockDim.x / kWarp; ++other) {
    best = first_to_open(tree, best, warp_best[other]);
  }
  return best;
}

// The node of this step at `index`, counting two for each task, or -1.
GBDIST_INLINE i32 step_node(const Tree& tree, const TreeCounters& counters, i32 index) {
  return index < 2 * counters.n_tasks ? tree.tasks[index / 2].nodes[index % 2] : -1;
}

}  // namespace

extern "C" __global__ void start_tree(TreeStorage storage) {
  const Tree tree(storage);
  for (i32 slot = threadIdx.x; slot < tree.n_slots; slot += blockDim.x) {
    tree.free_slots[slot] = slot;
  }
  if (threadIdx.x != 0) return;
  const bool keeps = keeps_histograms(tree, 0);
  const i32 n_rows = tree.rows.n_rows, n_free = tree.n_slots - keeps;
  *tree.criterion = make_criterion(tree.rules, *tree.peaks, tree.form);
  *tree.counters = {1, 1, 0, 0, n_free, {}};
  tree.tasks[0] = {{0, -1}, {keeps ? n_free : -1, -1}, -1, 0, 0, n_rows, 0, 0};
  tree.task_rows[0] = tree.task_rows[1] = 0;
  tree.built[0] = tree.built[1] = tree.built[2] = 0;
  tree.routes[0] = kLeaf;
}

// One thread, once the root's sums are global.
extern "C" __global__ void init_root(TreeStorage storage) {
  const Tree tree(storage);
  const Sums sums = {tree.summed[0], tree.summed[1], tree.summed[2]};
  tree.nodes[0] = make_root(tree.rules, *tree.criterion, tree.draws, sums);
}

// Opens every node that found a split. Those whose children need a task go on a stack, and the top
// of the stack makes the next step.
extern "C" __global__ void __launch_bounds__(kBlock) open_all(TreeStorage storage) {
  const Tree tree(storage);
  TreeCounters counters = *tree.counters;
  for (i32 first = 0; first < 2 * counters.n_tasks; first += blockDim.x) {
    const i32 node = step_node(tree, counters, first + threadIdx.x);
    const bool splits = node >= 0 && is_ready(tree, node);
    const i32 left = block_offset(2 * splits, &counters.n_nodes);
    const bool waits = splits && open(tree, node, left);
    const i32 at = block_offset(waits, &counters.n_waiting);
    if (waits) tree.waiting[at] = node;
    free_slots(tree, node >= 0 && !waits ? tree.node_states[node].slot : -1, &counters);
  }
  __syncthreads();
  counters.n_nodes = smaller(counters.n_nodes, tree.max_nodes);
  counters.n_tasks = smaller(counters.n_waiting, tree.max_width);
  counters.n_waiting -= counters.n_tasks;
  counters.n_chunks = 0;
  for (i32 first = 0; first < counters.n_tasks; first += blockDim.x) {
    const i32 index = first + threadIdx.x;
    const i32 parent = index < counters.n_tasks ? tree.waiting[counters.n_waiting + index] : -1;
    make_tasks(tree, parent, index, &counters);
  }
  if (threadIdx.x == 0) *tree.counters = counters;
}

// Opens the best nodes, one after another, until one needs a task or the tree has all its leaves.
extern "C" __global__ void __launch_bounds__(kBlock) open_best(TreeStorage storage) {
  const Tree tree(storage);
  TreeCounters counters = *tree.counters;
  if (counters.n_tasks == 0) return;
  const i32 node = step_node(tree, counters, threadIdx.x);
  free_slots(tree, node >= 0 && !is_ready(tree, node) ? tree.node_states[node].slot : -1,
             &counters);
  const i32 max_nodes = smaller<i64>(2ll * tree.max_leaves - 1, tree.max_nodes);
  i32 parent = -1;
  while (parent < 0 && counters.n_nodes < max_nodes) {
    const i32 best = best_ready_node(tree, counters.n_nodes);
    if (best < 0) break;
    const bool needs_task =
        __syncthreads_or(threadIdx.x == 0 && open(tree, best, counters.n_nodes));
    counters.n_nodes += 2;
    if (needs_task && counters.n_nodes < max_nodes) {
      parent = best;
    } else {
      free_slots(tree, threadIdx.x == 0 ? tree.node_states[best].slot : -1, &counters);
    }
  }
  counters.n_tasks = parent >= 0;
  counters.n_chunks = 0;
  make_tasks(tree, threadIdx.x == 0 ? parent : -1, 0, &counters);
  if (threadIdx.x == 0) *tree.counters = counters;
}
