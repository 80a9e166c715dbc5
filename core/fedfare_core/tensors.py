"""Named arrays, with the arithmetic that update rules are written in."""

from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

Array = NDArray[Any]


class Tensors(dict[str, Array]):
    """A model, an update or a state. In `+` and `-` a missing name counts as zero.

    Arithmetic makes new arrays. Nothing changes an array in place, so they are shared freely.
    """

    # Makes `numpy_number * tensors` come here, not to numpy.
    __array_ufunc__ = None

    def __add__(self, other: "Tensors") -> "Tensors":
        sums = {name: np.asarray(self[name] + other[name]) for name in self if name in other}
        return Tensors({**self, **other, **sums})

    def __sub__(self, other: "Tensors") -> "Tensors":
        differences = {name: np.asarray(self.get(name, 0) - other[name]) for name in other}
        return Tensors({**self, **differences})

    def __neg__(self) -> "Tensors":
        return self.map(np.negative)

    def __mul__(self, factor: float) -> "Tensors":
        return self.map(lambda array: array * float(factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Tensors":
        return self.map(lambda array: array / float(divisor))

    def map(self, function: Callable[[Array], Any]) -> "Tensors":
        return Tensors({name: np.asarray(function(array)) for name, array in self.items()})

    def only(self, names: list[str]) -> "Tensors":
        return Tensors({name: self[name] for name in names if name in self})

    def without(self, names: list[str]) -> "Tensors":
        return Tensors({name: array for name, array in self.items() if name not in names})

    @classmethod
    def join(cls, **parts: "Tensors") -> "Tensors":
        """Several sets of tensors as one, which `part` takes apart again."""
        return cls({f"{part}/{name}": a for part, own in parts.items() for name, a in own.items()})

    def part(self, part: str) -> "Tensors":
        prefix = f"{part}/"
        return Tensors({n.removeprefix(prefix): a for n, a in self.items() if n.startswith(prefix)})

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.values())

    def is_finite(self) -> bool:
        return all(np.isfinite(array).all() for array in self.values())

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save({n: np.asarray(a, order="C") for n, a in self.items()})

    @classmethod
    def from_bytes(cls, content: bytes) -> "Tensors":
        return cls(sorted(safetensors.numpy.load(content).items()))
