"""Gets a run ready: checks the job against its data, its model and its folder, and finds its state.

Nothing in the store changes until every check has passed.
"""

import math
from dataclasses import dataclass
from pathlib import Path

from fedfare_aggregator.books import Books
from fedfare_aggregator.checkpoints import Checkpoint, Checkpoints
from fedfare_aggregator.cohortless import refuse_cohort_fields
from fedfare_aggregator.devices.desk import Desk
from fedfare_aggregator.devices.opening import open_to_devices, with_last_refusals
from fedfare_aggregator.dispatch import Dispatcher
from fedfare_aggregator.downlink import Downlink
from fedfare_aggregator.federation import Federation
from fedfare_aggregator.fleet.devices import Fleet
from fedfare_aggregator.fleet.trace import Trace, read_trace
from fedfare_aggregator.identity import IDENTITY_FILE, Identity
from fedfare_aggregator.inheritance import Parent, inherit
from fedfare_aggregator.privacy_ledger import LEDGER_FILE
from fedfare_aggregator.private_mean import PrivateMean
from fedfare_aggregator.private_start import open_private
from fedfare_aggregator.progress import Progress
from fedfare_aggregator.summary import summarise_model
from fedfare_core import outputs
from fedfare_core.algorithms import make_algorithm
from fedfare_core.compression import plain_weights
from fedfare_core.data import Dataset, Locator, Partition, cohort_size, summarise
from fedfare_core.errors import InputError
from fedfare_core.population import clients_of, partition_of
from fedfare_core.spec import FLJob, Spec, job_yaml
from fedfare_core.spec.simulation import Simulation
from fedfare_core.store import Store
from fedfare_core.tasks import Workers
from fedfare_core.tensors import Tensors
from fedfare_core.uplink import Uplink

# Centralized training has one client, which is always there.
_ONE_MACHINE = Simulation(availability=1)


@dataclass(frozen=True)
class Inputs:
    """What a job names, and where to find it."""

    dataset: Dataset
    locator: Locator
    code_folder: Path
    parent: Parent | None = None
    """Read only until the first checkpoint."""
    desk: Desk | None = None
    """For a job with real devices."""


def open_run(
    job: FLJob, inputs: Inputs, store: Store, workers: Workers, checkpoints: Checkpoints
) -> tuple[Federation, Checkpoint]:
    spec, dataset = job.spec, inputs.dataset
    assert bool(inputs.desk) == bool(spec.real_devices), "real devices need a desk"
    algorithm, algorithm_digest = make_algorithm(spec, inputs.code_folder)
    if algorithm.is_asynchronous and spec.algorithm.factory:
        refuse_cohort_fields(job)
    trace, weights = _read_trace(spec, inputs.locator), _read_weights(spec, inputs.locator)
    partition, dispatcher = partition_of(spec, dataset), Dispatcher(store, workers)
    cohort = cohort_size(clients_of(spec, dataset))
    info, first = dispatcher.describe(weights)
    contents = {
        "the data": dataset.info.fingerprint.encode(),
        "model.weights": weights or b"",
        "model.factory": info.code_digest.encode(),
        "algorithm.factory": algorithm_digest.encode(),
        "simulation.trace": Tensors(trace).to_bytes() if trace else b"",
    }
    identity = Identity.of(job, contents)

    is_same_job = identity.may_resume(store)
    start = checkpoints.latest() if is_same_job else None
    private = open_private(spec, dataset.info, store, start, inputs.parent, is_same_job=is_same_job)
    if start and spec.real_devices:
        start = with_last_refusals(start, store)
    if start is None and inputs.parent:
        start = inherit(spec, identity, first, info.frozen, inputs.parent, store)
    dispatcher.frozen = start.tensors.part("frozen") if start else first.only(info.frozen)
    start = start or _beginning(dispatcher, first.only(info.trained + info.buffers), dataset)

    uplink = Uplink(spec, info.trained)
    summary = summarise_model(spec, cohort, info, first)
    checkpoints.drop_others()
    _write_first_files(store, job, identity, private, dataset, partition, summary)
    real = open_to_devices(job, dataset, info, inputs.desk) if inputs.desk else None
    federation = Federation(
        spec=spec,
        algorithm=algorithm,
        partition=partition,
        cohort=cohort - (real.places if real else 0),
        fleet=Fleet(spec.simulation or _ONE_MACHINE, spec.seed, partition.count, trace),
        info=info,
        summary=summary,
        dispatcher=dispatcher,
        downlink=Downlink(uplink.channel, spec.seed),
        uplink=uplink,
        private=private,
        real=real,
    )
    return federation, start


def _write_first_files(
    store: Store,
    job: FLJob,
    identity: Identity,
    private: PrivateMean | None,
    dataset: Dataset,
    partition: Partition,
    summary: outputs.ModelSummary,
) -> None:
    """What is known before any round, in place of what an earlier start or end has left."""
    store.delete(outputs.RESULT_FILE, outputs.PARTITION_FILE, outputs.EXPORT_FILE)
    if private:
        store.put(LEDGER_FILE, private.ledger.to_json())
    else:
        store.delete(LEDGER_FILE)
    store.put(IDENTITY_FILE, identity.to_json())
    store.put(outputs.JOB_FILE, job_yaml(job).encode())
    store.put(outputs.ENCODING_FILE, dataset.encoding)
    store.put(outputs.MODEL_SUMMARY_FILE, summary.to_json())
    if job.spec.algorithm.name != "centralized" and partition.count:
        store.put(outputs.PARTITION_FILE, summarise(partition, dataset).to_json())


def _read_trace(spec: Spec, locator: Locator) -> Trace:
    reference = spec.simulation and spec.simulation.trace
    return read_trace(locator.locate(reference, "simulation.trace")) if reference else {}


def _read_weights(spec: Spec, locator: Locator) -> bytes | None:
    if (reference := spec.model.weights) is None:
        return None
    try:
        content = locator.locate(reference, "model.weights").read_bytes()
    except OSError as error:
        raise InputError(f"model.weights: cannot read {reference}: {error.strerror}.") from None
    return plain_weights(content, f"model.weights: {reference}")


def _beginning(dispatcher: Dispatcher, model: Tensors, dataset: Dataset) -> Checkpoint:
    score, _ = dispatcher.evaluate(model, len(dataset.test))
    if not (math.isfinite(score.loss) and model.is_finite()):
        raise InputError(
            "model: before any training, its weights or its loss on the test rows are not finite. "
            "Check its starting weights, and the scale of the data."
        )
    tensors = Tensors.join(model=model, frozen=dispatcher.frozen)
    return Checkpoint(Progress(first_loss=score.loss / max(score.rows, 1)), Books(), tensors, b"")
