"""Reads options such as `--model-size 500KB`, on top of a job's `forecast` section."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic.alias_generators import to_camel, to_snake

from fedfare_core.errors import InputError, did_you_mean
from fedfare_core.quantities import parse_number
from fedfare_core.spec.explain import explain
from fedfare_core.spec.forecast import Forecast

MAX_VARIED = 50

_NUMBERS = (
    "target_accuracy",
    "rounds_per_day",
    "lost_updates",
    "check_ins_per_day",
    "syncs_per_month",
)
_CHOICES = ("check_in", "rollout")


def option_name(name: str) -> str:
    """`model-size` for `model_size`, and `servers.portal.count` as it is."""
    return name if "." in name else name.replace("_", "-")


def with_options(section: Forecast, options: Mapping[str, Any], flag: str = "--") -> Forecast:
    """Options are named as fields, or `servers.ROLE.FIELD`. `flag` starts their name in errors."""
    fields = section.model_dump(exclude_none=True)
    for name, value in options.items():
        if name.startswith("servers."):
            role, _, field = name.removeprefix("servers.").rpartition(".")
            fields.setdefault("servers", {}).setdefault(role, {})[field] = value
        else:
            try:
                fields[to_camel(name)] = _typed(name, value)
            except ValueError as error:
                raise InputError(f"{flag}{option_name(name)}: {error}.") from None
    try:
        return Forecast.model_validate(fields)
    except ValidationError as error:
        path, cause = explain(error, Forecast)
        if not path:
            raise InputError(f"{cause[0].upper()}{cause[1:]}") from None
        if path[0] == "servers" and cause.startswith("there is no such field"):
            cause = "there is no such field. Choose from: type, count, days, side."
        name = ".".join([to_snake(str(path[0])), *map(str, path[1:])])
        option = f"{flag}{option_name(name)}".replace("--servers.", "--servers ")
        raise InputError(f"{option}: {cause}") from None


def _typed(name: str, value: Any) -> Any:
    if name in _CHOICES:
        return str(value).strip().lower()
    if name not in _NUMBERS or not isinstance(value, str):
        return value
    text = value.strip()
    number = parse_number(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    return int(number) if number.denominator == 1 else float(number)


def parse_vary(text: str) -> tuple[str, list[str]]:
    """The field and the values of `model-size=15KB,500KB,1MB`."""
    name, _, listed = (part.strip() for part in text.partition("="))
    name = name.lstrip("-")
    if not re.fullmatch(r"servers\..+\..+", name):
        name = to_snake(name)
        known = [field for field in Forecast.model_fields if field not in ("servers", "vary")]
        if name not in known:
            suggestion = did_you_mean(option_name(name), map(option_name, known))
            raise InputError(f"vary: {name[:60]!r} is not an input. {suggestion}")
    # Where values are set apart in another way, a bare comma marks thousands.
    spaced = r",(?![0-9]{2})|(?<![0-9]),"
    separator = ";" if ";" in listed else spaced if re.search(r",\s", listed) else ","
    values = [value.strip() for value in re.split(separator, listed) if value.strip()]
    if not 0 < len(values) <= MAX_VARIED:
        raise InputError(
            f"vary {option_name(name)}: give 1 to {MAX_VARIED} values, "
            "as in model-size=15KB,500KB,1MB."
        )
    if any(re.match(r"0[0-9]{2}", value) for value in values):
        raise InputError(
            f"vary {option_name(name)}: cannot tell which commas mark thousands. "
            "Write 12M or 12000000, or put a semicolon between values."
        )
    return name, values
