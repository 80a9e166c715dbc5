"""Puts a forecast together: the three bills, the answers, and every assumption behind them."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path

from pydantic.alias_generators import to_camel

from fedfare_billing.bill import Bill
from fedfare_billing.forecast import sweeps
from fedfare_billing.forecast.evidence import Model
from fedfare_billing.forecast.fleet import KINDS
from fedfare_billing.forecast.inputs import Inputs
from fedfare_billing.forecast.pricing import Costs, Lines, by_part
from fedfare_billing.forecast.result import Assumption, Federated, FleetForecast, PartCost
from fedfare_billing.periods import DAY
from fedfare_core.outputs import RoundRecord
from fedfare_core.quantities import count_text
from fedfare_core.spec import FLJob

_FLAT_NOTE = (
    "This book has flat prices, each in place of a group of lines. What only those lines depend "
    "on (servers, disks, NAT, DNS, check-ins, plans, updates, labels) then changes nothing in them."
)


def forecast_job(
    job: FLJob, model: Model, records: Sequence[RoundRecord] = (), folder: Path | None = Path()
) -> FleetForecast:
    """The forecast of a job. Give `records` once it has finished, and they replace guesses.

    A price book that the job names by a relative path starts at `folder`. With None,
    no file is opened for the job's author.
    """
    return forecast(Inputs.of({}, job, model, records, folder))


def forecast(inputs: Inputs) -> FleetForecast:
    def bill(lines: Lines, *notes: str) -> Bill:
        return Bill.of(inputs.book.used, (line for _, line in lines), notes)

    costs = sweeps.costs_of(inputs)
    assumptions = list(_assumptions(inputs))
    return FleetForecast(
        prices=inputs.book.used,
        days=float(costs.period.seconds / DAY),
        training_days=float(inputs.fleet.training_seconds / DAY),
        federated=Federated(
            total=costs.federated,
            training=bill(costs.training),
            deployment=bill(costs.deployment, *_deployment_notes(inputs)),
        ),
        centralized=bill(costs.centralized),
        break_even_model_bytes=sweeps.break_even(inputs),
        parts=_parts(costs),
        largest_cost=sweeps.largest_cost(inputs, costs),
        retraining=sweeps.retraining(inputs),
        vary=sweeps.varied(inputs),
        assumptions=assumptions,
        measured=[entry.name for entry in assumptions if entry.source == "measured"],
        notes=[*_book_notes(inputs, costs), *_evidence_notes(inputs)],
    )


def _parts(costs: Costs) -> list[PartCost]:
    federated, centralized = by_part(costs.training + costs.deployment), by_part(costs.centralized)
    return [
        PartCost(
            part=part.value,
            federated=federated.get(part, Decimal(0)),
            centralized=centralized.get(part, Decimal(0)),
        )
        for part in federated | centralized
    ]


def _assumptions(inputs: Inputs) -> Iterator[Assumption]:
    for name, kind in KINDS.items():
        value = getattr(inputs.fleet, name)
        yield Assumption(
            name=to_camel(name),
            value=sweeps.json_value(value),
            text=kind.show(value),
            source=inputs.source(name),
        )
    if (target := inputs.given.target_accuracy) is not None:
        source = inputs.source("target_accuracy")
        yield Assumption(name="targetAccuracy", value=target, text=f"{target:g}", source=source)
    book = inputs.book
    text = f"{book.used}; its GB is {book.gb_bytes:,} bytes and its month {book.month_hours} hours"
    yield Assumption(name="prices", value=book.name, text=text, source=inputs.source("prices"))
    for server in inputs.fleet.servers:
        name = f"servers.{server.role}"
        yield Assumption(name=name, value=str(server), text=str(server), source=inputs.source(name))


def _deployment_notes(inputs: Inputs) -> Iterator[str]:
    if inputs.fleet.rollouts == 0:
        yield "The model is not rolled out."
    elif inputs.fleet.rollout == "release":
        yield "The model rides on an app or firmware release, whose delivery is paid for anyway."


def _book_notes(inputs: Inputs, costs: Costs) -> Iterator[str]:
    book = inputs.book
    if book.fitted:
        yield f"The price book {book.name} is fitted. {book.source}".strip()
    if any(key.startswith("flat-") for key in book.prices):
        yield _FLAT_NOTE
    if costs.period.months > 1:
        yield (
            f"Training lasts {count_text(costs.period.seconds / DAY)} days, more than a month. "
            "Both sides are priced for that whole length, and tiers start again each month."
        )


def _evidence_notes(inputs: Inputs) -> Iterator[str]:
    evidence, fleet = inputs.evidence, inputs.fleet
    yield from evidence.notes
    for name, measured in evidence.values.items():
        if name in evidence.measured and measured != getattr(fleet, name):
            show = KINDS[name].show
            yield (
                f"{to_camel(name)} is set to {show(getattr(fleet, name))}, "
                f"in place of the {show(measured)} that the run measured."
            )
    if (arriving := fleet.registered * (1 - fleet.lost_updates)) < fleet.devices_per_round:
        yield (
            f"Too few devices are registered to make up for lost updates: a round gets "
            f"{count_text(arriving)} of the {fleet.devices_per_round:,} that it waits for."
        )
    if inputs.source("rounds") == "measured" and evidence.cohort != fleet.devices_per_round:
        yield (
            f"The run's cohort was {evidence.cohort:,}. With {fleet.devices_per_round:,} "
            "devices a round, training may need another number of rounds."
        )
