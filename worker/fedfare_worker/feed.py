"""Turns rows of the data into the tensors that a model takes, and scores its outputs."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedfare_core.data import Part
from fedfare_core.tensors import Array

_NUMPY = {torch.float32: np.float32, torch.float64: np.float64, torch.int64: np.int64}
_MOST_VALUES_ON_A_GPU = 2**27


@dataclass(frozen=True)
class Feed:
    rows: Part
    shape: tuple[int, ...]
    input_dtype: torch.dtype
    dtype: torch.dtype
    """Of the model's weights."""
    device: torch.device
    classes: int
    """0 for a regression."""

    def inputs(self, rows: Array) -> Tensor:
        if self.device.type != "cpu" and self.rows.x.size <= _MOST_VALUES_ON_A_GPU:
            features = self._all_inputs[torch.tensor(rows.ravel(), device=self.device)]
        else:
            features = self._gather(rows.ravel())
        return features.view(*rows.shape, *self.shape)

    def live_inputs(self, rows: Array) -> tuple[Tensor, Tensor | None]:
        """Flat rows without the columns that are zero in all, and the columns that remain.

        Images have blank borders, and tables rare categories. None is all the columns.
        """
        if self.device.type == "cpu":
            stored = self.rows.x.take(rows.ravel(), axis=0).reshape(rows.size, -1)
            live = np.flatnonzero(stored.any(axis=0))
            if 0 < len(live) < 0.9 * stored.shape[1]:
                narrow = replace(self, rows=Part(stored.take(live, axis=1), self.rows.y))
                return narrow._gather(slice(None)).view(*rows.shape, -1), torch.tensor(live)
        return self.inputs(rows).flatten(rows.ndim), None

    @cached_property
    def _all_inputs(self) -> Tensor:
        return self._gather(slice(None))

    def _gather(self, rows: Array | slice) -> Tensor:
        features = torch.from_numpy(self.rows.features(rows, _NUMPY[self.input_dtype]))
        # The copy is aligned by torch. BLAS may round differently at another alignment.
        return features.to(self.device, copy=True)

    def labels(self, rows: Array) -> Tensor:
        """A class for each row, or a last dimension of a regression's targets."""
        if self.classes:
            return torch.tensor(self.rows.y[rows], device=self.device)
        return self.numbers(self.rows.y[rows].reshape(*rows.shape, -1))

    def numbers(self, values: Array) -> Tensor:
        return torch.tensor(values, dtype=self.dtype, device=self.device)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each row's cross-entropy, or its mean squared error."""
        if not self.classes:
            return (outputs.reshape(labels.shape) - labels).square().mean(-1)
        flat = functional.cross_entropy(
            outputs.reshape(-1, self.classes), labels.flatten(), reduction="none"
        )
        return flat.view(labels.shape)

    def hits(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if not self.classes:
            return torch.zeros_like(labels[..., 0], dtype=torch.bool)
        return outputs.reshape(*labels.shape, -1).argmax(-1) == labels

    def targets(self, labels: Tensor) -> Tensor:
        """The labels, in the shape of the outputs."""
        if not self.classes:
            return labels
        zeros = torch.zeros(*labels.shape, self.classes, dtype=self.dtype, device=self.device)
        return zeros.scatter_(-1, labels.unsqueeze(-1), 1.0)

    def loss_slope(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The derivative of each row's loss by its outputs."""
        if not self.classes:
            return (outputs - targets).mul_(2 / targets.shape[-1])
        return outputs.softmax(-1).sub_(targets)
