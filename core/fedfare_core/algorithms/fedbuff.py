"""FedBuff: Nguyen et al., "Federated Learning with Buffered Asynchronous Aggregation",
arXiv 2106.06639.

A cohort's worth of clients trains at any time. Updates are buffered as they arrive, each scaled
down by its staleness, and a full buffer is one server step.
"""

from fedfare_core.algorithms.base import Algorithm, Server
from fedfare_core.tensors import Tensors


class FedBuff(Algorithm):
    is_asynchronous = True

    def round(self, server: Server) -> None:
        total, arrived = Tensors(), 0
        while arrived < (self.spec.algorithm.buffer or 1):
            arrival = server.next_arrival()
            if update := arrival.receive():
                total += update * (1 + arrival.staleness) ** -0.5
                arrived += 1
        server.apply(total / arrived)
