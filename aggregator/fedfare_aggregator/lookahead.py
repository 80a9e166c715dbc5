"""Computes an asynchronous client's training together with that of the clients due after it.

Which those are depends on the job alone, so a run repeats with any number of workers.
"""

import numpy as np

from fedfare_aggregator.books import Books
from fedfare_aggregator.federation import Federation
from fedfare_core.tasks import Score
from fedfare_core.tensors import Tensors

# Enough for several shards, and little to lose when the run stops.
_ROWS_AHEAD = 24_000
_MOST_AHEAD = 128


def compute_ahead(federation: Federation, books: Books, model: Tensors, needed: int) -> None:
    places, assignments = {}, []
    for place in _worth_computing(federation, books, needed):
        flight = books.flights[place]
        assert flight.client is not None
        places[flight.client] = place
        assignments.append(federation.assignment(books, flight.client, flight.turn, flight.start))
    key = federation.dispatcher.publish(model)
    tasks = federation.train_tasks("train", assignments, key, singles=True)
    for task, reply in zip(tasks, federation.dispatcher.in_order(tasks), strict=True):
        for client in (assignment.client for assignment in task.assignments):
            result = {
                "is_computed": True,
                "upload": task.upload_key(client) if client in reply.parts else None,
                "state": task.state_key(client) if client in reply.stateful else None,
                "score": reply.parts.get(client, Score()),
                "upload_bytes": reply.upload_bytes,
            }
            books.flights[places[client]] = books.flights[places[client]].model_copy(update=result)


def _worth_computing(federation: Federation, books: Books, needed: int) -> list[int]:
    """The needed place, and those due next that are not likely to be too stale by then."""
    flights, places, version = books.flights, [needed], books.version + 1
    for place in sorted(flights, key=lambda place: (flights[place].due, flights[place].lot)):
        flight = flights[place]
        is_fresh = version - flight.version <= federation.algorithm.max_staleness
        if place != needed and flight.event == "arrive" and is_fresh:
            version += 1
            places += [] if flight.is_computed else [place]
    places = places[:_MOST_AHEAD]
    sizes = federation.partition.sizes(np.array([flights[place].client for place in places]))
    rows = np.cumsum(sizes) * federation.algorithm.training("train").epochs
    return places[: max(8, int(np.searchsorted(rows, _ROWS_AHEAD, side="right")))]
