"""What the three engines have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedfare_core.algorithms import Training
from fedfare_worker.engines.schedule import Trainee
from fedfare_worker.feed import Feed
from fedfare_worker.resident import Weights


@dataclass(frozen=True)
class Work:
    """One shard's training. `start` is the model of each client that has none of its own."""

    start: Weights
    training: Training
    seed: int
    feed: Feed


@dataclass(frozen=True)
class Trained:
    """A client's update, with its loss and hits summed over the rows of all its steps."""

    trainee: Trainee
    update: Weights
    loss: Tensor
    hits: Tensor


@dataclass
class Total:
    """The weighted sum of updates, with the sum of their clients' losses and hits."""

    update: Weights
    loss: Tensor
    hits: Tensor

    @classmethod
    def zero(cls, work: Work) -> "Total":
        feed = work.feed
        zeros = {
            name: torch.zeros(tensor.shape, dtype=feed.dtype, device=feed.device)
            for name, tensor in work.start.items()
        }
        return cls(zeros, *torch.zeros(2, dtype=torch.float64, device=feed.device))

    def count(self, loss: Tensor, hits: Tensor) -> None:
        self.loss = self.loss + loss.sum()
        self.hits = self.hits + hits.sum()


class Engine:
    name: str

    def each(self, work: Work, trainees: Sequence[Trainee]) -> Iterator[Trained]:
        """Every client's own update, in any order."""
        raise NotImplementedError

    def add_to(self, total: Total, work: Work, trainees: Sequence[Trainee]) -> None:
        """Add the clients' weighted updates. An engine may never form the single ones."""
        for trained in self.each(work, trainees):
            for name, update in trained.update.items():
                total.update[name].add_(update, alpha=trained.trainee.weight)
            total.count(trained.loss, trained.hits)
