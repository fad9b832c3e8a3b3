"""The device memory of a growing tree's nodes, and reading the tree from it."""

import numpy as np

from gbdist.backends.cuda.launching import LaunchQueue
from gbdist.backends.cuda.records import NODE_STATE, RANKED_NODE, ROUTE, TREE_COUNTERS, Argument
from gbdist.backends.protocol import GrownTree, TreeSpec
from gbdist.backends.records import TREE_NODE
from gbdist.gpu import DeviceArray, Stream

# A deep tree may have two nodes for each row, and seldom does. Past this many (51 MB), room is
# made as it is needed.
RESERVED_NODES = 1 << 18


def _most_nodes(spec: TreeSpec, total_rows: int, spare_leaves: int = 0) -> int:
    leaves = min(2 ** int(spec.rules["max_depth"].item()), total_rows)
    return 2 * min(leaves, (spec.schedule.max_leaves or leaves) + spare_leaves) - 1


class NodeStore:
    def __init__(
        self, stream: Stream, queue: LaunchQueue, spec: TreeSpec, total_rows: int, tree: Argument
    ) -> None:
        self._stream, self._queue, self._tree = stream, queue, tree
        max_leaves, spare = spec.schedule.max_leaves, spec.schedule.spare_leaves
        self._limit = _most_nodes(spec, total_rows, spare)
        self._most_kept = _most_nodes(spec, total_rows)
        self._best_first = max_leaves > 0
        self.steps_taken = 0  # By the last tree, if it grew best first.
        tree.update(
            ranked=stream.device.empty(3 * max_leaves, RANKED_NODE),
            pruned=stream.device.empty(self._most_kept if spare else 0, TREE_NODE),
            max_leaves=max_leaves,
            spare_leaves=spare,
        )
        self._parts: list[DeviceArray] = []
        self._copied: DeviceArray  # What `read` last copied.
        known = 1 + 4 * sum(spec.schedule.known_widths)
        self._resize(self._limit if self._best_first else max(RESERVED_NODES, known))
        self.start()

    def start(self) -> None:
        self._at_most = 1  # The host's bound on the tree's nodes so far.

    def expect(self, width: int) -> None:
        """Make room for what a step of `width` tasks can open."""
        opened = self._limit if self._best_first else 4 * width
        self._at_most = min(self._at_most + opened, self._limit)
        if self._at_most > self._capacity:
            self._queue.reset()
            self._resize(2 * self._at_most)

    def live_tasks(self) -> int:
        self._queue.flush()
        counters = self._stream.download(self._counters)
        self._at_most = int(counters["n_nodes"][0])
        return int(counters["n_tasks"][0])

    def read(self) -> GrownTree:
        """Wait for the tree. Its counters and its nodes come in one copy."""
        self._queue.flush()
        size = _bytes_for(min(self._at_most, self._most_kept))
        if len(self._copied) != size:
            self._copied = self._parts[0][:size]
        raw = self._stream.download(self._copied)
        counters = raw[: TREE_COUNTERS.itemsize].view(TREE_COUNTERS)[0]
        self.steps_taken = int(counters["n_steps"])
        nodes = raw[TREE_COUNTERS.itemsize :].view(TREE_NODE)[: counters["n_nodes"]]
        local_rows = nodes["local_rows"]
        row_counts = local_rows.astype(np.int64)
        local_rows[:] = 0  # What is left is the same on all ranks.
        return GrownTree(nodes, row_counts)

    def _resize(self, capacity: int) -> None:
        self._capacity = min(capacity, self._limit)
        stream, empty = self._stream, self._stream.device.empty
        both = empty(_bytes_for(self._capacity), np.uint8)
        parts = [both, empty(self._capacity, ROUTE), empty(self._capacity, NODE_STATE)]
        stream.memset(both)  # `read` copies more nodes than a tree may have written.
        for new, old in zip(parts, self._parts, strict=False):
            stream.copy(new[: len(old)], old)
        self._parts, self._copied = parts, both
        self._counters = both[: TREE_COUNTERS.itemsize].view(TREE_COUNTERS)
        self._tree.update(
            counters=self._counters,
            nodes=both[TREE_COUNTERS.itemsize :],
            routes=parts[1],
            node_states=parts[2],
            max_nodes=self._capacity,
        )


def _bytes_for(n_nodes: int) -> int:
    return TREE_COUNTERS.itemsize + n_nodes * TREE_NODE.itemsize
