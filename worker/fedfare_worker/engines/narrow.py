"""Leaves out the input columns that are zero in all of a client's rows.

Images have blank borders, and tables rare categories. The weights of such a column get no gradient,
so a client can train a first layer without them.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from fedfare_core.data import Part
from fedfare_worker.engines.base import Trained, Work
from fedfare_worker.engines.dense import Layer
from fedfare_worker.engines.schedule import Trainee

# With fewer rows trained, moving the weights takes about as long as it saves.
_LEAST_ROWS = 100
_MOST_VALUES_AT_ONCE = 2**23


@dataclass(frozen=True)
class Narrowed:
    """A group's work on its own rows alone, each client's cut to that client's columns."""

    work: Work
    group: list[Trainee]
    first: Layer
    originals: dict[int, tuple[Trainee, torch.Tensor]]
    """By id, each client as it was, and its columns."""

    @classmethod
    def of(cls, first: Layer, work: Work, group: list[Trainee]) -> "Narrowed | None":
        if not _may_pay(first, work, group):
            return None
        x, y = work.feed.rows.x, work.feed.rows.y
        stored = [x.take(trainee.rows, axis=0).reshape(-1, first.inputs) for trainee in group]
        is_blank = ~np.array([own.any(axis=0) for own in stored])
        width = max(1, first.inputs - is_blank.sum(1).min())
        if width > 0.9 * first.inputs:
            return None
        # A client with fewer live columns than another makes up the number with blank ones.
        columns = np.argsort(is_blank, kind="stable")[:, :width]
        rows = Part(
            np.concatenate([own.take(kept, 1) for own, kept in zip(stored, columns, strict=True)]),
            np.concatenate([y[trainee.rows] for trainee in group]),
        )
        narrow, originals, end = [], {}, 0
        for trainee, kept in zip(group, torch.tensor(columns), strict=True):
            places, start = kept.expand(first.outputs, -1), trainee.start or work.start
            start = start | {first.weight: start[first.weight].gather(1, places)}
            begin, end = end, end + len(trainee.rows)
            narrow.append(replace(trainee, rows=np.arange(begin, end), start=start))
            originals[trainee.id] = trainee, places
        feed = replace(work.feed, rows=rows, shape=(width,))
        return cls(replace(work, feed=feed), narrow, first, originals)

    def widened(self, trained: Trained) -> Trained:
        (trainee, places), name = self.originals[trained.trainee.id], self.first.weight
        whole = torch.zeros_like(self.work.start[name]).scatter_(1, places, trained.update[name])
        return replace(trained, trainee=trainee, update=trained.update | {name: whole})


def _may_pay(first: Layer, work: Work, group: list[Trainee]) -> bool:
    # Decay and corrections move the weights of blank columns too.
    if work.training.weight_decay or any(trainee.correction for trainee in group):
        return False
    sizes = [len(trainee.rows) for trainee in group]
    return (
        work.feed.device.type == "cpu"
        and max(sizes) * work.training.epochs >= _LEAST_ROWS
        and sum(sizes) * first.inputs <= _MOST_VALUES_AT_ONCE
    )
