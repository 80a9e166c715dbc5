"""Finds out which shortcuts a module allows, by trying it. Its state is left as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from fedfare_core.tensors import Array
from fedfare_worker.feed import Feed
from fedfare_worker.resident import Resident, Weights


def use_channels_last(resident: Resident, feed: Feed) -> None:
    """Convolutions are faster in this layout, but a `view` in the user's code may refuse it."""
    convolutions = [m for m in resident.module.modules() if isinstance(m, nn.Conv2d)]

    def lay_out(layout: torch.memory_format) -> None:
        for convolution in convolutions:
            weight = convolution.weight
            weight.data = torch.empty_like(weight, memory_format=layout).copy_(weight.data)

    if convolutions:
        lay_out(torch.channels_last)
        try:
            with _restored(resident):
                outputs = resident.module.train()(feed.inputs(_probe_rows(feed)))
                weights = list(resident.tensors(resident.trained).values())
                torch.autograd.grad(outputs.sum(), weights, allow_unused=True)
        except RuntimeError:
            lay_out(torch.contiguous_format)


@torch.no_grad()
def rows_are_independent(resident: Resident, feed: Feed) -> bool:
    """Whether, in training, a row's output depends on no other row, chance or earlier batch."""
    if any(isinstance(m, nn.modules.dropout._DropoutNd) for m in resident.module.modules()):
        return False
    module, rows = resident.module.train(), _probe_rows(feed)
    with _restored(resident) as before:
        together: Tensor = module(feed.inputs(rows))
        apart = torch.cat([module(feed.inputs(part)) for part in (rows[:2], rows[2:])])
        again = module(feed.inputs(rows))
        unchanged = all(own.equal(before[n]) for n, own in resident.tensors(list(before)).items())
    tolerance = 100 * torch.finfo(feed.dtype).eps * float(together.abs().max())
    return unchanged and together.equal(again) and together.allclose(apart, 0, tolerance)


def _probe_rows(feed: Feed) -> Array:
    return np.linspace(0, len(feed.rows.y) - 1, 7).astype(np.int64)


@contextmanager
def _restored(resident: Resident) -> Iterator[Weights]:
    tensors = resident.tensors(resident.moving + resident.frozen)
    before = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    try:
        yield before
    finally:
        resident.load(before)
