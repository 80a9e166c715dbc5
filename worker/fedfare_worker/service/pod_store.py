"""Lets the processes of a pod share what they all read, so that a pod fetches each model once."""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from fedfare_core.store.s3 import S3Store

# The model being trained, the one being scored, and what the algorithm sends with them.
_KEPT_FILES = 4


class PodStore:
    """The job's store, with the keys in `common` read through files in `folder`."""

    def __init__(self, store: S3Store, folder: Path) -> None:
        self.common: Collection[str | None] = ()
        self.requests = store.requests
        self.put, self.list, self.delete = store.put, store.list, store.delete
        self._store, self._folder = store, folder
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(folder.with_suffix(".lock"), poll_interval=0.001)

    def get(self, key: str) -> bytes:
        if key not in self.common:
            return self._store.get(key)
        file = self._folder / hashlib.sha256(self._store.address(key).encode()).hexdigest()
        with suppress(FileNotFoundError):
            return file.read_bytes()
        with self._lock:
            if not file.exists():
                oldest_first = sorted(self._folder.iterdir(), key=lambda old: old.stat().st_mtime)
                for old in oldest_first[: 1 - _KEPT_FILES]:
                    old.unlink()
                self._store.download(key, file)
            return file.read_bytes()
