"""A job's prepared data on its way through the store, from the aggregator to each pod's cache."""

from fedfare_core.cluster.layout import PREPARED_PREFIX
from fedfare_core.data import Dataset, cache_folder
from fedfare_core.data.cache import workshop
from fedfare_core.data.dataset import INFO_FILE, DatasetInfo
from fedfare_core.store.s3 import S3Store


def share(dataset: Dataset, store: S3Store) -> None:
    """The data counts as shared once its description is stored, last."""
    for file in sorted(dataset.folder.iterdir(), key=lambda file: file.name == INFO_FILE):
        store.upload(PREPARED_PREFIX + file.name, file)


def receive(store: S3Store, fingerprint: str | None = None) -> Dataset:
    """Fetched by one process of a pod, while the others wait. Raises MissingKeyError."""
    if fingerprint is None:
        key = PREPARED_PREFIX + INFO_FILE
        fingerprint = DatasetInfo.from_json(store.get(key), store.address(key)).fingerprint
    folder = cache_folder() / "received" / fingerprint
    with workshop(folder) as scratch:
        if not folder.exists():
            store.download(PREPARED_PREFIX + INFO_FILE, scratch / INFO_FILE)
            for key in store.list(PREPARED_PREFIX):
                if not (file := scratch / key.rpartition("/")[2]).exists():
                    store.download(key, file)
            scratch.rename(folder)
    return Dataset.open(folder)


def withdraw(store: S3Store) -> None:
    """The description goes first, so that what an interruption leaves never looks whole."""
    store.delete(PREPARED_PREFIX + INFO_FILE)
    store.delete(*store.list(PREPARED_PREFIX))
