"""The weights of a group of clients, and one step on all of them."""

from typing import NamedTuple

import torch
from torch import Tensor

from fedfare_worker.engines.base import Work
from fedfare_worker.engines.dense import Layer
from fedfare_worker.engines.schedule import Trainee
from fedfare_worker.feed import Feed
from fedfare_worker.resident import Weights


class Batches(NamedTuple):
    """Each is steps × clients × batch × values. `scales` is each row's share times −rate."""

    x: Tensor
    targets: Tensor
    scales: Tensor
    rates: Tensor


class Stack:
    """The weights of a group, each tensor with the client as its first dimension."""

    def __init__(
        self, layers: list[Layer], work: Work, weights: Weights, starts: Weights, drifts: Weights
    ) -> None:
        self.weights, self._starts, self.drifts = weights, starts, drifts
        self.layers, self.training, self._work = layers, work.training, work
        self.shrink = work.training.pull + work.training.weight_decay
        self._own = _operands(layers, weights)
        self._anchor = _operands(layers, starts) if work.training.anchored else None

    @classmethod
    def of(cls, layers: list[Layer], work: Work, group: list[Trainee]) -> "Stack":
        training = work.training
        weights = {n: torch.stack([(t.start or work.start)[n] for t in group]) for n in work.start}
        starts = _stacked([t.start or work.start for t in group]) if training.anchored else {}
        # The gradient gains shrink × weights + drift, where the drift is the same at every step.
        drifts = {}
        if not training.pull and all(t.correction.keys() == weights.keys() for t in group):
            drifts = _stacked([trainee.correction for trainee in group])
        elif training.pull or any(trainee.correction for trainee in group):
            drifts = {name: own * -training.pull for name, own in weights.items()}
            for index, trainee in enumerate(group):
                for name, correction in trainee.correction.items():
                    drifts[name][index] += correction
        return cls(layers, work, weights, starts, drifts)

    def first(self, clients: int) -> "Stack":
        parts = (self.weights, self._starts, self.drifts)
        views = ({name: tensor[:clients] for name, tensor in part.items()} for part in parts)
        return Stack(self.layers, self._work, *views)

    def step(self, feed: Feed, x: Tensor, targets: Tensor, scales: Tensor, rates: Tensor) -> Tensor:
        """Take one SGD step on a batch of each client, and return the outputs before it."""
        values, errors = self._propagate(self._own, feed, x, targets, scales)
        outputs = values.pop()
        if self._anchor:
            anchor_values, anchor_errors = self.at_anchor(feed, x, targets, scales)
            values = [torch.cat(pair, 1) for pair in zip(values, anchor_values, strict=True)]
            errors = [torch.cat(pair, 1) for pair in zip(errors, anchor_errors, strict=True)]
        if self.shrink or self.drifts:
            self.regularise(rates)
        for (weight, _, bias), inputs, error in zip(self._own, values, errors, strict=True):
            weight.baddbmm_(error.mT, inputs)
            if bias is not None:
                bias.add_(error.sum(1, keepdim=True))
        return outputs

    def at_anchor(
        self, feed: Feed, x: Tensor, targets: Tensor, scales: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each layer's inputs and errors that take away the gradient at the start."""
        assert self._anchor
        values, errors = self._propagate(self._anchor, feed, x, targets, -scales)
        return values[:-1], errors

    def _propagate(
        self, operands: "_Operands", feed: Feed, x: Tensor, targets: Tensor, scales: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each layer's input, then the output; and each layer's error, scaled by −rate."""
        values = [x]
        for layer, (_, transposed, bias) in zip(self.layers, operands, strict=True):
            product = torch.bmm(values[-1], transposed)
            values.append(layer.activation.apply_(product if bias is None else product.add_(bias)))
        error = feed.loss_slope(values[-1], targets).mul_(scales)
        errors = []
        for index in reversed(range(len(operands))):
            errors.append(self.layers[index].activation.backward(error, values[index + 1]))
            if index:
                error = torch.bmm(errors[-1], operands[index][0])
        return values, errors[::-1]

    def regularise(self, rates: Tensor) -> None:
        for name, own in self.weights.items():
            rate = rates if own.dim() == 3 else rates[:, 0]
            if self.shrink:
                own.addcmul_(own, rate, value=-self.shrink)
            if self.drifts:
                own.addcmul_(self.drifts[name], rate, value=-1)


def _stacked(each: list[Weights]) -> Weights:
    """For reading only. What is the same for all clients is held once, and stays in the cache."""
    return {
        name: first.expand(len(each), *first.shape)
        if all(own[name].equal(first) for own in each[1:])
        else torch.stack([own[name] for own in each])
        for name, first in each[0].items()
    }


_Operands = list[tuple[Tensor, Tensor, Tensor | None]]


def _operands(layers: list[Layer], weights: Weights) -> _Operands:
    """Each layer's weight, its transpose and its bias. Views are made once, not at each step."""
    return [
        (w := weights[layer.weight], w.mT, weights[layer.bias].unsqueeze(1) if layer.bias else None)
        for layer in layers
    ]
