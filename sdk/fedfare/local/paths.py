"""Makes a job's paths absolute, so that the `job.yaml` in its run folder is a valid job there."""

from collections.abc import Callable
from pathlib import Path

from fedfare.typed_paths import exists
from fedfare_billing.prices import built_in_books
from fedfare_core.spec import FLJob, with_sections
from fedfare_core.spec.data import NAMED_SETS
from fedfare_core.user_code import is_file


def anchored(job: FLJob, base: Path) -> FLJob:
    """A path that does not exist stays as it was written, for the message that says so."""
    names = {*NAMED_SETS, *built_in_books()}

    def path(value: str) -> str:
        found = base / value.replace("\\", "/")
        return str(found.resolve()) if value not in names and exists(found) else value

    def code(reference: str) -> str:
        source, _, name = reference.rpartition(":")
        return f"{path(source)}:{name}" if is_file(reference) else reference

    # A table has a label, and its `client` is a column.
    client = {} if job.spec.data.label else {"client": path}
    anchors: dict[str, dict[str, Callable[[str], str]]] = {
        "data": {"source": path, "test": path, **client},
        "model": {"weights": path, "factory": code},
        "algorithm": {"factory": code},
        "simulation": {"trace": path},
        "forecast": {"prices": path},
    }
    for name, fields in anchors.items():
        section = getattr(job.spec, name)
        for field, anchor in fields.items():
            if value := getattr(section, field, None):
                section = section.model_copy(update={field: anchor(value)})
        job = with_sections(job, **{name: section})
    return job
