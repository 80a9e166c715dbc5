"""The parts of a run that stay the same from round to round."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedfare_aggregator.books import Books
from fedfare_aggregator.dispatch import Dispatcher
from fedfare_aggregator.fleet.devices import Fleet
from fedfare_aggregator.sharding import cut, default_shard_rows
from fedfare_core.algorithms import Algorithm, Training
from fedfare_core.data import Partition
from fedfare_core.spec import Spec
from fedfare_core.tasks import Assignment, ModelInfo, TrainTask


@dataclass(frozen=True)
class Federation:
    spec: Spec
    algorithm: Algorithm
    partition: Partition
    cohort: int
    fleet: Fleet
    info: ModelInfo
    dispatcher: Dispatcher

    def train_tasks(
        self,
        step: str,
        assignments: Sequence[Assignment],
        model: str,
        shared: str | None = None,
        *,
        singles: bool,
    ) -> list[TrainTask]:
        training = self.algorithm.training(step)
        sizes = self.partition.sizes(np.array([assignment.client for assignment in assignments]))
        shard_rows = self.spec.local.shard_samples
        shard_rows = shard_rows or default_shard_rows(self.info, training.batch_size)
        return [
            TrainTask(
                step=step,
                model=model,
                shared=shared,
                assignments=[assignments[index] for index in shard],
                singles=singles,
                output=self.dispatcher.blobs.new_key(),
            )
            for shard in cut(sizes * training.epochs, shard_rows)
        ]

    def assignment(
        self, books: Books, client: int, turn: int, start: str | None = None
    ) -> Assignment:
        steps, state = books.steps.get(client, 0), books.states.get(client)
        return Assignment(client=client, turn=turn, steps_before=steps, state=state, start=start)

    def count_steps(self, books: Books, training: Training, clients: list[int]) -> None:
        # Only decay reads the count, and without it the books stay empty.
        if training.decay:
            sizes = self.partition.sizes(np.array(clients)).tolist()
            for client, rows in zip(clients, sizes, strict=True):
                books.steps[client] = books.steps.get(client, 0) + training.steps(rows)

    def keep_states(self, books: Books, states: dict[int, str]) -> None:
        self.dispatcher.blobs.drop(*(books.states.get(client) for client in states))
        books.states.update(states)
