"""Spans of UTC time, in whole seconds since the epoch. An end is never part of its span."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache
from time import gmtime, strftime
from typing import NamedTuple

from fedfare_core.errors import InputError

MINUTE = 60
HOUR = 3600
DAY = 24 * HOUR


class Span(NamedTuple):
    start: int
    end: int

    def __str__(self) -> str:
        return f"{utc(self.start)} to {utc(self.end)}"


ALWAYS = Span(0, int(datetime(9000, 1, 1, tzinfo=UTC).timestamp()))


@lru_cache(maxsize=256)
def utc(time: int) -> str:
    """Such as 2026-12-01T08:30:00Z."""
    return strftime("%Y-%m-%dT%H:%M:%SZ", gmtime(time))


def seconds(timestamp: str) -> int:
    """The second in which an RFC 3339 time falls."""
    return int(datetime.fromisoformat(timestamp).timestamp())


def month_of(time: int) -> Span:
    return _month_of_day(time // DAY)


def by_month(start: int, end: int) -> Iterator[Span]:
    """The span, cut where a month ends."""
    while start < end:
        cut = min(end, month_of(start).end)
        yield Span(start, cut)
        start = cut


def read_window(month: str | None, since: str | None, until: str | None) -> Span | None:
    """The window that the options `--month`, `--from` and `--to` give, if any."""
    if month is not None:
        if since is not None or until is not None:
            raise InputError("Give either --month, or --from and --to.")
        return _read_month(month)
    if since is None and until is None:
        return None
    start = ALWAYS.start if since is None else _read_time("--from", since)
    end = ALWAYS.end if until is None else _read_time("--to", until)
    if start >= end:
        raise InputError(
            f"--to ({utc(end)}) is not after --from ({utc(start)}). "
            "The end is left out of the window: for one day, give the next day as --to."
        )
    return Span(start, end)


def _read_month(text: str) -> Span:
    match = re.fullmatch(r"([0-9]{4})[-/]([0-9]{1,2})", text.strip())
    if not match:
        raise InputError(f"--month: {text[:40]!r} is not a month. Write it as 2026-12.")
    if not 1 <= int(match[2]) <= 12:
        raise InputError(f"--month: {text!r} has no month {int(match[2])}. Use 01 to 12.")
    return month_of(_read_time("--month", f"{match[1]}-{match[2]:0>2}-01"))


def _read_time(option: str, text: str) -> int:
    tidy = re.sub(r"\s*(UTC|Z)$", "Z", text.strip().upper())
    date = re.fullmatch(r"([0-9]{4})[-/]([0-9]{1,2})[-/]([0-9]{1,2})(?:Z|([T ].*))?", tidy)
    form = "Write it as 2026-12-01 or 2026-12-01T08:30:00Z."
    if not date:
        raise InputError(f"{option}: {text[:40]!r} is not a date with its year first. {form}")
    try:
        moment = datetime.fromisoformat(f"{date[1]}-{date[2]:0>2}-{date[3]:0>2}{date[4] or ''}")
    except ValueError as error:
        cause = "its time cannot be read" if "isoformat" in str(error) else error
        raise InputError(f"{option}: {text[:40]!r} is not a date: {cause}. {form}") from None
    if not 1971 <= moment.year < 9000:
        raise InputError(f"{option}: the year {moment.year} is not from 1971 to 8999.")
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())


@lru_cache(maxsize=4096)
def _month_of_day(day: int) -> Span:
    first = datetime.fromtimestamp(day * DAY, UTC).replace(day=1)
    following = first.replace(year=first.year + first.month // 12, month=first.month % 12 + 1)
    return Span(int(first.timestamp()), int(following.timestamp()))
