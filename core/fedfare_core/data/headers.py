"""Column names. Letter case, spaces, hyphens and underscores don't count unless they must."""

import re
from collections.abc import Iterable
from typing import TypeVar

from fedfare_core.data.text import tidy
from fedfare_core.errors import InputError, did_you_mean

T = TypeVar("T")

_GAPS = re.compile(r"[\s_-]+")


def name_key(name: str) -> str:
    """What two spellings of a column's name share."""
    return _GAPS.sub("", tidy(name)).casefold()


def matches(name: str, names: Iterable[str]) -> list[str]:
    """The name itself if it is there, else its other spellings."""
    names = list(names)
    return [name] if name in names else [n for n in names if name_key(n) == name_key(name)]


def find_name(name: str, names: list[str], field: str, origin: str) -> str:
    found = matches(name, names)
    if not found:
        raise InputError(f"{field}: {origin} has no column {name!r}. {did_you_mean(name, names)}")
    if len(found) > 1:
        raise InputError(
            f"{field}: {name!r} could be {found[0]!r} or {found[1]!r} in {origin}. "
            "Spell it as the header does."
        )
    return found[0]


def declared_for(name: str, declared: dict[str, T] | None) -> T | None:
    found = matches(name, declared or {})
    return declared[found[0]] if declared and found else None
