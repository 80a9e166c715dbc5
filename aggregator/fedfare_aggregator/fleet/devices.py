"""What each device is like: a pure function of the seed and the device's number."""

from dataclasses import dataclass

import numpy as np

from fedfare_aggregator.fleet.trace import Trace
from fedfare_core.randomness import uniform
from fedfare_core.spec.simulation import Simulation
from fedfare_core.tensors import Array

HOUR = 3600
DAY = 24 * HOUR
PLAN_BYTES = 1000
_MARGIN = 1e-4

# Most phones start charging in the evening. The others are in other time zones, or habits.
_EVENING_HOUR, _EVENING_SPREAD_HOURS, _EVENING_SHARE = 22, 2, 0.6


@dataclass(frozen=True)
class Devices:
    """Some devices. Times are seconds since midnight of the first day."""

    rows_a_second: Array
    bytes_a_second: Array
    opens: Array
    stays: Array
    dropout: Array
    leaves: Array

    def task_seconds(self, rows: Array | int, bytes_moved: float) -> Array:
        return np.asarray(
            rows / self.rows_a_second + (bytes_moved + PLAN_BYTES) / self.bytes_a_second
        )

    def available_from(self, time: float) -> Array:
        """The first moment from `time` on that each is available; infinite if it has left."""
        phase = (time - self.opens) % DAY
        # The margins keep rounding from leaving the clock just outside, or just inside, a window.
        is_open = (phase < self.stays - _MARGIN) | (self.stays >= DAY)
        moment = np.where(is_open, time, time - phase + DAY + _MARGIN)
        return np.where((moment < self.leaves) & (self.stays > 0), moment, np.inf)

    def available_until(self, time: float) -> Array:
        phase = (time - self.opens) % DAY
        closes = np.where(self.stays >= DAY, np.inf, time + np.maximum(self.stays - phase, 0))
        return np.asarray(np.minimum(closes, self.leaves))


class Fleet:
    def __init__(self, simulation: Simulation, seed: int, population: int, trace: Trace) -> None:
        self.simulation, self.seed, self.population = simulation, seed, population
        self._trace = trace
        self.is_always_there = (
            simulation.availability == 1
            and simulation.lifetime_hours is None
            and not trace.keys() & {"availability", "lifetimeHours"}
        )

    def devices(self, ids: Array) -> Devices:
        simulation = self.simulation

        def column(name: str, default: Array | float | None) -> Array:
            values = np.broadcast_to(0 if default is None else default, ids.shape)
            if name not in self._trace:
                return values
            traced = self._trace[name][ids % len(self._trace[name])]
            return np.where(np.isnan(traced), values, traced)

        def spread(name: str, median: float | None) -> Array:
            factors = (
                np.exp(simulation.spread * self._normal(name, ids)) if simulation.spread else 1
            )
            return column(name, (median or 1) * factors)

        lifetime = simulation.lifetime_hours
        hours = -lifetime * np.log(uniform(self.seed, "lifetime", ids)) if lifetime else np.inf
        return Devices(
            rows_a_second=spread("speed", simulation.speed),
            bytes_a_second=spread("bandwidth", simulation.bandwidth) * 1e6 / 8,
            opens=column("startHour", 0 if self.is_always_there else self._start_hours(ids)) * HOUR,
            stays=column("availability", simulation.availability) * DAY,
            dropout=column("dropout", simulation.dropout),
            leaves=column("lifetimeHours", hours) * HOUR,
        )

    def fates(self, ids: Array, time: float, seconds: Array, *turn: int) -> tuple[Array, Array]:
        """Whether each device fails a task that it begins at `time`, and when it stops working."""
        devices = self.devices(ids)
        draws = uniform(self.seed, "dropout", ids, *turn)
        # Given that a draw is below the chance, it is uniform below it: that is the moment.
        fails = np.where(draws < devices.dropout, draws / np.maximum(devices.dropout, draws), 1)
        stops = np.minimum(time + seconds * fails, devices.available_until(time))
        return stops < time + seconds, stops

    def _start_hours(self, ids: Array) -> Array:
        evening = _EVENING_HOUR + _EVENING_SPREAD_HOURS * self._normal("evening", ids)
        is_evening = uniform(self.seed, "habit", ids) < _EVENING_SHARE
        return np.where(is_evening, evening, 24 * uniform(self.seed, "hour", ids))

    def _normal(self, purpose: str, ids: Array) -> Array:
        radius, angle = (uniform(self.seed, purpose, ids, part) for part in (0, 1))
        return np.asarray(np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle))
