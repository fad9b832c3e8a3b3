"""Compact copies of forests, which stay on their GPUs from one prediction to the next.

A forest never changes, and a new fit makes a new one, so a copy is found by its forest's identity
and goes when the forest does. Nothing is stored in the model, so nothing of this is pickled.
"""

import os
import time
import weakref
from dataclasses import dataclass
from functools import partial

import numpy as np

from gbdist.backends.cuda.launching import UploadBuffer
from gbdist.backends.cuda.records import Argument
from gbdist.backends.layouts import struct_dtype
from gbdist.gpu import DeviceArray, Stream
from gbdist.model.forest import Forest

COMPACT_NODE = struct_dtype("cuda/predict/forest.cuh", "CompactNode")
COMPACT_FOREST = struct_dtype("cuda/predict/forest.cuh", "CompactForest")

# For all forests on one GPU together. Those that were used longest ago make room.
MOST_BYTES = 256 << 20
_FLAG = np.uint32(1 << 31)


@dataclass(eq=False)
class ResidentForest:
    record: Argument  # A CompactForest.
    base_score: DeviceArray
    nbytes: int
    watcher: object = None  # A weak reference to the forest, which drops this copy when it dies.
    last_used: int = 0


# By the forest's id and the GPU's index. There is no lock, which a fork or the garbage collector
# could find held: each change is one step, and the worst that a race costs is a second upload.
_resident: dict[tuple[int, int], ResidentForest] = {}
_inherited: list[object] = []


def resident_forest(stream: Stream, forest: Forest) -> ResidentForest:
    """The forest's copy on the stream's GPU. Any stream may use it."""
    key = id(forest), stream.device.index
    if (copy := _resident.get(key)) is not None:
        copy.last_used = time.monotonic_ns()
        return copy
    copy = _upload(stream, forest)
    if copy.nbytes <= MOST_BYTES:
        stream.synchronize()  # Other streams will not wait for this one.
        # The callback is given the reference, which serves as the default of `pop`.
        copy.watcher = weakref.ref(forest, partial(_resident.pop, key))
        copy.last_used = time.monotonic_ns()
        _resident[key] = copy
        _make_room(stream.device.index)
    return copy


def _make_room(device: int) -> None:
    """A stream keeps what its launches use, so a copy may be dropped while another thread runs."""
    total = 0
    for key, copy in sorted(_resident.copy().items(), key=lambda item: -item[1].last_used):
        total += copy.nbytes * (key[1] == device)
        if key[1] == device and total > MOST_BYTES:
            _resident.pop(key, None)


def _upload(stream: Stream, forest: Forest) -> ResidentForest:
    arrays = _compact(forest.nodes), forest.tree_starts, forest.category_bits, forest.base_score
    nodes, tree_starts, bits, base_score = UploadBuffer(stream).upload(*arrays)
    record = Argument.of(
        COMPACT_FOREST,
        nodes=nodes,
        tree_starts=tree_starts,
        category_bits=bits,
        n_trees=forest.n_trees,
        n_outputs=forest.n_outputs,
    )
    return ResidentForest(record, base_score, sum(array.nbytes for array in arrays))


def _compact(nodes: np.ndarray) -> np.ndarray:
    is_inner, has_set = nodes["feature"] >= 0, nodes["category_count"] > 0
    sets = nodes["category_start"] << 32 | nodes["category_count"]
    numbers = np.where(is_inner, nodes["threshold"], nodes["value"]).view(np.int64)
    result = np.empty(len(nodes), COMPACT_NODE)
    result["content"] = np.where(is_inner & has_set, sets, numbers)
    result["feature"] = nodes["feature"].astype(np.uint32) | _FLAG * (nodes["missing_left"] != 0)
    result["left"] = (nodes["left"].astype(np.uint32) | _FLAG * has_set) * is_inner
    return result


def _disown_after_fork() -> None:
    """The child has none of its parent's GPU memory, and must not free it."""
    _inherited.append(_resident.copy())
    _resident.clear()


os.register_at_fork(after_in_child=_disown_after_fork)
