"""A file that names each row's client, one id a line."""

from pathlib import Path

from fedfare_core.data.samples import Names
from fedfare_core.data.text import check_and_count_lines, lines
from fedfare_core.errors import InputError


def read_client_ids(file: Path, rows: int, source: str) -> Names:
    check_and_count_lines(file)
    cells = (line.strip().rstrip(",;").strip().strip('"') for line in lines(file))
    ids = [cell for cell in cells if cell]
    if len(ids) > rows:
        ids = [cell for cell in ids if not cell.startswith("#")]
    if len(ids) == rows + 1 and _is_header(ids[0], ids[1:]):
        del ids[0]
    if len(ids) != rows:
        raise InputError(
            f"data.client: {file} has {len(ids):,} ids, and {source} has {rows:,} rows outside "
            "any test part of its own. Give one id a line, for each of those rows in turn."
        )
    return Names.of(ids)


def _is_header(first: str, others: list[str]) -> bool:
    """A word that no row repeats. Any other extra line would give rows to the wrong clients."""
    return first not in others and not any(character.isdigit() for character in first)
