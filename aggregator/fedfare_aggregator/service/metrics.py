"""The run as Prometheus metrics. Counters start again with each aggregator process."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from fedfare_aggregator.service.monitor import Monitor
from fedfare_core.cluster.diary import Tally


class RunCollector(Collector):
    def __init__(self, monitor: Monitor, traffic: Callable[[], Mapping[Tally, int]]) -> None:
        self._monitor, self._traffic = monitor, traffic

    def collect(self) -> Iterator[Metric]:
        status, recent = self._monitor.status(), self._monitor.recent.copy()
        gauges = [
            ("round", "Rounds finished.", status.round),
            ("test_accuracy", "The latest test accuracy, as a fraction.", status.accuracy),
            ("remaining_seconds", "An estimate of the time left.", status.seconds_left),
            ("idle_seconds", "Since a task last finished.", status.seconds_without_progress),
            ("queued_tasks", "Tasks that no worker has taken yet.", self._monitor.queued),
        ]
        if recent:
            gauges += [
                ("train_loss", "The clients' loss in the last round.", recent[-1].train_loss),
                ("uploads", "Updates sent by clients so far.", recent[-1].uploads),
                ("round_seconds", "How long the last round took.", recent[-1].seconds),
            ]
        for name, meaning, value in gauges:
            if value is not None:
                yield GaugeMetricFamily(f"fedfare_{name}", meaning, value)

        traffic = self._traffic()
        requests = {kind: n for kind, n in traffic.items() if not kind.startswith("bytes_")}
        moved = {"in": traffic.get("bytes_in", 0), "out": traffic.get("bytes_out", 0)}
        yield _counter("task_attempts", "Attempts at tasks.", "outcome", self._monitor.attempts)
        yield _counter("store_requests", "Of the aggregator and its workers.", "kind", requests)
        yield _counter("store_bytes", "Into the store and out of it.", "direction", moved)


def _counter(name: str, meaning: str, label: str, counts: Mapping[Any, int]) -> Metric:
    family = CounterMetricFamily(f"fedfare_{name}", meaning, labels=[label])
    for value, count in sorted(counts.items()):
        family.add_metric([value], count)
    return family
