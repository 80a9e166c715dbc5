"""Combinations of fields that cannot work, or in which a field would have no effect.

`fedfare validate` and the API server refuse the same ones, with the same words.
"""

from dataclasses import dataclass
from operator import gt, lt

from pydantic.alias_generators import to_camel

from fedfare_core.spec.conditions import Condition, changes, given, holds, is_not, is_one_of
from fedfare_core.spec.data import NAMED_SETS, Clients
from fedfare_core.spec.job import Spec
from fedfare_core.spec.simulation import ROUND_FIELDS
from fedfare_core.spec.training import Local, Server


@dataclass(frozen=True)
class Rule:
    field: str
    message: str
    broken: Condition

    @property
    def broken_cel(self) -> str:
        return self.broken.cel


def broken_rule(spec: Spec) -> Rule | None:
    return next((rule for rule in RULES if rule.broken.test(spec)), None)


def _either(field: str, other: str, both_do: str) -> Rule:
    message = f"this and {other} both {both_do}. Remove one of the two."
    return Rule(field, message, given(field) & given(other))


def _only_with(field: str, choice: str, *values: str) -> Rule:
    message = (
        f"it has an effect only where {choice} is {' or '.join(values)}. Set that, or remove it."
    )
    return Rule(field, message, given(field) & ~is_one_of(choice, *values))


def _needs(field: str, other: str) -> Rule:
    return Rule(field, f"it needs {other}. Add that, or remove it.", given(field) & ~given(other))


def _algorithm(*names: str) -> Condition:
    return is_one_of("algorithm.name", *names)


_REGRESSION = is_one_of("data.task", "regression")
_HAS_100_CLIENTS = is_one_of("data.source", *NAMED_SETS) & ~given("data.client", "clients.count")

_DATA = (
    _either("data.testFraction", "data.test", "give the test rows"),
    _either("clients.fraction", "clients.perRound", "set the cohort's size"),
    Rule(
        "clients.perRound",
        "the cohort is larger than the population. Lower it, or raise clients.count.",
        holds("{} > {}", gt, "clients.perRound", "clients.count")
        | (_HAS_100_CLIENTS & holds("{} > 100", lambda cohort: cohort > 100, "clients.perRound")),
    ),
    _only_with("clients.labelShards", "clients.partition", "shards"),
    _only_with("clients.alpha", "clients.partition", "dirichlet"),
    Rule(
        "clients.imbalance",
        "natural clients keep the sizes that they have in the data. Remove it.",
        is_not("clients.imbalance", 0.0) & is_one_of("clients.partition", "natural"),
    ),
    Rule(
        "clients.partition",
        "this partition deals rows out by class, and a regression has none. Use iid or natural.",
        _REGRESSION & is_one_of("clients.partition", "shards", "singleLabel", "dirichlet"),
    ),
    Rule(
        "stop.accuracy",
        "a regression has no accuracy. Use stop.patience or stop.rounds.",
        _REGRESSION & given("stop.accuracy"),
    ),
)

_MODEL = (
    _either("model.name", "model.factory", "choose the model"),
    Rule(
        "model.hidden",
        "only the mlp has hidden widths. Remove it.",
        given("model.hidden") & (given("model.factory") | is_one_of("model.name", "cnn")),
    ),
    _needs("model.args", "model.factory"),
    _either("model.weights", "resumeFrom", "give the starting weights"),
    Rule(
        "code",
        "nothing would be loaded from it. Add model.factory or algorithm.factory, or remove it.",
        given("code") & ~given("model.factory", "algorithm.factory"),
    ),
    Rule(
        "local.momentum",
        "adam has a momentum of its own. Remove it, or use sgd or rmsprop.",
        is_not("local.momentum", 0.0) & is_one_of("local.optimizer", "adam"),
    ),
)

_NOT_PLAIN_SGD = is_not("local.optimizer", "sgd") | is_not("local.momentum", 0.0)

