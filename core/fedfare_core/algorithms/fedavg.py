"""FedAvg and FedSGD: McMahan et al., "Communication-Efficient Learning of Deep Networks from
Decentralized Data", arXiv 1602.05629.

The server moves by the mean of the updates of the clients that reported, weighted by their rows.
"""

from dataclasses import replace

from fedfare_core.algorithms.base import Algorithm, Training


class FedAvg(Algorithm):
    """The default hooks, unchanged."""


class FedSGD(Algorithm):
    def training(self, step: str) -> Training:
        return replace(super().training(step), epochs=1, batch_size=0)
