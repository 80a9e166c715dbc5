"""Exact decimal arithmetic, and how amounts are written."""

from collections.abc import Iterable
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import reduce
from typing import Annotated

from pydantic import PlainSerializer

QUANTITY_PLACES = 9
"""Fine enough that one byte in a GB, or one second of a core, is not rounded away."""

# Python's default of 28 digits would round a large quantity times a small price.
_EXACT = Context(prec=200)


def plain(amount: Decimal) -> str:
    """Every digit, with no exponent and no trailing zero: `0.0000004`, `1200`."""
    return f"{amount.normalize(_EXACT):f}"


Amount = Annotated[Decimal, PlainSerializer(plain, return_type=str, when_used="json")]
"""A Decimal that is a plain decimal string in JSON."""


def rounded(quantity: int | Fraction | Decimal, places: int = QUANTITY_PLACES) -> Decimal:
    """The nearest decimal of this many places; a tie goes to the even one."""
    return Decimal(round(Fraction(quantity) * 10**places)).scaleb(-places, _EXACT)


def times(quantity: Decimal, price: Decimal) -> Decimal:
    return _EXACT.multiply(quantity, price)


def total(amounts: Iterable[Decimal]) -> Decimal:
    return reduce(_EXACT.add, amounts, Decimal(0))


def dollars(amount: Decimal) -> str:
    """For display: cents, or two significant digits of what is less than ten cents."""
    places = max(2, 1 - amount.adjusted()) if amount else 2
    size = amount.copy_abs().quantize(Decimal(1).scaleb(-places), ROUND_HALF_UP, _EXACT)
    whole, _, decimals = f"{size:,f}".partition(".")
    return f"{'−' if amount < 0 else ''}${whole}.{decimals.rstrip('0'):0<2}"


def exact_dollars(amount: Decimal) -> str:
    """For display of a unit price: every digit, and at least the cents."""
    whole, _, decimals = grouped(amount).partition(".")
    return f"${whole}.{decimals:0<2}"


def grouped(amount: Decimal) -> str:
    """For display: every digit, with thousands apart."""
    return f"{amount.normalize(_EXACT):,f}"
