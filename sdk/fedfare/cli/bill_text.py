"""A statement as text for a terminal."""

import textwrap
from collections.abc import Iterator, Sequence

from fedfare.cli.tables import printable, table
from fedfare_billing.money import dollars, grouped
from fedfare_billing.reports.charges import Charge
from fedfare_billing.reports.grouping import account_name
from fedfare_billing.reports.statement import Statement, costs_by_kind


def bill_text(statement: Statement, *, every_line: bool) -> str:
    heading = (f"{statement.title}: {statement.when}", f"Prices: {statement.books}")
    parts = ["\n".join(map(printable, heading))]
    if not statement.charges:
        parts.append("  Nothing was used.")
    elif statement.by is None or every_line:
        parts.append(_lines(statement))
    if statement.charges and statement.by is not None:
        parts.append(_groups(statement))
    if progress := statement.progress:
        parts.append(
            f"{dollars(progress.cost_per_round)} a round, over {progress.rounds:,} rounds."
        )
        if steps := progress.highlights():
            rows = [(f"{s.accuracy:.2%}", f"{s.round:,}", dollars(s.cost)) for s in steps]
            parts.append(table([("Accuracy", "Round", "Cost to reach it"), *rows], ">>>"))
    hint = ["Add --lines to see every line."] * bool(
        statement.by and statement.charges and not every_line
    )
    notes = [*(f"GAP: {gap}" for gap in statement.gaps), *statement.notes, *hint]
    parts.append("\n".join(textwrap.fill(printable(note), 100) for note in notes))
    return "\n\n".join(filter(None, parts))


def _lines(statement: Statement) -> str:
    rows: list[Sequence[str]] = [("Item", "Quantity", "", "Unit price", "Cost", "")]
    for account, own in sorted(statement.accounts, key=lambda each: account_name(each[0])):
        if statement.by is not None:
            rows.append((account_name(account), *[""] * 5))
        rows += _rows(own, "  " * (statement.by is not None))
    rows.append(("Total", "", "", "", dollars(statement.total), f"${grouped(statement.total)}"))
    return table(rows, "<><<><")


def _rows(charges: Sequence[Charge], indent: str) -> Iterator[Sequence[str]]:
    pod = ""
    for charge in charges:
        if charge.resource_id not in ("", pod):
            yield (f"{indent}Pod {charge.resource}", "", "", "", "", "")
        pod = charge.resource_id
        yield (
            f"{indent}{'  ' * bool(pod)}{charge.item}",
            grouped(charge.quantity),
            charge.unit,
            f"× ${grouped(charge.unit_price)}",
            dollars(charge.cost),
            charge.note,
        )


def _groups(statement: Statement) -> str:
    kinds = costs_by_kind(statement.charges)
    rows = [[statement.group_heading, *kinds, "Total"]]
    for name, cost, own in statement.groups:
        parts = costs_by_kind(own)
        cells = [dollars(parts[kind]) if kind in parts else "" for kind in kinds]
        rows.append([name, *cells, dollars(cost)])
    rows.append(["Total", *map(dollars, kinds.values()), dollars(statement.total)])
    return table(rows, "<" + ">" * (len(kinds) + 1))
