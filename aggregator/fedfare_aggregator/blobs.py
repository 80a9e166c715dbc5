"""Tensors on their way between the aggregator and its workers, and clients' states.

Each has a key that is never used again. It goes once neither the run nor a checkpoint needs it.
"""

import secrets
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from safetensors import SafetensorError, safe_open

from fedfare_core.store import FolderStore, Store
from fedfare_core.tensors import Tensors

PREFIX = ".work/"


class Blobs:
    def __init__(self, store: Store) -> None:
        self._store = store
        # Workers cache by key, and may outlive this aggregator.
        self._keys = (f"{PREFIX}{token}-{n}" for token in [secrets.token_hex(4)] for n in count())
        self._checkpointed: set[str] = set()

    def new_key(self) -> str:
        return next(self._keys)

    def put(self, content: bytes) -> str:
        self._store.put(key := self.new_key(), content, durable=False)
        return key

    def get(self, key: str) -> Tensors:
        return Tensors.from_bytes(self.read(key))

    def read(self, key: str) -> bytes:
        return self._store.get(key)

    def drop(self, *keys: str | None) -> None:
        if unneeded := [key for key in keys if key and key not in self._checkpointed]:
            self._store.delete(*unneeded)

    def sweep(self, checkpointed: Iterable[str], in_use: Iterable[str | None] = ()) -> None:
        """Keep what the kept checkpoints point to, from now on, and remove the rest."""
        self._checkpointed = set(checkpointed)
        self.drop(*set(self._store.list(PREFIX)).difference(in_use))


def lost(store: Store, keys: list[str]) -> set[str]:
    """Those that are gone or, in a folder, were left unfinished by a loss of power."""
    whole = set(keys).intersection(store.list(PREFIX))
    if isinstance(store, FolderStore):
        whole = {key for key in whole if _is_whole(store.root / key)}
    return set(keys) - whole


def _is_whole(file: Path) -> bool:
    """By its header and its length, so that no values are read."""
    try:
        with safe_open(file, "numpy"):
            return True
    except (OSError, SafetensorError):
        return False
