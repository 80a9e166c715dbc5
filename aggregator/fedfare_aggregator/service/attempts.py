"""Decides which tasks to send, which attempts are lost, and which answer counts. No I/O."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from fedfare_core.errors import FedfareError


class GaveUpError(FedfareError):
    """A task failed so often that another attempt is pointless."""


@dataclass
class _Attempt:
    index: int
    place: int
    """How many were sent before it."""
    sent_at: float
    lease: bytes | None = None
    silent_checks: int = 0


class Attempts:
    """The attempts at one batch of tasks, which are known by their index.

    An attempt is lost after `patience` checks in a row with no sign of it. No clock is involved,
    so a shard may take any time, and so may an outage during which nothing can be checked.
    """

    def __init__(self, tasks: int, *, patience: int, most_failures: int) -> None:
        self._patience, self._most_failures = patience, most_failures
        self._unsent = dict.fromkeys(range(tasks))
        self._postponed: list[int] = []
        self._unanswered = set(range(tasks))
        self._open: dict[str, _Attempt] = {}
        self._given_up: dict[str, int] = {}
        self._failures: Counter[int] = Counter()
        self._sent = 0

    @property
    def finished(self) -> bool:
        return not self._unanswered

    def unsent(self) -> list[int]:
        return list(self._unsent)

    def open(self) -> list[str]:
        return list(self._open)

    def any_held(self) -> bool:
        return any(each.lease and each.silent_checks < 3 for each in self._open.values())

    def sent(self, attempt: str, index: int, now: float) -> None:
        del self._unsent[index]
        self._open[attempt] = _Attempt(index, self._sent, now)
        self._sent += 1

    def answered(self, attempt: str) -> int | None:
        """The task's index if this is its first reply, even from an attempt that seemed lost."""
        own = self._open.pop(attempt, None)
        index = own.index if own else self._given_up.get(attempt)
        if index is None or index not in self._unanswered:
            return None
        self._unanswered.remove(index)
        self._unsent.pop(index, None)
        if not own:
            self._open = {name: each for name, each in self._open.items() if each.index != index}
        return index

    def failed(self, attempt: str, cause: str, now: float, *, counts: bool = True) -> float:
        """Send the task again after the next check. Returns the seconds that the attempt took."""
        own = self._open.pop(attempt)
        self._given_up[attempt] = own.index
        self._postponed.append(own.index)
        self._failures[own.index] += counts
        if self._failures[own.index] >= self._most_failures:
            raise GaveUpError(f"A task failed {self._most_failures} times. The last time: {cause}")
        return now - own.sent_at

    def check(self, leases: Mapping[str, bytes], queued: int, now: float) -> list[float]:
        """Look for signs of each open attempt. Returns the seconds that each lost one took."""
        lost = []
        for name, attempt in list(self._open.items()):
            lease = leases.get(name, attempt.lease)
            # Workers take the oldest order first, so those in the queue are the last ones sent.
            is_queued = lease is None and attempt.place >= self._sent - queued
            alive = is_queued or lease != attempt.lease
            attempt.lease = lease
            attempt.silent_checks = 0 if alive else attempt.silent_checks + 1
            if attempt.silent_checks >= self._patience:
                lost.append(self.failed(name, "its worker died or stopped answering.", now))
        self._unsent |= dict.fromkeys(i for i in self._postponed if i in self._unanswered)
        self._postponed.clear()
        return lost
