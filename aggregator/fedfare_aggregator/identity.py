"""Tells a job that may resume in a folder from one that would overwrite another's work."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from fedfare_aggregator import checkpoints
from fedfare_core.documents import Document
from fedfare_core.errors import InputError
from fedfare_core.outputs import RESULT_FILE, ROUNDS_FILE
from fedfare_core.spec import FLJob, job_mapping
from fedfare_core.spec.job import MUTABLE_FIELDS
from fedfare_core.store import MissingKeyError, Store

IDENTITY_FILE = "run.json"

# These are compared by content, so that a project may be moved.
_PLACES = ("data.source", "data.test", "data.client", "model.weights", "simulation.trace", "code")


class Identity(Document):
    """The fields that define the training, and digests of the files that they name."""

    fields: dict[str, Any]
    contents: dict[str, str]

    @classmethod
    def of(cls, job: FLJob, contents: dict[str, bytes]) -> "Identity":
        spec = {k: v for k, v in job_mapping(job)["spec"].items() if k not in MUTABLE_FIELDS}
        fields = {"metadata.name": job.metadata.name}
        for name, value in _flattened(spec):
            if not name.startswith(tuple(f"{place}." for place in _PLACES)):
                fields[name[:-1]] = value.split(":")[-1] if name.endswith(".factory.") else value
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
        return cls(fields=fields, contents=digests)

    @classmethod
    def stored(cls, store: Store) -> "Identity | None":
        try:
            return cls.from_json(store.get(IDENTITY_FILE), f"{IDENTITY_FILE} in {store}")
        except MissingKeyError:
            return None

    def differences(self, earlier: "Identity") -> dict[str, str]:
        """Each field or content that differs, with a phrase that says how."""
        found = {
            name: f"{name} was {_shown(earlier.fields.get(name))} and is now "
            f"{_shown(self.fields.get(name))}"
            for name in earlier.fields | self.fields
            if earlier.fields.get(name) != self.fields.get(name)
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
                "in another folder. Only stop, checkpoint, forecast and budget may change."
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


def _flattened(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under its path, with a dot after every part."""
    for name, value in section.items():
        if isinstance(value, dict) and name != "args":
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}.", value


def _shown(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)
