"""From a source's rows to a prepared folder."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedfare_core.data import limits
from fedfare_core.data.dataset import CLIENT_NAMES_FILE, INFO_FILE, OWNERS_FILE, DatasetInfo
from fedfare_core.data.encoding import Encoding
from fedfare_core.data.holdout import hold_out
from fedfare_core.data.labels import class_names, encode_labels, fit_label
from fedfare_core.data.samples import Indices, Samples, Source, Take
from fedfare_core.errors import InputError
from fedfare_core.outputs import ENCODING_FILE
from fedfare_core.spec.data import Data

DEFAULT_TEST_FRACTION = 0.2
_CHUNK_BYTES = 2 * 2**20


def build(source: Source, data: Data, seed: int, folder: Path) -> DatasetInfo:
    """Split the rows, fit the encoding on the training rows, and write both parts."""
    train, test, fraction = source.main, source.test, None
    if test is None:
        test, fraction = train, data.test_fraction or DEFAULT_TEST_FRACTION
        train_rows, test_rows = _hold_out(train, data, fraction, seed)
    else:
        train_rows, test_rows = np.arange(len(train)), np.arange(len(test))

    inputs = train.features.fit(train_rows)
    label = fit_label(train, train_rows, data, standardise=inputs.columns is not None)
    train_y, test_y = encode_labels(train, label)[train_rows], encode_labels(test, label)[test_rows]
    if train_y.shape[1:] != test_y.shape[1:]:
        raise InputError(
            f"{test.place_of_label(0)}: a test label has {test_y[0].size} values, and a training "
            f"label {train_y[0].size}. Give both parts the same labels."
        )
    train_x, test_x = train.features.encoder(inputs), test.features.encoder(inputs)
    first = train_x(train_rows[:1])
    size = first.nbytes * max(len(train_rows), len(test_rows))
    limits.check_size(data.source, size, limits.MAX_ARRAY_BYTES)

    writer = _Writer(folder)
    writer.write("train-x.npy", _npy(train_x, train_rows))
    writer.write("test-x.npy", _npy(test_x, test_rows))
    writer.write_array("train-y.npy", train_y)
    writer.write_array("test-y.npy", test_y)
    clients: list[str] = []
    if train.clients is not None:
        clients = train.clients.found_in(train_rows)
        writer.write_array(OWNERS_FILE, train.clients.among(clients)[train_rows])
    outputs = len(label.classes) if label.classes else math.prod(train_y.shape[1:])
    # Names stay out of the fingerprint: how a header or a category is spelt changes no result.
    writer.digest.update(repr((outputs, label.scale)).encode())
    info = DatasetInfo(
        fingerprint=writer.digest.hexdigest(),
        task=data.task,
        sample_shape=inputs.shape,
        outputs=outputs,
        classes=label.classes or [],
        label_scale=label.scale or 1.0,
        names_clients=train.clients is not None,
        held_out_fraction=fraction,
        integer_features=first.dtype.kind == "i",
    )
    writer.write(CLIENT_NAMES_FILE, [json.dumps(clients).encode()])
    writer.write(ENCODING_FILE, [Encoding(inputs=inputs, label=label).to_json()])
    writer.write(INFO_FILE, [info.to_json()])
    return info


def _hold_out(samples: Samples, data: Data, fraction: float, seed: int) -> tuple[Indices, Indices]:
    if len(samples) < 2:
        raise InputError(f"{data.source} has one row, too few to train and test on. Add rows.")
    groupings = [] if samples.clients is None else [samples.clients.codes]
    if data.task == "classification":
        groupings.append(class_names(samples).codes)
    return hold_out(len(samples), fraction, seed, groupings)


class _Writer:
    """Writes files durably, and fingerprints what it writes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.digest = hashlib.sha256()

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        with (self._folder / name).open("wb") as file:
            for chunk in chunks:
                file.write(chunk)
                self.digest.update(chunk)
            file.flush()
            os.fsync(file.fileno())

    def write_array(self, name: str, array: NDArray[Any]) -> None:
        self.write(name, _npy(array.__getitem__, np.arange(len(array))))


def _npy(take: Take, rows: Indices) -> Iterator[bytes]:
    """An .npy file, a few rows at a time. The header is spelt here, to keep fingerprints stable."""
    first = take(rows[:1])
    dtype = first.dtype.newbyteorder("<")
    fields = {"descr": dtype.str, "fortran_order": False, "shape": (len(rows), *first.shape[1:])}
    header = repr(fields).ljust(245).encode() + b"\n"  # With the ten bytes before it, 256.
    yield b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header
    step = max(_CHUNK_BYTES // first.nbytes, 1)
    for start in range(0, len(rows), step):
        yield take(rows[start : start + step]).astype(dtype, copy=False).tobytes()
