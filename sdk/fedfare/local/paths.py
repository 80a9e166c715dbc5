"""Makes a job's paths absolute, so that the `job.yaml` in its run folder is a valid job there."""

from pathlib import Path

from fedfare_core.spec import FLJob, with_sections
from fedfare_core.spec.base import Section
from fedfare_core.spec.data import NAMED_SETS
from fedfare_core.user_code import is_file

_PATHS = {
    "data": ("source", "test", "client"),
    "model": ("weights", "factory"),
    "algorithm": ("factory",),
    "simulation": ("trace",),
    "forecast": ("prices",),
}


def anchored(job: FLJob, base: Path) -> FLJob:
    sections: dict[str, Section] = {}
    for name, fields in _PATHS.items():
        if (section := getattr(job.spec, name)) is not None:
            paths = {
                f: _absolute(f, getattr(section, f), base) for f in fields if _is_path(section, f)
            }
            sections[name] = section.model_copy(update=paths)
    return with_sections(job, **sections)


def _is_path(section: Section, field: str) -> bool:
    value = getattr(section, field)
    if field == "client":
        # A table has a label, and its `client` is a column.
        return value is not None and getattr(section, "label") is None  # noqa: B009
    return value is not None and value not in NAMED_SETS and (field != "factory" or is_file(value))


def _absolute(field: str, value: str, base: Path) -> str:
    """What does not exist stays as it was written, for the message that says so."""
    path, _, name = value.rpartition(":") if field == "factory" else (value, "", "")
    found = base / path
    try:
        return f"{found.resolve()}{':' if name else ''}{name}" if found.exists() else value
    except OSError:
        return value
