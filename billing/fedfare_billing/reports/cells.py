"""Cells of CSV. Rows are joined by hand, since the `csv` module takes seconds over a month."""

import re
from decimal import Decimal
from functools import lru_cache

_FORMULA = r"\s*[-=+@＝＋－＠]|[\t\r\n]"
# Labels such as 0042, 1e5, 12-25 and dec-25, which would turn into numbers and dates.
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_VALUE = rf"(true|false|[0-9][-0-9.:/e]*|({_MONTHS})[a-z]*-?[0-9]+)\Z"
_NOT_TEXT = re.compile(f"{_FORMULA}|{_VALUE}", re.IGNORECASE)


@lru_cache(maxsize=65536)
def text(cell: str) -> str:
    """With an apostrophe first, if a spreadsheet would run the cell or take it for a value."""
    if _NOT_TEXT.match(cell):
        cell = f"'{cell}"
    if "," in cell or ";" in cell or '"' in cell or not cell.isprintable():
        return '"' + cell.replace('"', '""') + '"'
    return cell


def number(amount: Decimal) -> str:
    """What `money.plain` gives, by a shorter way."""
    digits = str(amount)
    if "E" in digits:
        digits = f"{amount:f}"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits
