"""FSVRG: Konečný et al., "Federated Optimization: Distributed Machine Learning for On-Device
Intelligence", arXiv 1610.02527.

All clients first upload their full gradient. Each then makes one pass, a row a step, with the
variance of its steps reduced by the mean gradient. The paper's scaling matrices are for sparse
linear models, and are the identity here.
"""

from fedfare_core.algorithms.base import Algorithm, Client, Server, Training
from fedfare_core.tensors import Tensors


class FSVRG(Algorithm):
    def round(self, server: Server) -> None:
        # One full-batch step at rate 1 is minus the gradient.
        gradient = -server.exchange("gradient").combined.only(server.trained)
        server.apply(server.exchange("train", shared=gradient).combined)

    def training(self, step: str) -> Training:
        if step == "gradient":
            return Training(learning_rate=1)
        return Training(
            learning_rate=self.spec.algorithm.step_size or 1,
            batch_size=1,
            shuffle=self.spec.local.shuffle,
            anchored=True,
            rate_over_rows=True,
        )

    def correction(self, client: Client) -> Tensors:
        return client.shared
