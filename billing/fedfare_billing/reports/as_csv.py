"""A statement as CSV, a row a line. Whatever a user wrote stays text in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from fedfare_billing.money import plain
from fedfare_billing.periods import utc
from fedfare_billing.reports.statement import Statement

_COLUMNS = (
    *("group", "namespace", "job", "jobUid", "pod", "podUid", "item", "kind", "start", "end"),
    *("quantity", "unit", "unitPrice", "cost", "currency", "book", "note"),
)
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")
# Labels such as 0042, 1e5, 12-25 and dec-25, which would turn into numbers and dates.
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_NOT_TEXT = re.compile(f"true|false|[0-9][-0-9.:/e]*|({_MONTHS})[a-z]*-?[0-9]+", re.I)


def as_csv(statement: Statement) -> str:
    """A gap is a row with no cost, so that it is not lost on the way to a spreadsheet."""
    gaps = ({"item": "Gap", "note": as_text(gap)} for gap in statement.gaps)
    gap_rows = [[gap.get(column, "") for column in _COLUMNS] for gap in gaps]
    return csv_text(_COLUMNS, _rows(statement), gap_rows)


@lru_cache(maxsize=1024)
def as_text(cell: str) -> str:
    """With an apostrophe first, if a spreadsheet would run the cell or take it for a value."""
    risky = cell.lstrip().startswith(_FORMULA_STARTS) or cell.startswith(("\t", "\r", "\n"))
    return f"'{cell}" if risky or _NOT_TEXT.fullmatch(cell) else cell


def csv_text(header: Sequence[str], *parts: Iterable[Sequence[str]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    for rows in parts:
        writer.writerows(rows)
    return text.getvalue()


def _rows(statement: Statement) -> Iterator[Sequence[str]]:
    books = {id(terms): as_text(str(terms.book.used)) for terms in statement.terms}
    for group, _, charges in statement.groups:
        for charge in charges:
            account = charge.account
            yield (
                as_text(group),
                as_text(account.namespace),
                as_text(account.name),
                as_text(account.uid),
                as_text(charge.resource),
                as_text(charge.resource_id),
                as_text(charge.item),
                charge.kind,
                utc(charge.start),
                utc(charge.end),
                plain(charge.quantity),
                as_text(charge.unit),
                plain(charge.unit_price),
                plain(charge.cost),
                "USD",
                books[id(charge.terms)],
                as_text(charge.note),
            )
