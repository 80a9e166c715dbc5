"""Reads a user's table of devices. Client k is row k; a short table repeats."""

import math
from pathlib import Path

import numpy as np

from fedfare_core.data.headers import name_key
from fedfare_core.errors import InputError, did_you_mean
from fedfare_core.tensors import Array

Trace = dict[str, Array]
"""Columns by their proper names. An empty cell is NaN."""

_RANGES = {
    "speed": (1e-6, math.inf, "above 0"),
    "bandwidth": (1e-6, math.inf, "above 0"),
    "startHour": (0, 24, "from 0 to 24"),
    "availability": (0, 1, "from 0 to 1"),
    "dropout": (0, 1, "from 0 to 1"),
    "lifetimeHours": (0, math.inf, "0 or more"),
}
_ROW_NAMES = ("id", "client", "device", "name")


def read_trace(file: Path) -> Trace:
    from fedfare_core.data.tables.delimited import read_delimited
    from fedfare_core.data.tables.numbers import Numbers

    if not file.is_file():
        raise InputError(f"simulation.trace: {file} is a folder. Name a CSV file.")
    table = read_delimited(file, None)
    numbers, trace = Numbers(table), Trace()
    proper_names = {name_key(name): name for name in _RANGES}
    for column in table.columns:
        if name_key(column.name) in _ROW_NAMES:
            _check_order([column.text(row) for row in range(len(column.codes))], file)
            continue
        name = proper_names.get(name_key(column.name))
        if name is None or name in trace:
            mend = "Keep one." if name else did_you_mean(column.name, _RANGES)
            kind = "a second" if name else "an unknown"
            raise InputError(f"simulation.trace: {file} has {kind} column {column.name!r}. {mend}")
        values = numbers.of(column, "Correct or empty it.")[column.codes]
        low, high, expected = _RANGES[name]
        if len(wrong := np.flatnonzero((values < low) | (values > high))):
            row = int(wrong[0])
            raise InputError(
                f"{table.place(column, row)}: {column.text(row)} should be {expected}."
            )
        trace[name] = values
    if not trace:
        raise InputError(f"simulation.trace: {file} needs one of the columns {', '.join(_RANGES)}.")
    return trace


def _check_order(names: list[str], file: Path) -> None:
    if all(name.isdecimal() for name in names) and names != sorted(names, key=float):
        raise InputError(
            f"simulation.trace: the rows of {file} are numbered, but not in order. Client k is "
            "row k, so sort them."
        )
