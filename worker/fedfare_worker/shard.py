"""Runs the client side of an algorithm on one shard."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from fedfare_core.algorithms import Algorithm, Client
from fedfare_core.data import Partition
from fedfare_core.store import Store
from fedfare_core.tasks import Assignment, Reply, Score, TrainTask
from fedfare_core.tensors import Array, Tensors
from fedfare_core.user_code import blamed_on
from fedfare_worker.engines.base import Engine, Total, Trained, Work
from fedfare_worker.engines.schedule import Trainee, learning_rates
from fedfare_worker.faults import Faults
from fedfare_worker.feed import Feed
from fedfare_worker.resident import Weights, to_arrays, to_weights

# How many clients' states and corrections are in memory at once.
_SINGLES_AT_ONCE = 20

_Member = tuple[Assignment, Array]


@dataclass
class _Outcome:
    summed: Tensors = field(default_factory=Tensors)
    score: Score = field(default_factory=Score)
    weight: float = 0
    upload_bytes: int = 0
    parts: dict[int, Score] = field(default_factory=dict)
    rejected: list[int] = field(default_factory=list)
    stateful: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class ShardTrainer:
    algorithm: Algorithm
    partition: Partition
    engine: Engine
    feed: Feed
    trained: list[str]
    faults: Faults | None
    store: Store
    fetch: Callable[[str], Tensors]
    """Reads what several tasks need, through a cache."""

    def train(self, task: TrainTask, start: Weights) -> Reply:
        work = Work(start, self.algorithm.training(task.step), self.algorithm.spec.seed, self.feed)
        ids = np.array([assignment.client for assignment in task.assignments])
        rows = np.split(self.partition.rows(ids), np.cumsum(self.partition.sizes(ids))[:-1])
        members = [(a, own) for a, own in zip(task.assignments, rows, strict=True) if len(own)]
        honest = [member for member in members if member[0].client not in (self.faults or ())]
        outcome = _Outcome()
        # A sum that is not finite hides whose update spoilt it, so those are trained again.
        if not (honest and self._can_sum(task, work) and self._sum(task, work, honest, outcome)):
            self._singly(task, work, honest, outcome)
        if self.faults:
            faulty = [member for member in members if member[0].client in self.faults]
            self._singly(task, replace(work, feed=self.faults.feed), faulty, outcome)
        if outcome.summed:
            self._put(task.output, outcome.summed)
        return Reply(**{name: value for name, value in vars(outcome).items() if name != "summed"})

    def _can_sum(self, task: TrainTask, work: Work) -> bool:
        """Whether nothing needs a single client's update."""
        training = work.training
        has_moments = training.optimizer != "sgd" or training.momentum
        return (
            not (self._overrides("correction") or self._overrides("upload"))
            and not (training.keep_optimizer and has_moments)
            and not task.singles
        )

    def _overrides(self, hook: str) -> bool:
        return getattr(type(self.algorithm), hook) is not getattr(Algorithm, hook)

    def _sum(self, task: TrainTask, work: Work, members: list[_Member], outcome: _Outcome) -> bool:
        trainees = [trainee for _, trainee in self._prepare(task, work, members)]
        total = Total.zero(work)
        self.engine.add_to(total, work, trainees)
        summed = to_arrays(total.update)
        if not summed.is_finite():
            return False
        outcome.summed = summed
        outcome.score = _score(work, sum(len(t.rows) for t in trainees), total.loss, total.hits)
        outcome.weight = sum(trainee.weight for trainee in trainees)
        outcome.upload_bytes = sum(tensor.nbytes for tensor in work.start.values())
        return True

    def _singly(
        self, task: TrainTask, work: Work, members: list[_Member], outcome: _Outcome
    ) -> None:
        for begin in range(0, len(members), _SINGLES_AT_ONCE):
            pairs = self._prepare(task, work, members[begin : begin + _SINGLES_AT_ONCE])
            clients = {client.id: client for client, _ in pairs}
            for trained in self.engine.each(work, [trainee for _, trainee in pairs]):
                self._upload(task, work, clients[trained.trainee.id], trained, outcome)

    def _upload(
        self, task: TrainTask, work: Work, client: Client, trained: Trained, outcome: _Outcome
    ) -> None:
        trainee, update = trained.trainee, to_arrays(trained.update)
        client.total_rate = float(learning_rates([trainee], work.training).sum())
        if trainee.moments:
            client.state = to_arrays(trainee.moments)
        if self.faults and client.id in self.faults:
            update = self.faults.spoil(update, self.trained, client.id, trainee.turn)
        upload = _returned(self.algorithm.upload, client, update)
        outcome.upload_bytes = upload.nbytes
        if not upload.is_finite():
            outcome.rejected.append(client.id)
            return
        if client.state:
            self._put(task.state_key(client.id), Tensors(client.state))
            outcome.stateful.append(client.id)
        score = _score(work, client.rows, trained.loss, trained.hits)
        outcome.score += score
        outcome.weight += trainee.weight
        if task.singles:
            self._put(task.upload_key(client.id), upload)
            outcome.parts[client.id] = score
        else:
            outcome.summed += upload * trainee.weight

    def _prepare(
        self, task: TrainTask, work: Work, members: list[_Member]
    ) -> list[tuple[Client, Trainee]]:
        """Each client as its algorithm sees it, and as an engine does."""
        names, device = list(work.start), self.feed.device
        model = self.fetch(task.model).only(names)
        shared = self.fetch(task.shared) if task.shared else Tensors()
        pairs = []
        for assignment, rows in members:
            client = Client(assignment.client, len(rows), model, self.trained, shared)
            trainee = Trainee(client.id, rows, assignment.turn, assignment.steps_before)
            if assignment.start:
                client.model = Tensors.from_bytes(self.store.get(assignment.start)).only(names)
                trainee.start = to_weights(client.model, device)
            if assignment.state:
                client.state = Tensors.from_bytes(self.store.get(assignment.state))
                if work.training.keep_optimizer:
                    trainee.moments = to_weights(client.state, device)
            if self._overrides("correction"):
                correction = _returned(self.algorithm.correction, client)
                trainee.correction = to_weights(correction, device)
            trainee.weight = float(self.algorithm.weight(client))
            pairs.append((client, trainee))
        return pairs

    def _put(self, key: str, tensors: Tensors) -> None:
        self.store.put(key, tensors.to_bytes(), durable=False)


def _returned(hook: Callable[..., Tensors], *arguments: object) -> Tensors:
    """What a hook returns, which may be a user's."""
    with blamed_on(f"algorithm.factory: {hook.__name__}"):
        value = hook(*arguments)
        if not isinstance(value, dict):
            raise TypeError(f"it should return Tensors, and returned {type(value).__name__}")
        return Tensors(value).map(np.asarray)


def _score(work: Work, rows: int, loss: Tensor, hits: Tensor) -> Score:
    return Score(rows=rows * work.training.epochs, loss=float(loss), correct=int(hits))
