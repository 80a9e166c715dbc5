"""Tells a stuck consumer from an idle or a busy one."""

from dataclasses import dataclass

# Longer than the longest pause between Celery's attempts to reconnect, which is 32 s.
STUCK_SECONDS = 45


@dataclass(frozen=True)
class Sample:
    """`turns` and `received` count the event loop's ticks and the tasks that it has taken."""

    turns: int
    received: int
    free_cores: int
    queued: int | None
    """None while Redis is out of reach, which no restart of the worker would mend."""


class Health:
    def __init__(self, now: float) -> None:
        self._last = Sample(0, 0, 0, None)
        self._working_at = now

    def is_well(self, sample: Sample, now: float) -> bool:
        turning = sample.turns != self._last.turns
        deaf = bool(sample.queued and sample.free_cores) and sample.received == self._last.received
        if sample.queued is None or (turning and not deaf):
            self._working_at = now
        self._last = sample
        return now - self._working_at < STUCK_SECONDS
