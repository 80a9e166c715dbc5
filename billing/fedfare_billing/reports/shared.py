"""Spreads the platform's own cost over those who used it. The grand total stays as it was."""

from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction

from fedfare_billing.money import rounded, total
from fedfare_billing.periods import Span, month_of
from fedfare_billing.reports.charges import Charge

_PLACES = 12


def spread(charges: Iterable[Charge]) -> list[Charge]:
    """A month in which nobody else cost anything keeps its shared lines."""
    months: defaultdict[Span, list[Charge]] = defaultdict(list)
    for charge in charges:
        months[month_of(charge.start)].append(charge)
    lines = [line for month in sorted(months) for line in _spread_month(months[month])]
    return sorted(lines, key=lambda line: line.account.id)


def _spread_month(charges: list[Charge]) -> list[Charge]:
    shared = [each for each in charges if not each.account.namespace]
    own = [each for each in charges if each.account.namespace]
    by_account: defaultdict[int, list[Charge]] = defaultdict(list)
    for charge in own:
        by_account[charge.account.id].append(charge)
    costs = {id: total(each.cost for each in lines) for id, lines in by_account.items()}
    pool, everyone = total(each.cost for each in shared), total(costs.values())
    if not pool or not everyone:
        return charges
    ratio = Fraction(pool) / Fraction(everyone)
    parts = {id: rounded(ratio * Fraction(cost), _PLACES) for id, cost in costs.items() if cost}
    largest = max(costs, key=costs.__getitem__)
    parts[largest] = total([parts[largest], pool, total(parts.values()).copy_negate()])
    start, end = min(each.start for each in shared), max(each.end for each in shared)
    return own + [
        Charge(
            account=by_account[id][0].account,
            terms=shared[0].terms,
            kind="Shared",
            item="Share of the platform",
            start=start,
            end=end,
            quantity=part,
            unit="USD",
            unit_price=Decimal(1),
            cost=part,
            note=f"{costs[id] / everyone:.4%} of the shared cost",
        )
        for id, part in parts.items()
    ]
