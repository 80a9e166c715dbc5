"""Tells a stuck consumer from an idle or a busy one."""

from dataclasses import dataclass

# Well over the longest pause between Celery's attempts to reconnect, which is 32 s.
STUCK_SECONDS = 75


@dataclass(frozen=True)
class Sample:
    """`turns` and `received` count the event loop's ticks and the tasks that it has taken."""

    turns: int
    received: int
    free_cores: int
    queued: int | None
    """None while Redis is out of reach, which no restart of the worker would mend."""


class Health:
    """One thread notes samples, and any may ask."""

    def __init__(self, now: float) -> None:
        self._last = Sample(0, 0, 0, None)
        self._working_at = now

    def note(self, sample: Sample, now: float) -> None:
        turning = sample.turns != self._last.turns
        deaf = bool(sample.queued and sample.free_cores) and sample.received == self._last.received
        if sample.queued is None or (turning and not deaf):
            self._working_at = now
        self._last = sample

    def is_well(self, now: float) -> bool:
        return now - self._working_at < STUCK_SECONDS
