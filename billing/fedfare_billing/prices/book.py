"""A price book, which turns usage into lines of a bill.

Usage is exact and in base units: seconds, bytes, byte-seconds or requests. Each price knows the
size of its own unit, so one that a book takes from its base keeps the base's GB.
"""

from decimal import Decimal
from fractions import Fraction

from fedfare_billing.bill import Line, PricesUsed
from fedfare_billing.money import Amount
from fedfare_core.documents import Document, Record
from fedfare_core.errors import InputError, did_you_mean

Usage = int | Fraction


class Tier(Record):
    """The price of one unit, up to and including `up_to` units a month. The last has no end."""

    up_to: int | None = None
    price: Amount


class Price(Record):
    unit: str
    unit_size: int
    tiers: list[Tier]
    note: str = ""

    @property
    def first(self) -> Decimal:
        """The price of one unit in the first tier."""
        return self.tiers[0].price

    def line(self, item: str, usage: Usage) -> Line:
        """All of the usage at the first tier, as on a job's bill: tiers belong to an account."""
        return Line.of(item, Fraction(usage, self.unit_size), self.unit, self.first, self.note)

    def by_tier(self, usage: Usage, *, after: Usage = 0) -> list[Fraction]:
        """The units that fall in each tier, in a month that has already used `after`."""
        start, end = Fraction(after, self.unit_size), Fraction(after + usage, self.unit_size)
        units = []
        for tier in self.tiers:
            reached = end if tier.up_to is None else max(start, min(end, Fraction(tier.up_to)))
            units.append(reached - start)
            start = reached
        return units

    def tier_name(self, index: int) -> str:
        """Such as `first 10,240 GB`, `10,240 to 51,200 GB` or `over 153,600 GB`."""
        end = self.tiers[index].up_to
        if index == 0:
            return "" if end is None else f"first {end:,} {self.unit}"
        start = self.tiers[index - 1].up_to
        return f"over {start:,} {self.unit}" if end is None else f"{start:,} to {end:,} {self.unit}"


class Instance(Record):
    """An EC2 instance type, on demand."""

    vcpu: Amount
    memory_gib: Amount
    gpus: int
    hour: Price


class PriceBook(Document):
    """Complete in itself: `to_json` and `from_json` keep a closed bill's prices."""

    name: str
    date: str
    region: str
    source: str
    fitted: bool
    gb_bytes: int
    month_hours: int
    prices: dict[str, Price]
    instances: dict[str, Instance]

    @property
    def used(self) -> PricesUsed:
        return PricesUsed(book=self.name, date=self.date, fitted=self.fitted)

    def price(self, key: str) -> Price:
        """The price of an item of the catalogue."""
        if key not in self.prices:
            raise InputError(
                f"The price book {self.name} has no price for {key}. Add it under prices, "
                "or add `base: us-east-1` to take what is missing from there."
            )
        return self.prices[key]

    def instance(self, name: str) -> Instance:
        if name not in self.instances:
            known = did_you_mean(name, self.instances) if self.instances else "It has none."
            raise InputError(
                f"The price book {self.name} has no instance type {name!r}. {known} "
                "A book of your own can add it under instances."
            )
        return self.instances[name]
