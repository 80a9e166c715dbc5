"""CSV and TSV. The separator and the header are found from the content, not the file's name."""

import csv
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median_low

import numpy as np
import pyarrow as pa

from fedfare_core.data import limits
from fedfare_core.data.headers import matches, name_key
from fedfare_core.data.tables.table import Column, Table, named_columns
from fedfare_core.data.text import check_and_count_lines, lines
from fedfare_core.errors import InputError

_SEPARATORS = ",;\t|"
_STATED_SEPARATOR = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)
_SURVEYED_LINES = 200
_CELLS_AT_ONCE = 2**18


@dataclass(frozen=True)
class _Layout:
    separator: str
    header: list[str]
    header_end: int  # The lines up to the first row.
    evidence: tuple[bool, bool, float, int]


def read_delimited(file: Path, label: str | None) -> Table:
    layout = _find_layout(list(islice(lines(file), _SURVEYED_LINES)), label, file)
    width, line_count = len(layout.header), check_and_count_lines(file)
    limits.check_count(str(file), width, limits.MAX_TABLE_INPUTS, "columns")
    limits.check_count(str(file), line_count * width, limits.MAX_TABLE_CELLS, "cells")

    line_numbers, chunks = array("q"), []
    rows = _rows(file, layout)
    while some := list(islice(rows, _CELLS_AT_ONCE // width + 1)):
        line_numbers.extend(line for line, _ in some)
        chunks.append(pa.array([cell for _, cells in some for cell in cells], pa.large_string()))
    if not chunks:
        raise InputError(f"{file} has a header but no rows. Add the data.")
    cells = pa.concat_arrays(chunks)
    del chunks
    columns = [
        Column.of(name, cells.take(np.arange(position, len(cells), width)))
        for position, name in enumerate(layout.header)
    ]
    columns = named_columns(columns, str(file))
    if _ends_with_total(columns):
        raise InputError(
            f"{file}, line {line_numbers[-1]}: the row looks like a total, not a sample. Remove it."
        )
    return Table(
        str(file),
        columns,
        lambda row: f"line {line_numbers[row]}",
        usual_mark="." if layout.separator == "," else None,
    )


def _find_layout(start: list[str], label: str | None, file: Path) -> _Layout:
    stated = _STATED_SEPARATOR.fullmatch(start[0]) if start else None
    if stated:
        start = ["\n", *start[1:]]
    separators = stated[1] if stated else _SEPARATORS
    layouts = [layout for each in separators if (layout := _try_layout(start, each, label))]
    if not layouts:
        found = "no header with two columns or more" if "".join(start).strip() else "no rows"
        raise InputError(
            f"{file} has {found}. Save it as a table, with commas, semicolons or tabs between "
            "the columns."
        )
    return max(layouts, key=lambda layout: layout.evidence)


def _try_layout(start: list[str], separator: str, label: str | None) -> _Layout | None:
    """The header is the first line as full as the rows are, or the first that names the label."""
    reader = csv.reader(start, delimiter=separator, skipinitialspace=True)
    try:
        records = [(reader.line_num, row) for row in reader if "".join(row).strip()]
    except csv.Error:
        return None
    filled = [sum(bool(cell.strip()) for cell in row) for _, row in records]
    usual = median_low(filled[len(filled) // 2 :] or [0])
    full = [n for n, count in enumerate(filled) if count >= max(usual - 1, 2)]
    labelled = (n for n in full if label and matches(label, map(str.strip, records[n][1])))
    found = next(labelled, None)
    if found is None and not full:
        return None
    position = full[0] if found is None else found
    end, header = records[position]
    below = [len(row) == len(header) for _, row in records[position:]]
    evidence = (found is not None, len(below) > 1, sum(below) / len(records), -position)
    return _Layout(separator, [" ".join(name.split()) for name in header], end, evidence)


def _rows(file: Path, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """The line number and cells of each row, without empty rows, comments and repeated headers."""
    width = len(layout.header)
    named = max(number for number, name in enumerate(layout.header, start=1) if name)
    header_keys = [name_key(name) for name in layout.header[:named]]
    for line, cells in _records(islice(lines(file), layout.header_end, None), file, layout):
        if not "".join(cells).strip() or _is_comment(cells, named):
            continue
        if len(cells) < named or "".join(cells[width:]).strip():
            raise InputError(
                f"{file}, line {line}: the row has {len(cells)} cells, and the header {named}. "
                f"Correct or remove the row; put a value that holds {layout.separator!r} in quotes."
            )
        if not all(name_key(cell) == key for cell, key in zip(cells, header_keys, strict=False)):
            yield line, cells if len(cells) == width else (cells + [""] * width)[:width]


def _ends_with_total(columns: list[Column]) -> bool:
    first = next((column for column in columns if column.text(-1)), None)
    if first is None or not _TOTAL.fullmatch(first.text(-1)):
        return False
    return first.codes[-1] not in first.codes[:-1]  # Else it is a category like any other.


def _is_comment(cells: list[str], named: int) -> bool:
    return cells[0].startswith(("#", "```")) and (len(cells) < named or not "".join(cells[1:]))


def _records(text: Iterable[str], file: Path, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    # Strict, or a quote that is never closed would swallow the rows after it without a word.
    reader = csv.reader(text, delimiter=layout.separator, skipinitialspace=True, strict=True)
    line = layout.header_end + 1
    try:
        for cells in reader:
            yield line, cells
            line = layout.header_end + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file}, line {line}: a quoted value does not end properly ({error}). "
            'Close its quote, and write a quote inside it as "".'
        ) from None
