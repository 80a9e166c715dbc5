"""Every assumption of a forecast, as an exact value."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, NamedTuple, get_type_hints

from fedfare_billing.forecast.servers import Server
from fedfare_billing.periods import DAY
from fedfare_core.quantities import count_text, parse_count, parse_size, size_text


class Kind(NamedTuple):
    """How an assumption is read from the job's section, and shown."""

    read: Callable[[Any], Any]
    show: Callable[[Any], str]


SIZE = Kind(parse_size, size_text)

Size = Annotated[int, SIZE]
Count = Annotated[int, Kind(parse_count, count_text)]
Rate = Annotated[Fraction, Kind(lambda number: Fraction(str(number)), count_text)]
Choice = Annotated[str, Kind(str, str)]


@dataclass(frozen=True)
class Fleet:
    """The fields are those of the job's `forecast` section, which describes them."""

    model_size: Size
    download_size: Size
    update_size: Size
    rounds: Count
    rounds_per_day: Rate
    devices_per_round: Count
    lost_updates: Rate
    registered: Count
    population: Count
    check_in: Choice
    check_ins_per_day: Rate
    message_size: Size
    plan_size: Size
    trainings: Count
    rollout: Choice
    rollout_size: Size
    rollouts: Count
    sync_size: Size
    syncs_per_month: Rate
    label_size: Size
    disk_size: Size
    nat_traffic: Size
    dns_queries: Count
    servers: tuple[Server, ...]

    @property
    def training_seconds(self) -> Fraction:
        """Of all the trainings together."""
        return self.trainings * self.rounds / self.rounds_per_day * DAY

    @property
    def downloads(self) -> Fraction:
        """Enough devices are chosen to make up for lost updates, as far as there are enough."""
        chosen = min(self.devices_per_round / (1 - self.lost_updates), Fraction(self.registered))
        return self.trainings * self.rounds * chosen

    @property
    def updates(self) -> Fraction:
        return self.downloads * (1 - self.lost_updates)

    @property
    def check_ins(self) -> Fraction:
        """No device trains without one."""
        if self.check_in == "server":
            return self.downloads
        asked = self.registered * self.check_ins_per_day * self.training_seconds / DAY
        return max(asked, self.downloads)


KINDS: dict[str, Kind] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Fleet, include_extras=True).items()
    if name != "servers"
}
