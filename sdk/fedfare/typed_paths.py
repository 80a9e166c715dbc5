"""Paths as people type them. pathlib raises for `~nobody`, and for a name that is too long."""

import os
from pathlib import Path


def expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111


def exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110
