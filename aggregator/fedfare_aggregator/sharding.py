"""Cuts an exchange into tasks. The cut depends on the job alone, never on the worker count."""

import heapq
import math

import numpy as np

from fedfare_core.algorithms.base import Training, can_defer
from fedfare_core.tasks import ModelInfo
from fedfare_core.tensors import Array

MAX_SHARDS = 256
# A shard's sum costs about as much to move as 100 rows cost to train on a dense engine.
_DENSE_SHARD_ROWS = 3000
_GENERAL_SHARD_ROWS = 600
# Its many small operations serve all of a shard's clients at once.
_DEFERRED_SHARD_ROWS = 6000
_GPU_SHARD_ROWS = 50_000


def default_shard_rows(model: ModelInfo, training: Training) -> int:
    if model.on_gpu:
        return _GPU_SHARD_ROWS
    if can_defer(training) and model.engine != "general":
        return _DEFERRED_SHARD_ROWS
    # A step on a row or two takes nearly as long as a step on ten.
    is_slow = model.engine == "general" or 0 < training.batch_size < 4
    return _GENERAL_SHARD_ROWS if is_slow else _DENSE_SHARD_ROWS


def cut(work: Array, shard_work: int) -> list[list[int]]:
    """The indices of the clients in each shard, the shards about equal in work."""
    # A power of two divides evenly among the usual numbers of cores.
    wanted = 2 ** round(math.log2(max(1, work.sum() / shard_work)))
    shards: list[list[int]] = [[] for _ in range(min(wanted, MAX_SHARDS, len(work)))]
    loads = [(0, shard) for shard in range(len(shards))]
    order = np.argsort(-work, kind="stable")
    for index, own in zip(order.tolist(), work[order].tolist(), strict=True):
        load, shard = loads[0]
        shards[shard].append(index)
        heapq.heapreplace(loads, (load + own, shard))
    # The longest go first, so that no core is left with a long one at the end.
    return [shards[shard] for _, shard in sorted(loads, key=lambda load: -load[0]) if shards[shard]]
