"""Checks that a run can have a privacy guarantee, and finds what its model has spent so far."""

from fedfare_aggregator.checkpoints import Checkpoint
from fedfare_aggregator.inheritance import Parent, last_checkpoint
from fedfare_aggregator.privacy_ledger import LEDGER_FILE, Ledger
from fedfare_aggregator.private_mean import PrivateMean
from fedfare_core.data import DatasetInfo, cohort_size
from fedfare_core.errors import InputError
from fedfare_core.privacy import accounting
from fedfare_core.spec import Spec
from fedfare_core.store import Store


def open_private(
    spec: Spec,
    data: DatasetInfo,
    store: Store,
    start: Checkpoint | None,
    parent: Parent | None,
    *,
    is_same_job: bool,
) -> PrivateMean | None:
    """None for a job without differential privacy."""
    if not spec.is_differentially_private:
        return None
    assert spec.clients.count, "the job's defaults are filled in"
    ledger = _spent_so_far(spec, store if is_same_job else None, start, parent)
    private = PrivateMean(spec, cohort_size(spec.clients), spec.clients.count, ledger, store)
    if start is None:
        _check_guarantee(spec, data, private)
    return private


def _spent_so_far(
    spec: Spec, store: Store | None, start: Checkpoint | None, parent: Parent | None
) -> Ledger:
    """`store` is where this same job ran before. That counts even if no checkpoint is left."""
    own = Ledger.stored(store) if store else None
    if start and (own is None or own.last_round < start.progress.round):
        raise _unknown(store)
    if own or not parent:
        return own or Ledger()
    played = last_checkpoint(parent, spec.resume_from)[1].progress.round
    if (inherited := Ledger.stored(parent.store)) is None:
        raise InputError(
            f"resumeFrom: {spec.resume_from} trained without differential privacy, so no ε would "
            "hold for this model. If its data was public, name its model in model.weights."
        )
    if inherited.last_round < played:
        raise _unknown(parent.store)
    return inherited.model_copy(update={"last_round": played})


def _check_guarantee(spec: Spec, data: DatasetInfo, private: PrivateMean) -> None:
    """For a job that has not begun."""
    if data.fitted:
        raise InputError(
            f"{data.fitted[0]}: this would be fitted on the clients' rows, with no noise, which "
            f"voids differential privacy. Declare it{_others(data.fitted)} from public knowledge."
        )
    first = accounting.epsilon([*private.ledger.spent, private.each], private.delta)
    if spec.stop.epsilon and first > spec.stop.epsilon:
        raise InputError(
            f"stop.epsilon: the first round would bring ε to {first:.4g}, past "
            f"{spec.stop.epsilon:g}. Raise it, add noise, or sample fewer of the clients."
        )


def _unknown(store: Store | None) -> InputError:
    return InputError(
        f"{LEDGER_FILE} in {store} is gone or older than the checkpoint, so the privacy that is "
        "spent is not known. Restore it."
    )


def _others(fitted: list[str]) -> str:
    return f", and {len(fitted) - 1:,} more in data.schema," if len(fitted) > 1 else ""
