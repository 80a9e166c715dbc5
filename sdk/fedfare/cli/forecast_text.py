"""A forecast for the terminal: its assumptions and lines first, and the answers last, in view."""

import textwrap
from collections.abc import Iterator
from decimal import Decimal

from fedfare.cli.tables import printable, table
from fedfare_billing.bill import Bill
from fedfare_billing.forecast import FleetForecast, wording
from fedfare_billing.forecast.result import Sweep
from fedfare_billing.money import dollars, exact_dollars
from fedfare_core.quantities import count_text

_WIDTH = 100
_BAR_WIDTH = 40


def forecast_text(forecast: FleetForecast) -> str:
    return "\n\n".join(_blocks(forecast))


def _blocks(forecast: FleetForecast) -> Iterator[str]:
    fitted = " (fitted constants)" if forecast.prices.fitted else ""
    assumptions = [(entry.name, entry.source, entry.text) for entry in forecast.assumptions]
    yield f"Assumptions\n{table(assumptions, '<<<')}"
    yield _bill(f"Federated training{fitted}", forecast.federated.training)
    yield _bill("Federated deployment", forecast.federated.deployment)
    yield _bill(f"Centralized{fitted}", forecast.centralized)
    retraining = _sweep(forecast.retraining, "Times a month")
    yield f"Retraining, with a rollout each time{fitted}\n{retraining}"
    for note in forecast.notes:
        yield _paragraph(f"Note: {note}")
    yield _paragraph(wording.scope(forecast), wording.measured(forecast))
    federated = forecast.federated
    split = f"{dollars(federated.training.total)} to train, "
    split += f"{dollars(federated.deployment.total)} to deploy"
    totals = [
        ("Federated", dollars(federated.total), split),
        ("Centralized", dollars(forecast.centralized.total), ""),
    ]
    yield table(totals, "<><")
    yield _paragraph(wording.comparison(forecast), wording.break_even(forecast))
    if largest := forecast.largest_cost:
        cuts = [(cut.change, f"saves {dollars(cut.saving)}", cut.options) for cut in largest.cuts]
        yield f"{_paragraph(wording.largest_cost(largest))}\n{table(cuts, '<><')}".rstrip()
    for varied in forecast.vary:
        name = printable(wording.input_name(varied))
        yield f"Varying {name}{fitted}\n{_sweep(varied, name.capitalize())}"
        yield _bars(varied)


def _bill(title: str, bill: Bill) -> str:
    rows = [
        (
            line.item,
            count_text(float(line.quantity)),
            line.unit,
            f"× {exact_dollars(line.unit_price)}",
            dollars(line.cost),
            line.note,
        )
        for line in bill.lines
    ]
    lines = table([*rows, ("Total", "", "", "", dollars(bill.total), "")], "<><<><")
    return "\n".join([title, lines, *(f"  {note}" for note in bill.notes)])


def _sweep(sweep: Sweep, heading: str) -> str:
    rows = [
        (
            row.text,
            *map(dollars, (row.training, row.deployment, row.federated, row.centralized)),
            wording.longer_period(row.days),
        )
        for row in sweep.rows
    ]
    header = (heading, "Training", "Deployment", "Federated", "Centralized", "")
    return table([header, *rows], "<>>>><")


def _bars(sweep: Sweep) -> str:
    longest = max(max(row.federated, row.centralized) for row in sweep.rows) or Decimal(1)
    rows = [
        (label, side, f"{mark * round(_BAR_WIDTH * cost / longest)} {dollars(cost)}")
        for row in sweep.rows
        for label, side, mark, cost in (
            (row.text, "federated", "█", row.federated),
            ("", "centralized", "░", row.centralized),
        )
    ]
    return table(rows, "<<<")


def _paragraph(*sentences: str) -> str:
    return textwrap.fill(printable(" ".join(sentences)), _WIDTH, break_on_hyphens=False)
