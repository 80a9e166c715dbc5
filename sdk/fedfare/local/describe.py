"""What a job's model is like, without training it."""

from pathlib import Path
from tempfile import TemporaryDirectory

from fedfare.local.workers import LocalWorkers
from fedfare_aggregator.dispatch import Dispatcher
from fedfare_core.data import LocalLocator, prepare
from fedfare_core.local_setup import LocalSetup
from fedfare_core.spec import FLJob
from fedfare_core.store import FolderStore
from fedfare_core.tasks import ModelInfo


def describe_model(job: FLJob, base: Path) -> ModelInfo:
    """It needs the data, which decides the first and the last layer."""
    with TemporaryDirectory() as scratch, LocalWorkers(1) as workers:
        dataset = prepare(job.spec.data, job.spec.seed, LocalLocator(base))
        store = FolderStore(Path(scratch))
        workers.set_up(
            LocalSetup(job=job, dataset=dataset.folder, store=store.root, code_folder=base)
        )
        return Dispatcher(store, workers).describe(None)[0]
