"""A resolved `clients` section, beside the rows that it deals out."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedfare_core.data.holdout import shuffled
from fedfare_core.data.partitions.base import Pools, apportion
from fedfare_core.data.samples import Indices


@dataclass(frozen=True)
class Plan:
    kind: str
    count: int
    samples: int | None  # None deals out every row.
    label_shards: int
    alpha: float
    imbalance: float
    seed: int
    labels: Indices

    @cached_property
    def shuffled_rows(self) -> Indices:
        return shuffled(len(self.labels), self.seed, "partition")

    @cached_property
    def classes(self) -> Pools:
        return Pools.of(self.shuffled_rows, self.labels)

    @cached_property
    def concentration(self) -> NDArray[np.float64]:
        """α for each class if the classes are even; else in proportion, with the same sum."""
        sizes = self.classes.sizes
        return min(self.alpha, 1e12) * (sizes / float(sizes.mean()))

    @cached_property
    def clients_of_class(self) -> Indices:
        """For singleLabel: in proportion to the classes' rows, and one each if there are enough."""
        classes = len(self.classes.sizes)
        if self.count >= classes:
            return apportion(self.count, self.classes.sizes)
        return (shuffled(classes, self.seed, "single labels") < self.count).astype(np.int64)

    def single_labels(self, clients: Indices) -> Indices:
        return np.searchsorted(np.cumsum(self.clients_of_class), clients, side="right")
