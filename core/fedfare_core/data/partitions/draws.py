"""A client's size and mix of labels, as pure functions of the seed and its number."""

import numpy as np
from numpy.typing import NDArray

from fedfare_core.data.partitions.base import spans
from fedfare_core.data.samples import Indices
from fedfare_core.randomness import uniform

Floats = NDArray[np.float64]

_CELLS_AT_ONCE = 2**18


def size_factors(seed: int, clients: Indices, imbalance: float) -> Floats:
    """Log-normal numbers with σ `imbalance` and mean 1."""
    normal = _normal(*uniform(seed, "client size", [[0], [1]], clients))
    return np.exp(imbalance * normal - imbalance**2 / 2)


def dirichlet_labels(
    seed: int, clients: Indices, sizes: Indices, concentration: Floats, classes: Indices
) -> Indices:
    """For each client in turn, `size` labels from its own Dirichlet mix, limited to `classes`."""
    step = max(_CELLS_AT_ONCE // len(classes), 1)
    labels = [np.empty(0, np.int64)]
    for start in range(0, len(clients), step):
        some, wanted = clients[start : start + step], sizes[start : start + step]
        logs = _log_gamma(seed, some, classes, concentration[classes])
        edges = np.cumsum(np.exp(logs - logs.max(axis=1, keepdims=True)), axis=1)
        # Whole numbers, so that one search serves all clients and none affects another's rounding.
        offsets = np.arange(len(some))[:, None] << 40
        whole_edges = (edges / edges[:, -1:] * 2**40).astype(np.int64) + offsets
        owner = np.repeat(np.arange(len(some)), wanted)
        draws = uniform(seed, "label", len(classes), some[owner], spans(0, wanted))
        points = (draws * 2**40).astype(np.int64) + (owner << 40)
        found = np.searchsorted(whole_edges.ravel(), points, side="right")
        labels.append(classes[found - owner * len(classes)])
    return np.concatenate(labels)


def _log_gamma(seed: int, clients: Indices, classes: Indices, shapes: Floats) -> Floats:
    """Logarithms of Gamma draws, a row for each client. The draws of a small α would underflow.

    Marsaglia and Tsang (2000) draw Gamma(shape + 1); times U^(1/shape), that is Gamma(shape).
    """
    cells = ((clients[:, None] << 32) + classes).ravel()
    shape = np.tile(np.clip(shapes, 1e-100, 1e12), len(clients))
    logs = np.log(uniform(seed, "gamma boost", cells)) / shape
    pending, attempt = np.arange(len(cells)), 0
    while len(pending):
        d = shape[pending] + 2 / 3
        radius, angle, test = uniform(seed, f"gamma {attempt}", [[0], [1], [2]], cells[pending])
        x = _normal(radius, angle)
        root = np.maximum(1 + x / np.sqrt(9 * d), 1e-100)
        log_v = 3 * np.log(root)
        bound = x * x / 2 + d * (1 - root * root * root + log_v)
        accepted = np.log(test) < bound
        logs[pending[accepted]] += (np.log(d) + log_v)[accepted]
        pending, attempt = pending[~accepted], attempt + 1
    return logs.reshape(len(clients), len(classes))


def _normal(radius: Floats, angle: Floats) -> Floats:
    normal: Floats = np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)  # Box and Muller.
    return normal
