"""What every reader gives: rows that are checked, but neither split nor encoded."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from fedfare_core.data.encoding import Inputs

Indices = NDArray[np.int64]
Take = Callable[[Indices], NDArray[Any]]

_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?", re.ASCII)


@dataclass(frozen=True)
class Names:
    """A name for each row, as a position among the distinct names. −1 is an empty cell."""

    distinct: list[str]
    codes: Indices

    @classmethod
    def of(cls, names: Sequence[str]) -> Self:
        distinct = list(dict.fromkeys(names))
        return cls(distinct, positions(names, distinct))

    def __len__(self) -> int:
        return len(self.codes)

    def found_in(self, rows: Indices) -> list[str]:
        """The names that these rows hold: numbers first, by value, then words."""
        found = (self.distinct[code] for code in np.unique(self.codes[rows]) if code >= 0)
        return sorted(found, key=_numbers_first)

    def among(self, known: Sequence[str]) -> Indices:
        """Each row's position in `known`, or −1."""
        return np.append(positions(self.distinct, known), -1)[self.codes]


class Features(Protocol):
    def fit(self, rows: Indices) -> Inputs:
        """The encoding that these rows, and no others, call for."""

    def encoder(self, inputs: Inputs) -> Take:
        """A function from rows to what is stored for them. Refuses an encoding that won't fit."""


@dataclass(frozen=True)
class Samples:
    features: Features
    labels: NDArray[Any] | Names
    label_name: str
    place_of_label: Callable[[int], str]  # Names the file and the row, for messages.
    clients: Names | None = None

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Source:
    """The rows of one file or folder, and the test part that it may bring."""

    main: Samples
    test: Samples | None = None


def positions(names: Sequence[str], known: Sequence[str]) -> Indices:
    position = {name: number for number, name in enumerate(known)}
    return np.fromiter((position.get(name, -1) for name in names), np.int64, len(names))


def _numbers_first(name: str) -> tuple[float, str]:
    return (float(name) if _NUMBER.fullmatch(name) else np.inf, name)
