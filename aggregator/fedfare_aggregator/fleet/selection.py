"""Check-in and selection: which devices a round gets, and when."""

from dataclasses import dataclass

import numpy as np

from fedfare_aggregator.fleet.devices import DAY, Fleet
from fedfare_aggregator.setbacks import StalledError
from fedfare_core.randomness import distinct, generator
from fedfare_core.tensors import Array

# The server tries at most this many devices, or 20 for each that it wants.
_MOST_TRIED = 100_000
_RETRY_SECONDS = 600


@dataclass(frozen=True)
class Selection:
    clients: Array
    time: float
    """When the last of them has checked in."""
    tried: int
    available: float
    """In the whole population, estimated from those tried."""


def select(fleet: Fleet, wanted: int, fewest: int, time: float, *turn: int) -> Selection:
    """Up to `wanted` available devices, uniformly, as soon as there are `fewest`."""
    for retry in range(DAY // _RETRY_SECONDS + 1):
        random = generator(fleet.seed, "cohort", *turn, retry)
        found = _sample(fleet, wanted, time + retry * _RETRY_SECONDS, random)
        if len(found.clients) >= fewest:
            return found
    raise StalledError(
        f"For a whole simulated day, too few clients were available at once ({fewest:,} needed): "
        "the others have left or are away. Raise clients.count, or change the simulation."
    )


def among(fleet: Fleet, sampled: Array, time: float) -> Selection:
    """Those of a given sample that are available. Nobody takes the place of the others."""
    # Each has called in once this has passed.
    time += fleet.simulation.check_in_seconds or 0
    clients = sampled[fleet.devices(sampled).available_from(time) == time]
    available = fleet.population * len(clients) / max(len(sampled), 1)
    return Selection(clients, time, len(sampled), available)


def newcomer(
    fleet: Fleet, busy: set[int | None], time: float, turn: int
) -> tuple[int | None, float]:
    """An available device that is not busy, and when it is there; or None, and when to retry."""
    for wanted in (8, len(busy) + 1):
        found = select(fleet, wanted, 1, time, turn, wanted)
        if free := [client for client in found.clients.tolist() if client not in busy]:
            return free[0], found.time
    return None, time + _RETRY_SECONDS


def check_ins(fleet: Fleet, selection: Selection, round_seconds: float) -> int:
    """How many check-ins a round costs."""
    if interval := fleet.simulation.check_in_seconds:
        return max(len(selection.clients), round(selection.available * round_seconds / interval))
    return selection.tried if fleet.simulation.check_in == "server" else len(selection.clients)


def _sample(fleet: Fleet, wanted: int, time: float, random: np.random.Generator) -> Selection:
    most = min(fleet.population, max(_MOST_TRIED, 20 * wanted))
    count = min(wanted if fleet.is_always_there else max(8 * wanted, 64), most)
    while True:
        tried = distinct(fleet.population, count, random)
        is_there = np.full(count, True)
        if not fleet.is_always_there:
            is_there = fleet.devices(tried).available_from(time) == time
        if is_there.sum() >= wanted or count == most:
            break
        count = min(8 * count, most)
    places = np.flatnonzero(is_there)[:wanted]
    available = fleet.population * float(is_there.mean())
    if (interval := fleet.simulation.check_in_seconds) and len(places):
        # Available devices call in at uniform moments, so the last one needed is a Beta variate.
        time += interval * random.beta(len(places), max(available - len(places), 0) + 1)
    calls = int(places[-1]) + 1 if len(places) == wanted else count
    return Selection(tried[places], time, calls, available)
