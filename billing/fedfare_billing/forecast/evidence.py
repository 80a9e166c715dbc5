"""What a job, and a run of it, say about a fleet."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from fedfare_billing.prices.catalogue import DAY
from fedfare_core.outputs import RoundRecord
from fedfare_core.spec import FLJob, with_defaults


@dataclass(frozen=True)
class Evidence:
    """`values` replace defaults. `model_shares` are sizes that grow with the model's."""

    values: dict[str, Any] = field(default_factory=dict)
    model_shares: dict[str, Fraction] = field(default_factory=dict)
    measured: frozenset[str] = frozenset()
    cohort: int | None = None
    notes: tuple[str, ...] = ()


def evidence_of(
    job: FLJob, model_bytes: int, records: Sequence[RoundRecord] = (), target: float | None = None
) -> Evidence:
    """`records` are the rounds of a finished run, and `target` the accuracy that ends training."""
    values: dict[str, Any] = {"model_size": model_bytes}
    if job.spec.algorithm.name == "centralized":
        note = "The job is centralized, so it gives the model's size and nothing about rounds."
        return Evidence(values, notes=(note,))
    target = target or job.spec.stop.accuracy
    if records:
        return _measured(model_bytes, records, target)
    if rounds := with_defaults(job).spec.stop.rounds:
        values["rounds"] = rounds
    if target is None:
        return Evidence(values)
    note = f"The rounds to an accuracy of {_percent(target)} are known once the job has run."
    return Evidence(values, notes=(note,))


def _measured(model_bytes: int, records: Sequence[RoundRecord], target: float | None) -> Evidence:
    counted, note = _up_to_target(records, target)
    last = counted[-1]
    selected = sum(record.selected for record in counted)
    reported = sum(record.reported for record in counted)
    values: dict[str, Any] = {"model_size": model_bytes, "rounds": last.round}
    shares = {}
    if 0 < reported <= selected and model_bytes > 0:
        values["lost_updates"] = Fraction(selected - reported, selected)
        down, up = sum(r.bytes_down for r in counted), sum(r.bytes_up for r in counted)
        shares["download_size"] = Fraction(down, selected * model_bytes)
        shares["update_size"] = Fraction(up, reported * model_bytes)
    if last.simulated_seconds > 0:  # 0 means that no devices were simulated
        values["rounds_per_day"] = last.round * DAY / Fraction(str(last.simulated_seconds))
    cohort = round(reported / len(counted))
    return Evidence(values, shares, frozenset({*values, *shares}), cohort, (note,))


def _up_to_target(
    records: Sequence[RoundRecord], target: float | None
) -> tuple[Sequence[RoundRecord], str]:
    if target is None:
        return records, "There is no target accuracy, so all of the run's rounds count."
    for index, record in enumerate(records):
        if (record.test_accuracy or 0) >= target:
            note = f"The run first reached {_percent(target)} in round {record.round:,}."
            return records[: index + 1], note
    best = max((r.test_accuracy for r in records if r.test_accuracy is not None), default=None)
    if best is None:
        return records, "The run has no accuracy to hold against the target, so all rounds count."
    return records, (
        f"The run never reached {_percent(target)}; its best was {_percent(best)}. "
        "Its rounds, and so this forecast, are a lower bound."
    )


def _percent(fraction: float) -> str:
    return f"{fraction * 100:.4g}%"
