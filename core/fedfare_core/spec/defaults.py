"""Defaults that depend on other fields."""

from typing import Any, TypeVar

from fedfare_core.spec.base import Section
from fedfare_core.spec.job import FLJob

S = TypeVar("S", bound=Section)


def with_defaults(job: FLJob) -> FLJob:
    """The job with every default filled in, apart from those of `clients`, which need the data."""
    spec = job.spec
    sections: dict[str, Section] = {
        "local": filled(spec.local, batch_size=0 if spec.algorithm.name == "fedsgd" else 10)
    }
    if spec.model.factory is None:
        hidden = None if spec.model.name == "cnn" else [200, 200]
        sections["model"] = filled(spec.model, name="mlp", hidden=hidden)
    if spec.algorithm.name != "centralized":
        sections["server"] = filled(
            spec.server,
            learning_rate=1.0 if spec.server.optimizer == "sgd" else 0.01,
            momentum=0.9 if spec.server.optimizer in ("adam", "yogi") else 0.0,
        )
    if spec.stop.uploads is None:
        sections["stop"] = filled(spec.stop, rounds=100)
    return with_sections(job, **sections)


def filled(section: S, **defaults: Any) -> S:
    """The section with these values in the fields that are not set."""
    unset = {name: value for name, value in defaults.items() if getattr(section, name) is None}
    return section.model_copy(update=unset)


def with_sections(job: FLJob, **sections: Section) -> FLJob:
    return job.model_copy(update={"spec": job.spec.model_copy(update=sections)})
