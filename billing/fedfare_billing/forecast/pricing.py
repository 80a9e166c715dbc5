"""Prices what a fleet uses, through tiers that start again each month."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from fedfare_billing.bill import Line
from fedfare_billing.forecast import usage
from fedfare_billing.forecast.fleet import Fleet
from fedfare_billing.forecast.usage import Part, Period, Use
from fedfare_billing.money import total
from fedfare_billing.prices import Price, PriceBook
from fedfare_billing.prices.catalogue import HOUR

Lines = list[tuple[Part, Line]]


class Flat(NamedTuple):
    """A flat price. If the book has it, `use` replaces the lines of the parts that it covers."""

    use: Use
    covers: tuple[Part, ...]


@dataclass(frozen=True)
class Costs:
    period: Period
    training: Lines
    deployment: Lines
    centralized: Lines

    @property
    def federated(self) -> Decimal:
        return cost_of(self.training + self.deployment)


def cost_of(lines: Lines) -> Decimal:
    return total(line.cost for _, line in lines)


def by_part(lines: Lines) -> dict[Part, Decimal]:
    """The cost of each part, the largest first."""
    costs = {part: total(line.cost for of, line in lines if of == part) for part, _ in lines}
    return dict(sorted(costs.items(), key=lambda entry: -entry[1]))


def price_fleet(fleet: Fleet, book: PriceBook) -> Costs:
    period = Period.of(fleet, book.month_hours * HOUR)
    # Training and deployment are on one account and share its tiers, training first.
    account = _Account(book, period)
    return Costs(
        period,
        account.lines(usage.training(fleet, period), _federated_flats(fleet, period)),
        account.lines(usage.deployment(fleet), []),
        _Account(book, period).lines(
            usage.centralized(fleet, period), _centralized_flats(fleet, period)
        ),
    )


def _federated_flats(fleet: Fleet, period: Period) -> list[Flat]:
    month = Use(Part.ALWAYS, "All that runs all month", "flat-federated-month", period.seconds)
    days = Use(Part.TRAINING, "Days of training", "flat-training-day", fleet.training_seconds)
    models = Use(Part.MODELS, Part.MODELS, "flat-model-gb", fleet.downloads * fleet.download_size)
    return [
        Flat(month, (Part.ALWAYS, Part.STORAGE)),
        Flat(days, (Part.TRAINING, Part.CONTROL)),
        Flat(models, (Part.MODELS,)),
    ]


def _centralized_flats(fleet: Fleet, period: Period) -> list[Flat]:
    month = Use(Part.ALWAYS, "All servers", "flat-centralized-month", period.seconds)
    data = Use(Part.SYNC, Part.SYNC, "flat-sync-gb", usage.syncs(fleet, period) * fleet.sync_size)
    return [Flat(month, (Part.ALWAYS, Part.TRAINING, Part.STORAGE)), Flat(data, (Part.SYNC,))]


class _Account:
    """Remembers how far into its tiers each price is, in a whole month and in the last one.

    Use is spread evenly over the period, but deployment falls in the last month.
    """

    def __init__(self, book: PriceBook, period: Period) -> None:
        self._book = book
        self._months = period.months
        self._months_before_last = math.ceil(period.months) - 1
        self._used_monthly: dict[str, Fraction] = defaultdict(Fraction)
        self._used_last: dict[str, Fraction] = defaultdict(Fraction)

    def lines(self, uses: Iterable[Use], flats: list[Flat]) -> Lines:
        offered = [flat for flat in flats if flat.use.key in self._book.prices]
        covered = {part for flat in offered for part in flat.covers}
        lines = [line for flat in offered for line in self._priced(flat.use)]
        for use in uses:
            if use.part in covered:
                self._count(use)  # it still moves deployment up the tiers
            elif use.amount:
                lines += self._priced(use)
        return sorted(lines, key=lambda entry: list(Part).index(entry[0]))

    def _priced(self, use: Use) -> Iterator[tuple[Part, Line]]:
        price = self._book.instance(use.key).hour if use.instance else self._book.price(use.key)
        units = self._units_by_tier(use, price)
        for index, (tier, quantity) in enumerate(zip(price.tiers, units, strict=True)):
            if quantity:
                tier_name = price.tier_name(index) if any(units[1:]) else ""
                item = f"{use.item} ({tier_name})" if tier_name else str(use.item)
                yield use.part, Line.of(item, quantity, price.unit, tier.price, price.note)

    def _units_by_tier(self, use: Use, price: Price) -> list[Fraction]:
        if len(price.tiers) == 1:
            return [Fraction(use.amount, price.unit_size)]
        monthly, last = self._split(use)
        in_a_month = price.by_tier(monthly, after=self._used_monthly[use.key])
        in_the_last = price.by_tier(last, after=self._used_last[use.key])
        self._count(use)
        pairs = zip(in_a_month, in_the_last, strict=True)
        return [self._months_before_last * earlier + final for earlier, final in pairs]

    def _count(self, use: Use) -> None:
        monthly, last = self._split(use)
        self._used_monthly[use.key] += monthly
        self._used_last[use.key] += last

    def _split(self, use: Use) -> tuple[Fraction, Fraction]:
        """What falls in each month before the last, and in the last."""
        monthly = Fraction(0) if use.part == Part.DEPLOYMENT else use.amount / self._months
        return monthly, use.amount - monthly * self._months_before_last
