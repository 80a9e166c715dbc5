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
from fedfare_billing.periods import HOUR
from fedfare_billing.prices import Price, PriceBook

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
    months = _months(period.months, fleet.rollouts)
    # Training and deployment are on one account and share its tiers, training first.
    account = _Account(book, months)
    return Costs(
        period,
        account.lines(usage.training(fleet, period), _federated_flats(fleet, period)),
        account.lines(usage.deployment(fleet), []),
        _Account(book, months).lines(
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


class _Months(NamedTuple):
    """Months that are alike, with the share of steady use and of the rollouts in each of them."""

    number: int
    steady: Fraction
    rollouts: Fraction

    def share(self, use: Use) -> Fraction:
        return use.amount * (self.rollouts if use.part == Part.DEPLOYMENT else self.steady)


def _months(length: Fraction, rollouts: int) -> list[_Months]:
    """Rollouts are evenly spaced, the last at the end. So some months have one more than others."""
    whole = math.ceil(length) - 1
    early = math.floor(rollouts * whole / length)
    each, fuller = divmod(early, whole or 1)
    one = Fraction(1, rollouts or 1)
    months = [
        _Months(fuller, 1 / length, (each + 1) * one),
        _Months(whole - fuller, 1 / length, each * one),
        _Months(1, 1 - whole / length, (rollouts - early) * one),
    ]
    return [alike for alike in months if alike.number]


class _Account:
    """Remembers how far into its tiers each price is, in each kind of month."""

    def __init__(self, book: PriceBook, months: list[_Months]) -> None:
        self._book, self._months = book, months
        self._used: dict[str, list[Fraction]] = defaultdict(lambda: [Fraction(0)] * len(months))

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
        by_month = [
            [months.number * units for units in price.by_tier(months.share(use), after=used)]
            for months, used in zip(self._months, self._used[use.key], strict=True)
        ]
        self._count(use)
        return [sum(tier, Fraction(0)) for tier in zip(*by_month, strict=True)]

    def _count(self, use: Use) -> None:
        for index, months in enumerate(self._months):
            self._used[use.key][index] += months.share(use)
