"""Performs tasks on the job's Celery workers. Celery delivers, and this decides."""

import logging
import math
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count

from fedfare_aggregator.service.attempts import Attempts
from fedfare_aggregator.service.monitor import Monitor
from fedfare_aggregator.service.shutdown import Shutdown
from fedfare_core.cluster.broker import Broker, BrokerError
from fedfare_core.cluster.messages import Answer, Failure, Order
from fedfare_core.store import MissingKeyError
from fedfare_core.tasks import Reply, Task

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1.0
# Workers renew a lease every second. A needless retry costs only its time, so this can be short.
_SILENT_CHECKS = 10
_WAIT_WORTH_TELLING_SECONDS = 3


class CeleryWorkers:
    """`on_lost` hears the seconds that each abandoned attempt took."""

    def __init__(
        self,
        broker: Broker,
        dataset: str,
        most_failures: int,
        monitor: Monitor,
        shutdown: Shutdown,
        on_lost: Callable[[float], None],
    ) -> None:
        self._broker, self._dataset, self._most_failures = broker, dataset, most_failures
        self._monitor, self._shutdown, self._on_lost = monitor, shutdown, on_lost
        self._names = (f"{token}-{n}" for token in [secrets.token_hex(4)] for n in count())
        self._has_stale_orders = True
        self._outage_at = -math.inf

    def perform(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Reply]]:
        """Raises GaveUpError, and MissingKeyError if the store has lost what a task needs."""
        attempts = Attempts(len(tasks), patience=_SILENT_CHECKS, most_failures=self._most_failures)
        checked_at = time.monotonic()
        try:
            while not attempts.finished:
                self._shutdown.check()
                replies: list[tuple[int, Reply]] = []
                try:
                    self._send(tasks, attempts)
                    for answer in self._broker.answers(_CHECK_SECONDS):
                        replies += self._take(answer, attempts)
                    if time.monotonic() - checked_at >= _CHECK_SECONDS:
                        self._check(attempts)
                        checked_at = time.monotonic()
                except BrokerError as error:
                    self._monitor.waiting("WaitingForRedis", f"Waiting for Redis. {error}")
                    time.sleep(_CHECK_SECONDS)
                yield from replies
        finally:
            self._has_stale_orders = not attempts.finished

    def _send(self, tasks: Sequence[Task], attempts: Attempts) -> None:
        if self._has_stale_orders:
            self._broker.withdraw_orders()
            self._has_stale_orders = False
        for index in attempts.unsent():
            name = next(self._names)
            self._broker.send(Order(attempt=name, dataset=self._dataset, task=tasks[index]))
            attempts.sent(name, index, time.monotonic())

    def _take(self, answer: Answer, attempts: Attempts) -> list[tuple[int, Reply]]:
        self._monitor.worker_traffic.update(answer.traffic)
        if isinstance(answer.outcome, Failure):
            if answer.attempt in attempts.open():
                self._retry(answer.attempt, answer.outcome, attempts)
            return []
        index = attempts.answered(answer.attempt)
        if index is None:
            return []
        self._monitor.attempts["answered"] += 1
        self._monitor.progressed()
        return [(index, answer.outcome)]

    def _retry(self, attempt: str, failure: Failure, attempts: Attempts) -> None:
        self._monitor.attempts["failed"] += 1
        if failure.kind == "missing":
            raise MissingKeyError(failure.message)
        is_outage = failure.kind == "outage"
        if is_outage:
            self._outage_at = time.monotonic()
            self._monitor.waiting("WaitingForStore", f"Waiting for the store. {failure.message}")
        else:
            log.warning("A task failed on its worker: %s", failure.message)
        now = time.monotonic()
        self._on_lost(attempts.failed(attempt, failure.message, now, counts=not is_outage))

    def _check(self, attempts: Attempts) -> None:
        # The queue first: an order that leaves it in between shows in one of the two.
        self._monitor.queued = queued = self._broker.queued()
        lost = attempts.check(self._broker.leases(attempts.open()), queued, time.monotonic())
        for seconds in lost:
            log.warning("A task sent %.0f s ago is lost, and goes out again.", seconds)
            self._monitor.attempts["lost"] += 1
            self._on_lost(seconds)
        idle = self._monitor.status().seconds_without_progress
        if idle >= _WAIT_WORTH_TELLING_SECONDS and time.monotonic() - self._outage_at > 10:
            self._tell_why(attempts)

    def _tell_why(self, attempts: Attempts) -> None:
        if attempts.any_held():
            self._monitor.waiting("WorkersBusy", "Workers are busy with a long task.")
        else:
            self._monitor.waiting("WaitingForWorkers", "Waiting for a worker to take a task.")
            self._shutdown.check(hopeless=True)
