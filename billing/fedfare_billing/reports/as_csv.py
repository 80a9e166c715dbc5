"""A statement as CSV, a row a line. Whatever a user wrote stays text in a spreadsheet."""

from fedfare_billing.periods import utc
from fedfare_billing.reports.cells import number, text
from fedfare_billing.reports.grouping import grouping
from fedfare_billing.reports.statement import Statement

_HEADER = (
    "group,namespace,job,jobUid,pod,podUid,item,kind,start,end,"
    "quantity,unit,unitPrice,cost,currency,book,note"
)


def as_csv(statement: Statement) -> str:
    """A gap is a row with no cost, so that it is not lost on the way to a spreadsheet."""
    group_of = grouping(statement.by or "job")
    books = {id(terms): text(str(terms.book.used)) for terms in statement.terms}
    rows = [_HEADER]
    for account, charges in statement.accounts:
        whose = ",".join(
            map(text, (group_of(account), account.namespace, account.name, account.uid))
        )
        rows += [
            f"{whose},{text(c.resource)},{text(c.resource_id)},{text(c.item)},{c.kind},"
            f"{utc(c.start)},{utc(c.end)},{number(c.quantity)},{text(c.unit)},"
            f"{number(c.unit_price)},{number(c.cost)},USD,{books[id(c.terms)]},{text(c.note)}"
            for c in charges
        ]
    rows += [f",,,,,,Gap,,,,,,,,,,{text(gap)}" for gap in statement.gaps]
    return "\r\n".join([*rows, ""])
