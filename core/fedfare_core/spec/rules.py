"""Combinations of fields that cannot work, or in which a field would have no effect.

Each rule is stated twice, side by side: in Python for `fedfare validate`, and in CEL for the API
server, where `self` is the spec with the CRD's defaults applied.
"""

from collections.abc import Callable
from dataclasses import dataclass

from fedfare_core.spec.data import Clients
from fedfare_core.spec.job import Spec
from fedfare_core.spec.training import Server


@dataclass(frozen=True)
class Rule:
    field: str
    message: str
    broken: Callable[[Spec], bool]
    broken_cel: str


def _partition_is(*names: str) -> str:
    return f"(has(self.clients.partition) && self.clients.partition in {list(names)})"


_CENTRALIZED = "self.algorithm.name == 'centralized'"
_FEDSGD = "self.algorithm.name == 'fedsgd'"
_BY_LABEL = ("shards", "singleLabel", "dirichlet")

RULES = (
    Rule(
        "data.testFraction",
        "data.test already gives the test rows. Remove one of the two.",
        lambda s: s.data.test is not None and s.data.test_fraction is not None,
        "has(self.data.test) && has(self.data.testFraction)",
    ),
    Rule(
        "clients.fraction",
        "perRound and fraction both set the cohort's size. Remove one of the two.",
        lambda s: s.clients.per_round is not None and s.clients.fraction is not None,
        "has(self.clients.perRound) && has(self.clients.fraction)",
    ),
    Rule(
        "clients.perRound",
        "the cohort is larger than the population. Lower perRound or raise clients.count.",
        lambda s: s.clients.count is not None and (s.clients.per_round or 0) > s.clients.count,
        "has(self.clients.perRound) && has(self.clients.count)"
        " && self.clients.perRound > self.clients.count",
    ),
    Rule(
        "clients.labelShards",
        "only the shards partition uses it. Set clients.partition to shards, or remove it.",
        lambda s: s.clients.label_shards is not None and s.clients.partition != "shards",
        f"has(self.clients.labelShards) && !{_partition_is('shards')}",
    ),
    Rule(
        "clients.alpha",
        "only the dirichlet partition uses it. Set clients.partition to dirichlet, or remove it.",
        lambda s: s.clients.alpha is not None and s.clients.partition != "dirichlet",
        f"has(self.clients.alpha) && !{_partition_is('dirichlet')}",
    ),
    Rule(
        "clients.imbalance",
        "natural clients keep the sizes that they have in the data. Remove it.",
        lambda s: bool(s.clients.imbalance) and s.clients.partition == "natural",
        f"has(self.clients.imbalance) && self.clients.imbalance > 0.0 && {_partition_is('natural')}",
    ),
    Rule(
        "clients.partition",
        "this partition deals rows out by class, and a regression has none. Use iid or natural.",
        lambda s: s.data.task == "regression" and s.clients.partition in _BY_LABEL,
        f"self.data.task == 'regression' && {_partition_is(*_BY_LABEL)}",
    ),
    Rule(
        "model.factory",
        "a factory replaces the built-in model. Remove model.name and model.hidden.",
        lambda s: bool(s.model.factory) and (s.model.name, s.model.hidden) != (None, None),
        "has(self.model.factory) && (has(self.model.name) || has(self.model.hidden))",
    ),
    Rule(
        "model.hidden",
        "the cnn's layers are fixed. Remove it, or use the mlp.",
        lambda s: s.model.name == "cnn" and s.model.hidden is not None,
        "has(self.model.name) && self.model.name == 'cnn' && has(self.model.hidden)",
    ),
    Rule(
        "model.args",
        "only a factory takes arguments. Add model.factory, or remove them.",
        lambda s: s.model.args is not None and s.model.factory is None,
        "has(self.model.args) && !has(self.model.factory)",
    ),
    Rule(
        "code",
        "nothing would be loaded from it. Add model.factory, or remove it.",
        lambda s: s.code is not None and s.model.factory is None,
        "has(self.code) && !has(self.model.factory)",
    ),
    Rule(
        "model.weights",
        "resumeFrom already gives the starting weights. Remove one of the two.",
        lambda s: s.model.weights is not None and s.resume_from is not None,
        "has(self.model.weights) && has(self.resumeFrom)",
    ),
    Rule(
        "local.momentum",
        "adam has a momentum of its own. Remove it, or use sgd or rmsprop.",
        lambda s: s.local.momentum > 0 and s.local.optimizer == "adam",
        "self.local.momentum > 0.0 && self.local.optimizer == 'adam'",
    ),
    Rule(
        "local",
        "fedsgd takes one plain step on all of a client's rows. Remove epochs, batchSize, "
        "optimizer and momentum, or use fedavg.",
        lambda s: (
            s.algorithm.name == "fedsgd"
            and (s.local.epochs, s.local.batch_size or 0, s.local.optimizer, s.local.momentum)
            != (1, 0, "sgd", 0)
        ),
        f"{_FEDSGD} && (self.local.epochs != 1 || self.local.optimizer != 'sgd'"
        " || self.local.momentum > 0.0 || (has(self.local.batchSize) && self.local.batchSize != 0))",
    ),
    Rule(
        "clients",
        "centralized training has no clients. Remove the section.",
        lambda s: s.algorithm.name == "centralized" and s.clients != Clients(),
        f"{_CENTRALIZED} && ("
        + " || ".join(f"has(self.clients.{f.alias})" for f in Clients.model_fields.values())
        + ")",
    ),
    Rule(
        "server",
        "centralized training has no server step. Remove the section, and set local instead.",
        lambda s: s.algorithm.name == "centralized" and s.server != Server(),
        f"{_CENTRALIZED} && (self.server.optimizer != 'sgd' || self.server.aggregate != 'mean'"
        " || has(self.server.learningRate) || has(self.server.momentum))",
    ),
    Rule(
        "local",
        "a centralized round is one epoch on one core. Remove epochs and shardSamples, and set "
        "stop.rounds.",
        lambda s: (
            s.algorithm.name == "centralized"
            and (s.local.epochs, s.local.shard_samples) != (1, None)
        ),
        f"{_CENTRALIZED} && (self.local.epochs != 1 || has(self.local.shardSamples))",
    ),
    Rule(
        "stop.uploads",
        "centralized training uploads nothing. Use stop.rounds.",
        lambda s: s.algorithm.name == "centralized" and s.stop.uploads is not None,
        f"{_CENTRALIZED} && has(self.stop.uploads)",
    ),
    Rule(
        "stop.accuracy",
        "a regression has no accuracy. Use stop.patience or stop.rounds.",
        lambda s: s.data.task == "regression" and s.stop.accuracy is not None,
        "self.data.task == 'regression' && has(self.stop.accuracy)",
    ),
)
