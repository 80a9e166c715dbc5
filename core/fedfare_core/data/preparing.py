"""Preparing a job's data, once for each content of its files."""

import hashlib
import shutil
from pathlib import Path

from fedfare_core.data.building import build
from fedfare_core.data.cache import cache_folder, stamp, workshop
from fedfare_core.data.dataset import Dataset
from fedfare_core.data.locator import Locator
from fedfare_core.data.sources.reading import Files
from fedfare_core.errors import InputError
from fedfare_core.spec.data import Data


def prepare(data: Data, seed: int, locator: Locator) -> Dataset:
    """The data of a job, from the cache if neither its files nor its `data` section changed."""
    try:
        return _prepare(Files.find(data, locator), seed)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or data.source}: {error.strerror or error}. "
            "Check that it is there and that you may read it."
        ) from None


def _prepare(files: Files, seed: int) -> Dataset:
    before = files.stamp()
    recipe = (_own_code(), before, files.data.model_dump_json())
    key = hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]
    # The seed matters only where rows are held out, which shows once the source is read.
    for_any_seed = cache_folder() / "prepared" / key
    for_this_seed = for_any_seed.with_name(f"{key}-{seed}")
    if dataset := _cached(for_any_seed, for_this_seed):
        return dataset
    with workshop(for_any_seed) as scratch:
        if dataset := _cached(for_any_seed, for_this_seed):
            return dataset
        built = scratch / "built"
        built.mkdir()
        info = build(files.read(scratch), files.data, seed, built)
        if files.stamp() != before:
            raise InputError(f"{files.data.source} changed while it was read. Run again.")
        entry = for_any_seed if info.held_out_fraction is None else for_this_seed
        shutil.rmtree(entry, ignore_errors=True)  # A damaged entry.
        built.rename(entry)
    return Dataset.open(entry)


def _cached(*entries: Path) -> Dataset | None:
    for entry in entries:
        try:
            return Dataset.open(entry)
        except InputError:
            continue
    return None


def _own_code() -> str:
    """Another release may read the same file differently, so it does not share entries."""
    package = Path(__file__).parent
    return stamp(sorted(package.rglob("*.py")), package)
