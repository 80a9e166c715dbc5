"""The user's cache. An entry appears whole or not at all, and one process builds it at a time."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedfare_core.errors import FedfareError

# Reading this much takes a few hundredths of a second.
_HASHED_BYTES = 32 * 2**20
_HASHED_FILES = 64


def cache_folder() -> Path:
    """FEDFARE_CACHE, else the user's cache. Anything in it can be deleted between runs."""
    if chosen := os.environ.get("FEDFARE_CACHE"):
        return Path(chosen).expanduser().absolute()
    from platformdirs import user_cache_path

    return user_cache_path("fedfare")


@contextmanager
def workshop(entry: Path) -> Iterator[Path]:
    """An empty folder in which to build `entry`, while other builders of it wait."""
    from filelock import FileLock

    folder = entry.with_name(f"{entry.name}.partial")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_name(f"{entry.name}.lock")):
            shutil.rmtree(folder, ignore_errors=True)  # What a killed builder left.
            folder.mkdir()
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        failed = Path(error.filename or folder)
        if not (failed.is_relative_to(entry.parent) or entry.is_relative_to(failed)):
            raise  # The fault lies with what the builder reads.
        raise FedfareError(
            f"Cannot write to the cache in {entry.parent}: {error.strerror or error}. "
            "Make room there, or set FEDFARE_CACHE to another folder."
        ) from None


def stamp(files: list[Path], root: Path) -> str:
    """Text that changes when the files do: their content if that is quick, else sizes and times."""
    stats = [file.stat() for file in files]
    small = len(files) <= _HASHED_FILES and sum(s.st_size for s in stats) <= _HASHED_BYTES
    digest = hashlib.sha256()
    for file, stat in zip(files, stats, strict=True):
        if small:
            digest.update(repr((file.relative_to(root), _file_hash(file))).encode())
        else:
            digest.update(repr((file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
    return digest.hexdigest()


def _file_hash(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
