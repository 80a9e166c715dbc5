"""FedBuff: Nguyen et al., "Federated Learning with Buffered Asynchronous Aggregation",
arXiv 2106.06639.

A cohort's worth of clients trains at any time. Updates are buffered as they arrive, each scaled
down by its staleness, and a full buffer is one server step.
"""

from fedfare_core.algorithms.base import Algorithm, Client, Server
from fedfare_core.tensors import Tensors


class FedBuff(Algorithm):
    is_asynchronous = True

    def round(self, server: Server) -> None:
        updates, buffers, arrived = Tensors(), Tensors(), 0
        while arrived < (self.spec.algorithm.buffer or 1):
            arrival = server.next_arrival()
            if upload := arrival.receive():
                updates += upload.only(server.trained) * (1 + arrival.staleness) ** -0.5
                buffers += upload.without(server.trained)
                arrived += 1
        server.apply(updates / arrived)
        server.model = Tensors(server.model | buffers / arrived)

    def upload(self, client: Client, update: Tensors) -> Tensors:
        # Buffers go up as values. Stale changes, added up, would make a variance negative.
        return client.model.without(client.trained) + update
