"""A statement as JSON: a `bill.json`, with the whose and when of each line."""

from typing import Any

from pydantic_core import to_json

from fedfare_billing.money import plain
from fedfare_billing.periods import utc
from fedfare_billing.reports.charges import Charge
from fedfare_billing.reports.statement import Statement

GAP_NOTE = "Gap: "
"""Gaps are among the notes too, for readers that know only notes."""


def as_json(statement: Statement) -> bytes:
    period = statement.period
    document: dict[str, Any] = {
        "formatVersion": 1,
        "title": statement.title,
        "currency": "USD",
        "total": plain(statement.total),
        "prices": statement.terms[-1].book.used,
        "start": period and utc(period.start),
        "end": period and utc(period.end),
    }
    if statement.progress:
        document |= statement.progress.model_dump(mode="json")
    if statement.by:
        document["by"] = statement.by
        document["groups"] = [
            {"name": name, "total": plain(cost)} for name, cost, _ in statement.groups
        ]
    books = {id(terms): str(terms.book.used) for terms in statement.terms}
    document |= {
        "notes": [*(GAP_NOTE + gap for gap in statement.gaps), *statement.notes],
        "gaps": statement.gaps,
        "lines": [_line(charge, books[id(charge.terms)]) for charge in statement.charges],
    }
    return to_json(document, indent=2) + b"\n"


def _line(charge: Charge, book: str) -> dict[str, Any]:
    account = charge.account
    return {
        "item": f"{charge.item} ({charge.resource})" if charge.resource else charge.item,
        "quantity": plain(charge.quantity),
        "unit": charge.unit,
        "unitPrice": plain(charge.unit_price),
        "cost": plain(charge.cost),
        "note": charge.note,
        "kind": charge.kind,
        "repeated": charge.repeated,
        "namespace": account.namespace,
        "job": account.name,
        "jobUid": account.uid,
        "pod": charge.resource,
        "podUid": charge.resource_id,
        "start": utc(charge.start),
        "end": utc(charge.end),
        "book": book,
    }
