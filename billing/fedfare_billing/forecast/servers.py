"""The list of servers: the built-in one, with a user's changes."""

from collections.abc import Mapping
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from fedfare_core.errors import InputError, did_you_mean
from fedfare_core.quantities import count_text, parse_count, parse_number
from fedfare_core.spec.yaml_text import read_yaml

_NEW_ROLE = {"count": 1, "days": "all", "side": "both"}


class Server(NamedTuple):
    """`days` is `all`, `training`, or the days that they run for each training."""

    role: str
    type: str
    instances: int
    days: str | Fraction
    side: str

    def __str__(self) -> str:
        words = {"all": "all month", "training": "while training"}
        when = words[self.days] if isinstance(self.days, str) else f"{count_text(self.days)} d"
        return f"{self.instances} × {self.type}, {when}, {self.side}"


def servers_with(changes: Mapping[str, Mapping[str, Any]]) -> tuple[Server, ...]:
    built_in = _built_in()
    return tuple(
        _server(role, {**built_in.get(role, _NEW_ROLE), **changes.get(role, {})})
        for role in {**built_in, **changes}
    )


def _server(role: str, fields: Mapping[str, Any]) -> Server:
    if "type" not in fields:
        raise InputError(
            f"servers: there is no role {role!r}. {did_you_mean(role, _built_in())} "
            "To add a role, give its type."
        )
    days = fields["days"]
    if days == "training" and fields["side"] != "federated":
        raise InputError(
            f"servers.{role}: only federated servers can run while training. "
            "Set its side to federated, or give a number of days."
        )
    days = days if days in ("all", "training") else parse_number(days)
    return Server(role, fields["type"], parse_count(fields["count"]), days, fields["side"])


@cache
def _built_in() -> dict[str, dict[str, Any]]:
    return dict(read_yaml(Path(__file__).with_name("servers.yaml"))[0].value)
