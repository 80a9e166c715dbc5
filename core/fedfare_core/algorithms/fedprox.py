"""FedProx: Li et al., "Federated Optimization in Heterogeneous Networks", arXiv 1812.06127.

Each local gradient gains μ × (weights − global model), which keeps clients near one another.
"""

from dataclasses import replace

from fedfare_core.algorithms.base import Algorithm, Training


class FedProx(Algorithm):
    def training(self, step: str) -> Training:
        return replace(super().training(step), pull=self.spec.algorithm.mu or 0)
