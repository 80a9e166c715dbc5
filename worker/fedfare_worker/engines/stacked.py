"""Trains clients with many steps: each has its own weights, and a small group steps together.

A step is a few batched matmuls that update the weights in place. There is no autograd, and no
gradient is ever stored.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fedfare_worker.engines.base import Engine, Trained, Work
from fedfare_worker.engines.dense import Layer
from fedfare_worker.engines.schedule import Schedule, Trainee, make_schedule, similar_groups
from fedfare_worker.feed import Feed
from fedfare_worker.resident import Weights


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
        for group in similar_groups(trainees, self._group_clients, most_rows):
            schedule = make_schedule(group, work.training, work.seed)
            stack = _Stack.of(self._layers, work, group)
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
        self, feed: Feed, stack: "_Stack", schedule: Schedule, active: int, steps: slice
    ) -> tuple[Tensor, Tensor]:
        rows, shares, rates = (
            array[:active, steps].swapaxes(0, 1)
            for array in (schedule.rows, schedule.shares, schedule.rates[..., None])
        )
        labels = feed.labels(rows)
        batches = zip(
            feed.inputs(rows).flatten(3),
            feed.targets(labels),
            feed.numbers(-shares * rates).unsqueeze(-1),
            feed.numbers(rates).unsqueeze(-1),
            strict=True,
        )
        outputs = torch.stack([stack.step(feed, *batch) for batch in batches])
        real = feed.numbers(shares > 0)
        loss, hits = feed.losses(outputs, labels) * real, feed.hits(outputs, labels) * real
        return loss.sum((0, 2)), hits.sum((0, 2))


class _Stack:
    """The weights of a group, each tensor with the client as its first dimension."""

    def __init__(
        self, layers: list[Layer], work: Work, weights: Weights, starts: Weights, drifts: Weights
    ) -> None:
        self.weights, self._starts, self._drifts = weights, starts, drifts
        self._layers, self._work = layers, work
        self._shrink = work.training.pull + work.training.weight_decay
        self._own = _operands(layers, weights)
        self._anchor = _operands(layers, starts) if work.training.anchored else None

    @classmethod
    def of(cls, layers: list[Layer], work: Work, group: list[Trainee]) -> "_Stack":
        training = work.training
        weights = {n: torch.stack([(t.start or work.start)[n] for t in group]) for n in work.start}
        starts = {name: own.clone() for name, own in weights.items()} if training.anchored else {}
        # The gradient gains shrink × weights + drift, where the drift is the same at every step.
        drifts = {}
        if training.pull or any(trainee.correction for trainee in group):
            drifts = {name: own * -training.pull for name, own in weights.items()}
            for index, trainee in enumerate(group):
                for name, correction in trainee.correction.items():
                    drifts[name][index] += correction
        return cls(layers, work, weights, starts, drifts)

    def first(self, clients: int) -> "_Stack":
        parts = (self.weights, self._starts, self._drifts)
        views = ({name: tensor[:clients] for name, tensor in part.items()} for part in parts)
        return _Stack(self._layers, self._work, *views)

    def step(self, feed: Feed, x: Tensor, targets: Tensor, scales: Tensor, rates: Tensor) -> Tensor:
        """Take one SGD step on a batch of each client, and return the outputs before it."""
        values, errors = self._propagate(self._own, feed, x, targets, scales)
        outputs = values.pop()
        if self._anchor:
            anchor_values, anchor_errors = self._propagate(self._anchor, feed, x, targets, -scales)
            values = [torch.cat(pair, 1) for pair in zip(values, anchor_values, strict=False)]
            errors = [torch.cat(pair, 1) for pair in zip(errors, anchor_errors, strict=True)]
        if self._shrink or self._drifts:
            self._regularise(rates)
        for (weight, _, bias), inputs, error in zip(self._own, values, errors, strict=True):
            weight.baddbmm_(error.mT, inputs)
            if bias is not None:
                bias.add_(error.sum(1, keepdim=True))
        return outputs

    def _propagate(
        self, operands: "_Operands", feed: Feed, x: Tensor, targets: Tensor, scales: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each layer's input, then the output; and each layer's error, scaled by −rate."""
        values = [x]
        for layer, (_, transposed, bias) in zip(self._layers, operands, strict=True):
            product = torch.bmm(values[-1], transposed)
            values.append(layer.activation.apply_(product if bias is None else product.add_(bias)))
        error = feed.loss_slope(values[-1], targets).mul_(scales)
        errors = []
        for index in reversed(range(len(operands))):
            errors.append(self._layers[index].activation.backward(error, values[index + 1]))
            if index:
                error = torch.bmm(errors[-1], operands[index][0])
        return values, errors[::-1]

    def _regularise(self, rates: Tensor) -> None:
        for name, own in self.weights.items():
            rate = rates if own.dim() == 3 else rates[:, 0]
            if self._shrink:
                own.addcmul_(own, rate, value=-self._shrink)
            if self._drifts:
                own.addcmul_(self._drifts[name], rate, value=-1)


_Operands = list[tuple[Tensor, Tensor, Tensor | None]]


def _operands(layers: list[Layer], weights: Weights) -> _Operands:
    """Each layer's weight, its transpose and its bias. Views are made once, not at each step."""
    return [
        (w := weights[layer.weight], w.mT, weights[layer.bias].unsqueeze(1) if layer.bias else None)
        for layer in layers
    ]
