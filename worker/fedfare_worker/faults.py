"""Faulty clients: who they are, and how they spoil their updates."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np

from fedfare_core.randomness import generator
from fedfare_core.spec.simulation import Faulty
from fedfare_core.tensors import Tensors
from fedfare_worker.feed import Feed


class Faults:
    def __init__(self, faulty: Faulty, seed: int, population: int, feed: Feed) -> None:
        self._faulty, self._seed, self._population = faulty, seed, population
        self._count = max(1, math.floor(Fraction(str(faulty.share)) * population))
        # A stride that shares no factor with the population visits each client once, so the count
        # is exact and no list is needed.
        self._offset, self._stride = map(int, generator(seed, "faulty").integers(1, 2**31, size=2))
        while math.gcd(self._stride, population) != 1:
            self._stride += 1
        self.feed = _flipped(feed) if faulty.kind == "flipLabels" else feed
        """What faulty clients train on."""

    def __contains__(self, client: int) -> bool:
        return (self._offset + client * self._stride) % self._population < self._count

    def spoil(self, update: Tensors, trained: list[str], client: int, turn: int) -> Tensors:
        factor, honest = self._faulty.factor or 0, update.only(trained)
        if self._faulty.kind == "scale":
            return Tensors(update | honest * factor)
        if self._faulty.kind == "noise":
            squares = sum(float(np.square(array, dtype=float).sum()) for array in honest.values())
            size = math.sqrt(squares / sum(array.size for array in honest.values()))
            random = generator(self._seed, "noise", client, turn)
            return update + honest.map(lambda a: random.standard_normal(a.shape, a.dtype)) * (
                factor * size
            )
        return update


def _flipped(feed: Feed) -> Feed:
    labels = feed.classes - 1 - feed.rows.y if feed.classes else -feed.rows.y
    return replace(feed, rows=replace(feed.rows, y=labels))
