"""Tells a job that may resume in a folder from one that would overwrite another's work."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

from pydantic import Field

from fedfare_aggregator import checkpoints
from fedfare_core.documents import Document
from fedfare_core.errors import InputError
from fedfare_core.outputs import RESULT_FILE, ROUNDS_FILE
from fedfare_core.spec import FLJob, Spec, job_mapping, with_defaults
from fedfare_core.spec.job import MUTABLE_FIELDS
from fedfare_core.store import MissingKeyError, Store

IDENTITY_FILE = "run.json"

# These are compared by content, so that a project may be moved.
_PLACES = ("data.source", "data.test", "data.client", "model.weights", "simulation.trace", "code")

# Of these, the name counts as a field, and the file by its content.
_FACTORIES = ("model.factory.", "algorithm.factory.")

# How real devices are waited for is learnt only once they have joined, so it may change.
_PATIENCE = (
    "realDevices.minReports",
    "realDevices.selectionSeconds",
    "realDevices.roundTimeoutSeconds",
    "realDevices.checkInSeconds",
    "realDevices.releaseSeconds",
)


class Identity(Document):
    """The fields that define the training, and digests of the files that they name."""

    fields: dict[str, Any]
    contents: dict[str, str]
    job: FLJob | None = Field(None, exclude=True)
    """Not stored. It gives the defaults of the fields that an earlier release did not have."""

    @classmethod
    def of(cls, job: FLJob, contents: dict[str, bytes]) -> "Identity":
        spec = {k: v for k, v in job_mapping(job)["spec"].items() if k not in MUTABLE_FIELDS}
        fields = {"metadata.name": job.metadata.name}
        for name, value in _flattened(spec):
            if not name.startswith(tuple(f"{place}." for place in _PLACES)):
                fields[name[:-1]] = value.split(":")[-1] if name in _FACTORIES else value
        # A file that is not named has no entry, so a later release may add another kind.
        digests = {
            k: hashlib.sha256(content).hexdigest() for k, content in contents.items() if content
        }
        return cls(fields=fields, contents=digests, job=job)

    @classmethod
    def stored(cls, store: Store) -> "Identity | None":
        try:
            return cls.from_json(store.get(IDENTITY_FILE), f"{IDENTITY_FILE} in {store}")
        except MissingKeyError:
            return None

    def differences(self, earlier: "Identity") -> dict[str, str]:
        """Each field or content that differs, with a phrase that says how."""
        before = dict(earlier.fields)
        if self.job and (added := self.fields.keys() - before.keys()):
            defaults = _with_only(self.job, before)
            before |= {name: defaults[name] for name in added if name in defaults}
        found = {
            name: f"{name} was {_shown(before.get(name))} and is now "
            f"{_shown(self.fields.get(name))}"
            for name in earlier.fields | self.fields
            if name not in _PATIENCE and before.get(name) != self.fields.get(name)
        }
        return found | {
            name: f"the content of {name} has changed"
            for name in earlier.contents | self.contents
            if earlier.contents.get(name) != self.contents.get(name)
        }

    def may_resume(self, store: Store) -> bool:
        """Refuses a folder that holds another job's work. One that never had a round is free."""
        earlier = self.stored(store)
        differences = self.differences(earlier) if earlier else {}
        if differences and _has_work(store):
            raise InputError(
                f"{store} holds a different job: {next(iter(differences.values()))}. Run this one "
                "in another folder. Only stop, checkpoint, forecast, budget, and the quorum and "
                "timeouts of realDevices may change."
            )
        return not differences


def _has_work(store: Store) -> bool:
    is_past_the_start = len(store.list(checkpoints.PREFIX)) > 2
    return is_past_the_start or _holds(store, ROUNDS_FILE) or _holds(store, RESULT_FILE)


def _holds(store: Store, key: str) -> bool:
    try:
        return bool(store.get(key))
    except MissingKeyError:
        return False


def _with_only(job: FLJob, names: Iterable[str]) -> dict[str, Any]:
    """The fields that the job would have if it set only these, and left the rest to defaults."""
    kept = {path for name in names for path in accumulate(name.split("."), "{}.{}".format)}

    def pruned(section: dict[str, Any], path: str) -> dict[str, Any]:
        return {
            name: pruned(value, f"{path}{name}.") if _is_a_section(name, value) else value
            for name, value in section.items()
            if path + name in kept
        }

    spec = Spec.model_validate({"data": {}} | pruned(job_mapping(job)["spec"], ""))
    usual = with_defaults(job.model_copy(update={"spec": spec}))
    return {name[:-1]: value for name, value in _flattened(job_mapping(usual)["spec"])}


def _is_a_section(name: str, value: Any) -> bool:
    return isinstance(value, dict) and name != "args"


def _flattened(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under its path, with a dot after every part."""
    for name, value in section.items():
        if _is_a_section(name, value):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}.", value


def _shown(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)
