"""FedNova (Wang et al., arXiv 2007.07481), for plain SGD.

In FedAvg a client that takes more steps pulls the model further towards its own data. Here each
client uploads its mean step, and the server takes the clients' mean number of them.
"""

import numpy as np

from fedfare.algorithms import Algorithm, Client, Server, Tensors


class FedNova(Algorithm):
    def upload(self, client: Client, update: Tensors) -> Tensors:
        """On a worker, after the client has trained."""
        return Tensors.join(
            step=update.only(client.trained) / client.total_rate,
            buffers=update.without(client.trained),
            distance=Tensors(rate=np.array(client.total_rate)),
        )

    def round(self, server: Server) -> None:
        """On the aggregator. The uploads come back as their weighted mean."""
        mean = server.exchange().combined
        distance = float(mean.part("distance")["rate"])
        server.apply(mean.part("step") * distance + mean.part("buffers"))
