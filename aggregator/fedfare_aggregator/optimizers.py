"""Server optimisers: Reddi et al., "Adaptive Federated Optimization", arXiv 2003.00295."""

import numpy as np

from fedfare_core.spec.training import Server
from fedfare_core.tensors import Array, Tensors

_BETA2 = 0.99
_TAU = 1e-3


def server_step(server: Server, update: Tensors, moments: Tensors) -> tuple[Tensors, Tensors]:
    """How far the model moves for a combined update, and the optimiser's next moments."""
    rate, momentum = server.learning_rate or 1, server.momentum or 0
    if server.optimizer == "sgd":
        if not momentum:
            return (update if rate == 1 else update * rate), moments
        velocity = moments * momentum + update
        return velocity * rate, velocity
    mean = moments.part("mean") * momentum + update * (1 - momentum)
    squares = moments.part("square") or update.map(lambda delta: np.full_like(delta, _TAU**2))
    squares |= {n: _next_square(server, squares[n], np.square(d)) for n, d in update.items()}
    step = Tensors({name: rate * m / (np.sqrt(squares[name]) + _TAU) for name, m in mean.items()})
    return step, Tensors.join(mean=mean, square=squares)


def _next_square(server: Server, square: Array, new: Array) -> Array:
    if server.optimizer == "adagrad":
        return np.asarray(square + new)
    if server.optimizer == "yogi":
        return np.asarray(square - (1 - _BETA2) * new * np.sign(square - new))
    return np.asarray(_BETA2 * square + (1 - _BETA2) * new)
