"""A statement as a FOCUS 1.2 file, which FinOps tools read. A row is a line."""

import json
from collections.abc import Iterator, Sequence
from decimal import Decimal

from fedfare_billing.money import plain
from fedfare_billing.periods import month_of, utc
from fedfare_billing.reports.as_csv import as_text, csv_text
from fedfare_billing.reports.charges import Charge, Kind
from fedfare_billing.reports.statement import Statement, split

_COLUMNS = (
    *("BilledCost", "ContractedCost", "EffectiveCost", "ListCost", "ListUnitPrice"),
    *("PricingQuantity", "PricingUnit", "ConsumedQuantity", "ConsumedUnit"),
    *("ChargeDescription", "ChargePeriodStart", "ChargePeriodEnd"),
    *("BillingPeriodStart", "BillingPeriodEnd", "RegionId", "ResourceId"),
    *("ServiceCategory", "ServiceSubcategory", "ServiceName", "SubAccountId", "Tags"),
)
# Nobody invoices these amounts, and the issuer and provider must not read as AWS.
_CONSTANTS = {
    "BillingAccountId": "fedfare",
    "BillingAccountName": "Fedfare",
    "BillingCurrency": "USD",
    "ChargeCategory": "Usage",
    "ChargeClass": "",
    "ChargeFrequency": "Usage-Based",
    "InvoiceId": "",
    "InvoiceIssuerName": "Fedfare",
    "ProviderName": "Fedfare",
    "PublisherName": "Fedfare",
}
_PODS = ("Compute", "Containers", "Fedfare pods")
_STORE = ("Storage", "Object Storage", "Fedfare store")
_SERVICES: dict[Kind, tuple[str, str, str]] = {
    "CPU": _PODS,
    "Memory": _PODS,
    "GPU": _PODS,
    "Requests": _STORE,
    "Storage": _STORE,
    "Egress": ("Networking", "Network Connectivity", "Fedfare egress"),
    "Shared": ("Other", "Other (Other)", "Fedfare platform"),
}
# FOCUS calls 2³⁰ bytes a GiB.
_UNITS = {
    "vCPU-hour": "Core-Hours",
    "GPU-hour": "GPU-Hours",
    "GB-hour": "{gb}-Hours",
    "GB-month": "{gb}-Months",
    "GB": "{gb}",
    "request": "Requests",
    "USD": "Units",
}


def as_focus(statement: Statement) -> str:
    return csv_text((*_COLUMNS, *_CONSTANTS), _rows(statement))


def _rows(statement: Statement) -> Iterator[Sequence[str]]:
    constants = tuple(_CONSTANTS.values())
    for charges in split(statement.charges, lambda each: each.account.id).values():
        account = charges[0].account
        job = {"fedfare.dev/job": account.name} if account.name else {}
        tags = (account.labels or {}) | job
        whose = (as_text(account.namespace or "shared"), json.dumps(tags) if tags else "")
        path = "/".join(filter(None, (account.namespace or "shared", account.name, account.uid)))
        for charge in charges:
            cost, quantity, unit = _number(charge.cost), _number(charge.quantity), _unit(charge)
            month = month_of(charge.start)
            yield (
                *(cost, cost, cost, cost, _number(charge.unit_price)),
                *(quantity, unit, quantity, unit),
                _description(charge),
                *(utc(charge.start), utc(charge.end), utc(month.start), utc(month.end)),
                as_text(charge.terms.book.region),
                as_text(f"{path}/{charge.resource}" if charge.resource else path),
                *_SERVICES[charge.kind],
                *whose,
                *constants,
            )


def _description(charge: Charge) -> str:
    """In ASCII, which the validator demands."""
    text = f"{charge.item} ({charge.note})" if charge.note else charge.item
    return as_text(text.replace("† ", "").encode("ascii", "replace").decode())


def _number(amount: Decimal) -> str:
    """Always with a point, or a reader that guesses types takes a column for integers."""
    text = plain(amount)
    return text if "." in text else f"{text}.0"


def _unit(charge: Charge) -> str:
    gb = "GiB" if charge.terms.book.gb_bytes == 2**30 else "GB"
    return _UNITS.get(charge.unit, "Units").replace("{gb}", gb)
