"""Partitions that need more rows than the data has, so that clients overlap.

A client's rows are computed when they are asked for. Nothing grows with the population.
"""

import numpy as np

from fedfare_core.data.partitions.base import Pools, spans, split_evenly
from fedfare_core.data.partitions.draws import dirichlet_labels, size_factors
from fedfare_core.data.partitions.plan import Plan
from fedfare_core.data.samples import Indices
from fedfare_core.randomness import random_bits, uniform


class Drawn:
    def __init__(self, plan: Plan, samples: int) -> None:
        self.kind, self.count = plan.kind, plan.count
        self._plan, self._samples = plan, samples
        everything = Pools(plan.shuffled_rows, np.array([len(plan.labels)]))
        self._pools = everything if plan.kind == "iid" else plan.classes

    def name(self, client: int) -> str:
        return str(client)

    def sizes(self, clients: Indices) -> Indices:
        plan = self._plan
        if not plan.imbalance:
            return np.full(len(clients), self._samples)
        sizes = np.rint(self._samples * size_factors(plan.seed, clients, plan.imbalance))
        return np.clip(sizes, 1, len(plan.labels)).astype(np.int64)

    def rows(self, clients: Indices) -> Indices:
        clients = np.asarray(clients, np.int64)
        owners, pools, counts = self._wishes(clients, self.sizes(clients))
        # A client walks through a shuffled pool from a start and with a stride of its own. The
        # stride shares no factor with the pool's size, so no row comes twice before all came once.
        lengths = self._pools.sizes[pools]
        bits = random_bits(self._plan.seed, "rows", [[0], [1]], owners, pools)
        first, stride = (bits >> np.uint64(1)).astype(np.int64) % lengths
        unfit = np.flatnonzero(np.gcd(stride, lengths) != 1)
        while len(unfit):
            stride[unfit] += 1
            unfit = unfit[np.gcd(stride[unfit], lengths[unfit]) != 1]
        walk = np.repeat(first, counts) + np.repeat(stride, counts) * spans(0, counts)
        return self._pools.take(np.repeat(pools, counts), walk)

    def _wishes(self, clients: Indices, sizes: Indices) -> tuple[Indices, Indices, Indices]:
        """Who takes how many rows from which pool, in the clients' order."""
        plan, classes = self._plan, len(self._pools.sizes)
        if plan.kind == "iid":
            return clients, np.zeros_like(clients), sizes
        if plan.kind == "singleLabel":
            return clients, plan.single_labels(clients), sizes
        if plan.kind == "shards":
            # A shard has the label of a random row.
            draws = uniform(plan.seed, "shard", clients[:, None], np.arange(plan.label_shards))
            shards = np.searchsorted(np.cumsum(self._pools.sizes), draws * len(plan.labels))
            labels = np.repeat(shards.ravel(), split_evenly(sizes, plan.label_shards).ravel())
        else:
            every_class = np.arange(classes)
            labels = dirichlet_labels(plan.seed, clients, sizes, plan.concentration, every_class)
        positions = np.repeat(np.arange(len(clients)), sizes)
        wishes, counts = np.unique(positions * classes + labels, return_counts=True)
        return clients[wishes // classes], wishes % classes, counts
