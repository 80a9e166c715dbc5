"""Gets a run ready: checks the job against its data, its model and its folder, and finds its state.

Nothing in the store changes until every check has passed.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from fedfare_aggregator.books import Books
from fedfare_aggregator.checkpoints import Checkpoint, Checkpoints
from fedfare_aggregator.dispatch import Dispatcher
from fedfare_aggregator.federation import Federation
from fedfare_aggregator.fleet.devices import Fleet
from fedfare_aggregator.fleet.trace import read_trace
from fedfare_aggregator.history import History
from fedfare_aggregator.identity import IDENTITY_FILE, Identity
from fedfare_aggregator.progress import Progress, stop_reason
from fedfare_core import outputs
from fedfare_core.algorithms import make_algorithm
from fedfare_core.data import Dataset, Locator, cohort_size, summarise
from fedfare_core.errors import InputError
from fedfare_core.population import clients_of, partition_of
from fedfare_core.spec import FLJob, job_yaml
from fedfare_core.spec.simulation import Simulation
from fedfare_core.store import MissingKeyError, Store
from fedfare_core.tasks import Workers
from fedfare_core.tensors import Tensors


@dataclass(frozen=True)
class Inputs:
    """What a job names, and where to find it."""

    dataset: Dataset
    locator: Locator
    code_folder: Path
    parent: Store | None = None
    """The folder of the job that `resumeFrom` names. Read only until the first checkpoint."""


def open_run(
    job: FLJob, inputs: Inputs, store: Store, workers: Workers, checkpoints: Checkpoints
) -> tuple[Federation, Checkpoint]:
    spec, dataset = job.spec, inputs.dataset
    algorithm, algorithm_digest = make_algorithm(spec, inputs.code_folder)
    simulation = spec.simulation or Simulation(speed=1, bandwidth=1, availability=1)
    trace = {}
    if simulation.trace:
        trace = read_trace(inputs.locator.locate(simulation.trace, "simulation.trace"))
    weights = read_weights(spec.model.weights, inputs.locator)
    partition = partition_of(spec, dataset)
    dispatcher = Dispatcher(store, workers)
    info, first = dispatcher.describe(weights)
    contents = {
        "the data": dataset.info.fingerprint.encode(),
        "model.weights": weights or b"",
        "model.factory": info.code_digest.encode(),
        "algorithm.factory": algorithm_digest.encode(),
        "simulation.trace": Tensors(trace).to_bytes(),
    }
    identity = Identity.of(job, contents)
    identity.check_against(store)

    start = checkpoints.latest()
    if start is None and spec.resume_from and inputs.parent:
        start = _inherit(job, identity, first, inputs.parent, store)
    if start is None:
        dispatcher.frozen, model = first.only(info.frozen), first.only(info.trained + info.buffers)
        tensors = Tensors.join(model=model, frozen=dispatcher.frozen)
        start = Checkpoint(
            Progress(first_loss=_first_loss(dispatcher, model, dataset)), Books(), tensors, b""
        )
    dispatcher.frozen = start.tensors.part("frozen")

    store.put(IDENTITY_FILE, identity.to_json())
    store.put(outputs.JOB_FILE, job_yaml(job).encode())
    store.put(outputs.ENCODING_FILE, dataset.encoding)
    if spec.algorithm.name != "centralized":
        store.put(outputs.PARTITION_FILE, summarise(partition, dataset).to_json())
    fleet = Fleet(simulation, spec.seed, partition.count, trace)
    cohort = cohort_size(clients_of(spec, dataset))
    return Federation(spec, algorithm, partition, cohort, fleet, info, dispatcher), start


def read_weights(reference: str | None, locator: Locator) -> bytes | None:
    if reference is None:
        return None
    path = locator.locate(reference, "model.weights")
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"model.weights: cannot read {reference}: {error.strerror}.") from None


def _first_loss(dispatcher: Dispatcher, model: Tensors, dataset: Dataset) -> float:
    score, _ = dispatcher.evaluate(model, len(dataset.test))
    if not score.loss < float("inf"):
        raise InputError(
            "model: before any training, its loss on the test rows is not finite. Check its "
            "starting weights, and the scale of the data."
        )
    return score.loss / score.rows


def _inherit(
    job: FLJob, identity: Identity, first: Tensors, parent: Store, store: Store
) -> Checkpoint:
    """The parent's last checkpoint, with its history and what it points to copied over."""
    name = job.spec.resume_from
    try:
        result = outputs.Result.from_json(parent.get(outputs.RESULT_FILE), parent)
    except MissingKeyError:
        raise InputError(f"resumeFrom: {name} is not a finished job ({parent}).") from None
    earlier, start = Identity.stored(parent), Checkpoints(parent).latest()
    if result.state == "Suspended" or earlier is None or start is None:
        raise InputError(f"resumeFrom: {name} has not finished, or left no checkpoint.")
    theirs = start.tensors.part("model") | start.tensors.part("frozen")
    if {n: a.shape for n, a in theirs.items()} != {n: a.shape for n, a in first.items()}:
        raise InputError(f"resumeFrom: {name} has another model. Copy its model section.")
    if reason := stop_reason(job.spec.stop, start.progress):
        raise InputError(
            f"stop: the rounds of {name} count too, and it has met this already. {reason.message} "
            "Raise stop."
        )
    same_state = ("metadata.", "resumeFrom", "evaluate.", "model.", "local.learningRate")
    if not all(changed.startswith(same_state) for changed in identity.differences(earlier)):
        # Moments and clients' states belong to the training that made them.
        tensors = Tensors.join(
            model=start.tensors.part("model"), frozen=start.tensors.part("frozen")
        )
        start = replace(
            start, tensors=tensors, books=Books(clock=start.books.clock, turns=start.books.turns)
        )
    for key in {*History(parent, start.progress.round).keys(), *start.books.blobs()}:
        store.put(key, parent.get(key))
    return start
