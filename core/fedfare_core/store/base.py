"""What a run needs from a store."""

from collections import Counter
from typing import Literal, Protocol

from fedfare_core.errors import FedfareError

Requests = Counter[Literal["put", "get", "list", "delete"]]


class StoreError(FedfareError):
    """The store could not be read or written."""


class MissingKeyError(StoreError):
    """Nothing is stored under the key."""


class Store(Protocol):
    """Whole values under keys such as `checkpoints/12/manifest.json`. No reader sees half a put."""

    requests: Requests
    """The requests that this object has made so far."""

    def put(self, key: str, content: bytes, *, durable: bool = True) -> None:
        """Store a value. One that is not `durable` may be lost if the machine loses power."""

    def get(self, key: str) -> bytes:
        """The stored value. Raises MissingKeyError."""

    def list(self, prefix: str) -> list[str]:
        """Every key under a prefix that ends in `/`, sorted."""

    def delete(self, *keys: str) -> None:
        """Remove the keys that exist."""
