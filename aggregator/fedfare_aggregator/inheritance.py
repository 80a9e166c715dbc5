"""`resumeFrom`: a job starts from the last checkpoint of another."""

from dataclasses import replace

from fedfare_aggregator.books import Books
from fedfare_aggregator.checkpoints import Checkpoint, Checkpoints
from fedfare_aggregator.history import History
from fedfare_aggregator.identity import Identity
from fedfare_aggregator.progress import stop_reason
from fedfare_core.errors import InputError
from fedfare_core.outputs import RESULT_FILE, Result
from fedfare_core.spec import Spec
from fedfare_core.store import MissingKeyError, Store
from fedfare_core.tensors import Tensors

# Moments and clients' states still mean the same after a change to these.
_KEEPS_STATE = ("metadata.", "resumeFrom", "evaluate.", "model.", "local.learningRate")


def inherit(
    spec: Spec, identity: Identity, first: Tensors, parent: Store, store: Store
) -> Checkpoint:
    """The parent's last checkpoint, with its history and what it points to copied over."""
    name = spec.resume_from
    earlier, start = _finished(parent, name)
    model, frozen = start.tensors.part("model"), start.tensors.part("frozen")
    if _layout(Tensors(model | frozen)) != _layout(first):
        raise InputError(f"resumeFrom: {name} has another model. Copy its model section.")
    changed = identity.differences(earlier)
    if "the data" in changed:
        start = replace(start, progress=start.progress.without_scores())
    if not all(field.startswith(_KEEPS_STATE) for field in changed):
        books = Books(clock=start.books.clock, turns=start.books.turns)
        start = replace(start, tensors=Tensors.join(model=model, frozen=frozen), books=books)
    if ending := stop_reason(spec.stop, start.progress):
        raise InputError(
            f"stop: the rounds of {name} count too, and it has met this already. {ending.message} "
            "Raise stop."
        )
    for key in {*History(parent, start.progress.round).keys(), *start.books.blobs()}:
        store.put(key, parent.get(key))
    return start


def _finished(parent: Store, name: str | None) -> tuple[Identity, Checkpoint]:
    try:
        result = Result.from_json(parent.get(RESULT_FILE), f"{RESULT_FILE} in {parent}")
    except MissingKeyError:
        raise InputError(f"resumeFrom: {name} is not a finished job ({parent}).") from None
    identity, checkpoint = Identity.stored(parent), Checkpoints(parent).latest()
    if result.state == "Suspended" or identity is None or checkpoint is None:
        raise InputError(f"resumeFrom: {name} has not finished, or left no checkpoint.")
    return identity, checkpoint


def _layout(tensors: Tensors) -> dict[str, object]:
    return {name: (array.shape, array.dtype) for name, array in tensors.items()}
