"""Scores a model on test rows, or on clients' own rows."""

import numpy as np
import torch
from torch import nn

from fedfare_core.data import Partition
from fedfare_core.tasks import EvaluateTask, Reply, Score, SurveyTask
from fedfare_core.tensors import Array
from fedfare_worker.feed import Feed


def evaluate(module: nn.Module, feed: Feed, task: EvaluateTask) -> Reply:
    rows = np.arange(task.start, task.stop)
    parts = _scores(module, feed, rows, feed.rows.y[rows] if feed.classes else np.zeros_like(rows))
    return Reply(score=sum(parts.values(), Score()), parts=parts if feed.classes else {})


def survey(module: nn.Module, feed: Feed, partition: Partition, task: SurveyTask) -> Reply:
    held = (partition.rows(np.array([client])) for client in task.clients)
    # Evenly spaced, since a client's rows may be sorted by class.
    samples = [rows[:: max(1, -(-len(rows) // task.MOST_ROWS))] for rows in held]
    owners = np.repeat(task.clients, list(map(len, samples)))
    return Reply(parts=_scores(module, feed, np.concatenate(samples), owners))


@torch.no_grad()
def _scores(module: nn.Module, feed: Feed, rows: Array, parts: Array) -> dict[int, Score]:
    """The score of each part, where `parts` names each row's."""
    losses, hits = np.zeros((2, len(rows)))
    # A convolution's outputs are many times the size of its inputs.
    at_once = 32 if any(isinstance(layer, nn.Conv2d) for layer in module.modules()) else 256
    at_once *= 1 if feed.device.type == "cpu" else 32
    for begin in range(0, len(rows), at_once):
        batch = slice(begin, begin + at_once)
        outputs, labels = module(feed.inputs(rows[batch])), feed.labels(rows[batch])
        losses[batch] = feed.losses(outputs, labels).cpu().numpy()
        hits[batch] = feed.hits(outputs, labels).cpu().numpy()
    names, places, counts = np.unique(parts, return_inverse=True, return_counts=True)
    sums = zip(names, counts, np.bincount(places, losses), np.bincount(places, hits), strict=True)
    return {
        int(name): Score(rows=int(n), loss=loss, correct=int(hit)) for name, n, loss, hit in sums
    }
