"""One step of a client's optimiser, with torch.optim's constants.

torch.optim itself imports the compiler, which costs each worker seconds and 100 MB.
"""

import torch
from torch import Tensor

from fedfare_core.algorithms import Training
from fedfare_worker.resident import Weights

_EPSILON = 1e-8
_ADAM_BETAS = (0.9, 0.999)
_RMSPROP_ALPHA = 0.99


def direction(training: Training, name: str, gradient: Tensor, moments: Weights) -> Tensor:
    """What the weight `name` moves against, by the learning rate. Updates `moments`."""

    def moment(kind: str) -> Tensor:
        if (key := f"{kind}/{name}") not in moments:
            moments[key] = torch.zeros_like(gradient)
        return moments[key]

    if training.optimizer == "adam":
        beta1, beta2 = _ADAM_BETAS
        steps = int(moments.setdefault(f"steps/{name}", torch.tensor(0)).add_(1))
        mean = moment("mean").lerp_(gradient, 1 - beta1)
        square = moment("square").mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        spread = (square / (1 - beta2**steps)).sqrt_().add_(_EPSILON)
        return (mean / spread).div_(1 - beta1**steps)
    if training.optimizer == "rmsprop":
        square = moment("square").mul_(_RMSPROP_ALPHA)
        square.addcmul_(gradient, gradient, value=1 - _RMSPROP_ALPHA)
        gradient = gradient / square.sqrt().add_(_EPSILON)
    if training.momentum:
        return moment("velocity").mul_(training.momentum).add_(gradient)
    return gradient
