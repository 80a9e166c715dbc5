"""The real devices as the round loop sees them: who is there, and what each round had of them."""

import random
from dataclasses import dataclass, field

from fedfare_aggregator.devices.desk import Desk
from fedfare_aggregator.devices.errands import Errand, Outcome
from fedfare_aggregator.devices.meter import Meter
from fedfare_aggregator.tally import Tally
from fedfare_core.outputs import DeviceCounts

_TICK_SECONDS = 0.2


def real_places(cohort: int, devices: int, population: int, fewest: int) -> int:
    """The real devices' share of a cohort: that of the population, and at least one."""
    return min(max(round(cohort * devices / population), fewest, 1), devices, cohort)


@dataclass
class RealTally:
    """Apart from the simulated clients', as a few of their failures end a job."""

    selected: int = 0
    reported: int = 0
    rejected: int = 0
    uploads: int = 0
    bytes_wasted: int = 0
    dropped: list[int] = field(default_factory=list)
    late: list[int] = field(default_factory=list)


class RealFleet:
    """Device n takes the place of client `simulated + n - 1`."""

    def __init__(self, desk: Desk, count: int, simulated: int, places: int) -> None:
        self.count, self.simulated, self.places = count, simulated, places
        self.board, self.tally = desk.board, RealTally()
        self._desk, self._metered = desk, Meter()
        self._opened_at = self._told_at = self.board.clock()
        # Not the job's seed, which would tell anyone whose updates a round holds.
        self._random = random.SystemRandom()
        self.board.withdraw()
        # Before the job knew its population, any token of its keyring was let in.
        for device in self.board.present():
            if device > count:
                self.board.leave(device)

    def client(self, device: int) -> int:
        return self.simulated + device - 1

    def device(self, client: int) -> int:
        return client - self.simulated + 1

    def gather(self, wanted: int, fewest: int) -> list[int]:
        """Those that are there, once they are `wanted`, or `fewest` with little hope of more."""
        board, enough_at = self.board, None
        patience = board.settings.selection_seconds or 0
        while (there := board.count_present()) < wanted:
            if there >= fewest:
                enough_at = enough_at or board.clock()
                hope_at = min(enough_at, max(board.joined_at, self._opened_at))
                if board.clock() - hope_at >= patience:
                    break
            self.next_outcome(f"Waiting for devices: {there:,} of {wanted:,} have checked in.")
        return board.present()

    def sample(self, devices: list[int], most: int) -> list[int]:
        return self._random.sample(devices, min(most, len(devices)))

    def next_outcome(self, waiting_for: str, seconds: float = _TICK_SECONDS) -> Outcome | None:
        """None after a short while. Raises PausedError."""
        if self.board.clock() - self._told_at >= _TICK_SECONDS:
            self._told_at = self.board.clock()
            self._desk.waiting(waiting_for)
        return self.board.next_outcome(min(seconds, _TICK_SECONDS))

    def count_loss(self, outcome: Outcome) -> None:
        """For an errand whose work is not used."""
        tally, errand = self.tally, outcome.errand
        tally.bytes_wasted += outcome.size + _downloaded(errand)
        if outcome.state == "rejected":
            tally.rejected += 1
        else:
            lost = tally.dropped if outcome.state == "dropped" else tally.late
            lost.append(self.client(errand.device))

    def end_round(self, tally: Tally) -> None:
        """Add the devices' part. All traffic since the last round counts as this one's."""
        own, now = self.tally, self._desk.meter.copy()
        used, self._metered, self.tally = now - self._metered, now, RealTally()
        for name, value in vars(own).items():
            setattr(tally, name, getattr(tally, name) + value)
        tally.check_ins += used.check_ins
        tally.trained_on += used.trained_on
        tally.bytes_down += used.bytes_out
        tally.bytes_up += used.bytes_in
        tally.devices = DeviceCounts(
            selected=own.selected,
            reported=own.reported,
            check_ins=used.check_ins,
            bytes_down=used.bytes_out,
            control_bytes_down=max(used.bytes_out - used.task_bytes_out, 0),
            bytes_up=used.bytes_in,
            refused=self._desk.new_refusals(),
        )


def _downloaded(errand: Errand) -> int:
    return errand.transfers["model"] * len(errand.model.body) if errand.model else 0
