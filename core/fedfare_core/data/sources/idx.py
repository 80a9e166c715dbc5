"""A folder of IDX files, the format of MNIST."""

import re
import struct
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from fedfare_core.data.samples import Samples, Source
from fedfare_core.data.sources.arrays import ArrayFeatures, StoredArray, unpack
from fedfare_core.data.text import unpacked
from fedfare_core.errors import InputError

_NAME = re.compile(r"(?!\.)(.*?)(images|labels)[-._]idx\d[-._]?\w*(\.gz)?", re.IGNORECASE)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def idx_files(folder: Path) -> list[Path]:
    return sorted(f for f in folder.iterdir() if _NAME.fullmatch(f.name) and f.is_file())


def _pairs(folder: Path) -> dict[str, tuple[Path, Path]]:
    """The files of images and of labels, for "train" and for "test" if each is there."""
    found: dict[tuple[str, str], Path] = {}
    for file in idx_files(folder):
        prefix, content, _ = cast(re.Match[str], _NAME.fullmatch(file.name.lower())).groups()
        part = "test" if re.search(r"t10k|test", prefix) else "train"
        # A packed file sorts after its unpacked copy, which wins.
        first = found.setdefault((part, content), file)
        if not first.name.lower().startswith(prefix + content):
            raise InputError(
                f"{folder} holds both {first.name} and {file.name}. Keep one set in a folder."
            )
    for (part, content), file in found.items():
        other = "labels" if content == "images" else "images"
        if (part, other) not in found:
            raise InputError(
                f"{folder} holds {file.name} but no file of {other} for it. Add that file."
            )
    return {part: (found[part, "images"], found[part, "labels"]) for part, _ in found}


def read_idx(folder: Path, scratch: Path) -> Source:
    parts = {part: _samples(*files, scratch) for part, files in _pairs(folder).items()}
    return Source(parts["train"], parts.get("test")) if "train" in parts else Source(parts["test"])


def _samples(images_file: Path, labels_file: Path, scratch: Path) -> Samples:
    images, labels = _array(images_file, scratch), _array(labels_file, scratch)
    if len(labels.shape) != 1:
        raise InputError(f"{labels_file} holds images, not one label a row. Check the file names.")
    if images.shape[0] != labels.shape[0]:
        raise InputError(
            f"{images_file} holds {images.shape[0]:,} images, and {labels_file.name} "
            f"{labels.shape[0]:,} labels. Use two files that belong together."
        )
    return Samples(
        ArrayFeatures(str(images_file), images.take, lambda row: f"{images_file}, row {row + 1}"),
        labels.take(slice(None)),
        "y",
        lambda row: f"{labels_file}, row {row + 1}",
    )


def _array(file: Path, scratch: Path) -> StoredArray:
    with unpacked(file) as stream:
        try:
            shape, dtype = _header(stream, file)
        except struct.error:
            raise EOFError from None
        return unpack(stream, StoredArray(scratch / file.name, shape, dtype), str(file))


def _header(stream: IO[bytes], file: Path) -> tuple[tuple[int, ...], np.dtype[Any]]:
    zero, kind, dimensions = struct.unpack(">HBB", stream.read(4))
    if zero != 0 or kind not in _TYPES or not 1 <= dimensions <= 4:
        raise InputError(
            f"{file} is not an IDX file: it starts with the wrong magic number. "
            "Copy or download it again."
        )
    return struct.unpack(f">{dimensions}I", stream.read(4 * dimensions)), np.dtype(_TYPES[kind])
