"""A store in a local folder."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedfare_core.store.base import MissingKeyError, Requests, StoreError


class FolderStore:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.requests: Requests = Counter()

    def __str__(self) -> str:
        return str(self.root)

    def put(self, key: str, content: bytes, *, durable: bool = True) -> None:
        self.requests["put"] += 1
        path = self.root / key
        unfinished = path.with_name(f"{path.name}.unfinished")
        with _explained("write", path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with unfinished.open("wb") as file:
                file.write(content)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            unfinished.replace(path)

    def get(self, key: str) -> bytes:
        self.requests["get"] += 1
        path = self.root / key
        with _explained("read", path):
            try:
                return path.read_bytes()
            except FileNotFoundError:
                raise MissingKeyError(f"{path} does not exist.") from None

    def list(self, prefix: str) -> list[str]:
        self.requests["list"] += 1
        files = (path for path in (self.root / prefix).rglob("*") if path.is_file())
        return sorted(path.relative_to(self.root).as_posix() for path in files)

    def delete(self, *keys: str) -> None:
        for key in keys:
            self.requests["delete"] += 1
            with _explained("remove", self.root / key):
                (self.root / key).unlink(missing_ok=True)


@contextmanager
def _explained(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"Cannot {action} {path}: {error.strerror}.") from error