_ALGORITHMS = (
    _either("algorithm.name", "algorithm.factory", "choose the algorithm"),
    _needs("algorithm.args", "algorithm.factory"),
    _only_with("algorithm.stepSize", "algorithm.name", "fsvrg"),
    _only_with("algorithm.minAge", "algorithm.name", "coop"),
    _only_with("algorithm.maxAge", "algorithm.name", "coop"),
    _only_with("algorithm.buffer", "algorithm.name", "fedbuff"),
    _only_with("algorithm.mu", "algorithm.name", "fedprox"),
    Rule(
        "local",
        "fedsgd takes one plain step on all of a client's rows. Remove epochs, batchSize, "
        "optimizer and momentum, or use fedavg.",
        _algorithm("fedsgd")
        & (is_not("local.epochs", 1) | is_not("local.batchSize", 0) | _NOT_PLAIN_SGD),
    ),
    Rule(
        "clients",
        "centralized training has no clients. Remove the section.",
        _algorithm("centralized") & changes("clients", Clients),
    ),
    Rule(
        "simulation",
        "centralized training has no devices. Remove the section.",
        _algorithm("centralized") & given("simulation"),
    ),
    Rule(
        "server",
        "centralized and coop have no server optimiser or rule. Remove the section.",
        _algorithm("centralized", "coop") & changes("server", Server),
    ),
    Rule(
        "local",
        "a centralized round is one epoch, as one task. Remove epochs and shardSamples, and set "
        "stop.rounds.",
        _algorithm("centralized") & (is_not("local.epochs", 1) | given("local.shardSamples")),
    ),
    Rule(
        "stop.uploads",
        "centralized training uploads nothing. Use stop.rounds.",
        _algorithm("centralized") & given("stop.uploads"),
    ),
    Rule(
        "clients",
        "all clients take part in fsvrg and coop. Remove perRound and fraction.",
        _algorithm("fsvrg", "coop")
        & (
            is_not("clients.fraction", 1.0)
            | holds("{} < {}", lt, "clients.perRound", "clients.count")
        ),
    ),
    Rule(
        "local",
        "fsvrg makes one pass, a row a step, at algorithm.stepSize. Of this section, only shuffle "
        "and shardSamples apply.",
        _algorithm("fsvrg")
        & (
            is_not("local.batchSize", 1)
            | changes("local", Local, but=("batchSize", "shuffle", "shardSamples"))
        ),
    ),
    Rule(
        "local",
        "scaffold reads a gradient from plain SGD steps. Remove optimizer and momentum.",
        _algorithm("scaffold") & _NOT_PLAIN_SGD,
    ),
    Rule(
        "algorithm.minAge",
        "this age filter can deadlock. Keep minAge below the number of clients, and maxAge at "
        "2 × minAge or more.",
        holds("{} >= {}", lambda age, count: age >= count, "algorithm.minAge", "clients.count")
        | holds(
            "2 * {} > {}", lambda low, high: 2 * low > high, "algorithm.minAge", "algorithm.maxAge"
        ),
    ),
)

_ROUNDS = (
    _only_with("server.trim", "server.aggregate", "trimmedMean"),
    _only_with("server.tolerate", "server.aggregate", "krum"),
    Rule(
        "server.aggregate",
        "fedbuff and scaffold are defined on the mean. Remove it, or use fedavg.",
        _algorithm("fedbuff", "scaffold") & is_not("server.aggregate", "mean"),
    ),
    Rule(
        "server.aggregate",
        "krum needs a cohort of at least 2 × server.tolerate + 3. Raise clients.perRound.",
        is_one_of("server.aggregate", "krum")
        & (
            holds(
                "{} < 2 * {} + 3", lambda n, f: n < 2 * f + 3, "clients.perRound", "server.tolerate"
            )
            | (~given("server.tolerate") & holds("{} < 5", lambda n: n < 5, "clients.perRound"))
        ),
    ),
    Rule(
        "simulation.minReports",
        "the quorum is larger than the cohort, so every round would be abandoned. Lower it.",
        holds("{} > {}", gt, "simulation.minReports", "clients.perRound"),
    ),
    Rule(
        "simulation",
        "coop and fedbuff never wait for a cohort. Remove roundTimeoutSeconds, minReports, "
        "overSelect, checkIn and checkInSeconds.",
        _algorithm("coop", "fedbuff") & given(*(f"simulation.{to_camel(f)}" for f in ROUND_FIELDS)),
    ),
    Rule(
        "simulation.checkInSeconds",
        "devices do not call in where checkIn is server. Remove it.",
        given("simulation.checkInSeconds") & is_one_of("simulation.checkIn", "server"),
    ),
    _only_with("simulation.faulty.factor", "simulation.faulty.kind", "scale", "noise"),
)

RULES = (*_DATA, *_MODEL, *_ALGORITHMS, *_ROUNDS)
