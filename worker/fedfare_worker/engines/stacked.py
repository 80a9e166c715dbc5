"""Trains clients with many steps: each has its own weights, and a small group steps together.

A step is a few batched matmuls that update the weights in place. There is no autograd, and no
gradient is ever stored.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fedfare_core.algorithms.base import can_defer
from fedfare_worker.engines.base import Engine, Trained, Work
from fedfare_worker.engines.deferred import train_deferred
from fedfare_worker.engines.dense import Layer
from fedfare_worker.engines.narrow import Narrowed
from fedfare_worker.engines.schedule import Schedule, Trainee, make_schedule, similar_groups
from fedfare_worker.engines.stack import Batches, Stack
from fedfare_worker.feed import Feed


class Stacked(Engine):
    name = "stacked"

    def __init__(self, layers: list[Layer], device: torch.device) -> None:
        self._layers = layers
        # A group's weights are read and written at every step, so they should fit the cache.
        group_weights, self._rows_at_once = (
            (1_000_000, 1024) if device.type == "cpu" else (250_000_000, 262_144)
        )
        weights = sum(layer.inputs * layer.outputs for layer in layers)
        self._group_clients = max(1, group_weights // weights)

    def each(self, work: Work, trainees: Sequence[Trainee]) -> Iterator[Trained]:
        # With full batches, a step holds all the rows of the group.
        most_rows = 2**62 if work.training.batch_size else 16 * self._rows_at_once
        # Deferred steps touch few of the weights, so more clients fit.
        most_clients = self._group_clients * (4 if can_defer(work.training) else 1)
        for group in similar_groups(trainees, most_clients, most_rows):
            if narrowed := Narrowed.of(self._layers[0], work, group):
                yield from map(narrowed.widened, self._each_of(narrowed.work, narrowed.group))
            else:
                yield from self._each_of(work, group)

    def _each_of(self, work: Work, group: list[Trainee]) -> Iterator[Trained]:
        schedule = make_schedule(group, work.training, work.seed)
        stack = Stack.of(self._layers, work, group)
        loss, hits = torch.zeros(2, len(group), dtype=torch.float64, device=work.feed.device)
        for active, steps in self._stretches(schedule):
            scores = self._train(work.feed, stack.first(active), schedule, active, steps)
            loss[:active] += scores[0]
            hits[:active] += scores[1]
        for index, trainee in enumerate(group):
            start = trainee.start or work.start
            update = {name: own[index].sub_(start[name]) for name, own in stack.weights.items()}
            yield Trained(trainee, update, loss[index], hits[index])

    def _stretches(self, schedule: Schedule) -> Iterator[tuple[int, slice]]:
        """Runs of steps in which the same clients train: the first few, as they are sorted."""
        clients, steps, batch = schedule.rows.shape
        lengths = np.count_nonzero(schedule.shares[:, :, 0], axis=1)
        cuts = {*range(0, steps, max(1, self._rows_at_once // (clients * batch))), *lengths}
        for begin, end in pairwise(sorted(cuts)):
            yield int(np.count_nonzero(lengths > begin)), slice(begin, end)

    def _train(
        self, feed: Feed, stack: Stack, schedule: Schedule, active: int, steps: slice
    ) -> tuple[Tensor, Tensor]:
        rows, shares, rates = (
            array[:active, steps].swapaxes(0, 1)
            for array in (schedule.rows, schedule.shares, schedule.rates[..., None])
        )
        labels = feed.labels(rows)
        batches = Batches(
            feed.inputs(rows).flatten(3),
            feed.targets(labels),
            feed.numbers(-shares * rates).unsqueeze(-1),
            feed.numbers(rates).unsqueeze(-1),
        )
        if can_defer(stack.training):
            outputs = train_deferred(stack, feed, batches)
        else:
            outputs = torch.stack([stack.step(feed, *own) for own in zip(*batches, strict=True)])
        real = feed.numbers(shares > 0)
        loss, hits = feed.losses(outputs, labels) * real, feed.hits(outputs, labels) * real
        return loss.sum((0, 2)), hits.sum((0, 2))
