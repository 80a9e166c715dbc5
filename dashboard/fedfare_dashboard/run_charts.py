"""The charts of a run."""

from collections.abc import Sequence

from markupsafe import Markup

from fedfare_core.outputs import PartitionSummary, RoundRecord
from fedfare_core.spec import FLJob
from fedfare_dashboard.charts import COLOURS, Series, Stack, column_chart, line_chart
from fedfare_dashboard.scales import Axis, percent_tick

_LOG_ABOVE = 100  # a loss that spans more than this factor is drawn on a log scale


def curves(job: FLJob, records: Sequence[RoundRecord]) -> list[Markup]:
    """A chart for each measure that the run has: a regression has an error and no accuracy."""
    centralized = job.spec.algorithm.name == "centralized"
    x = Axis("Epoch" if centralized else "Round", whole=True)
    during = "Training rows" if centralized else "Clients, during training"

    def series(name: str, field: str) -> Series:
        values = ((record.round, getattr(record, field)) for record in records)
        return Series(name, [(number, value) for number, value in values if value is not None])

    accuracy = [series("Test rows", "test_accuracy"), series(during, "train_accuracy")]
    loss = [series("Test rows", "test_loss"), series(during, "train_loss")]
    losses = [value for one in loss for _, value in one.points] or [0]
    charts = [
        ("Accuracy", accuracy, Axis("Share of rows that are right", percent_tick)),
        ("Error", [series("Test rows", "test_rmse")], Axis("RMSE, in the label's unit")),
        ("Loss", loss, Axis("Mean loss", log=max(losses) > _LOG_ABOVE * min(losses))),
    ]
    return [
        line_chart(title, lines, x, y)
        for title, lines, y in charts
        if any(line.points for line in lines)
    ]


def partition_chart(partition: PartitionSummary) -> Markup:
    """Rows of each shown client, by class. The rarest classes share the last colour."""
    title = "Rows of each client"
    if len(partition.shown) < partition.clients:
        title = f"Rows of {len(partition.shown):,} of the {partition.clients:,} clients"
    legend, counts = _by_colour(partition)
    stacks = [
        Stack(name, values, f"{size:,} rows")
        for name, size, values in zip(partition.shown, partition.shown_sizes, counts, strict=False)
    ]
    by_class = ", by class" if legend else ""
    return column_chart(title + by_class, stacks, legend, "Client", Axis("Rows", whole=True))


def _by_colour(partition: PartitionSummary) -> tuple[list[str], list[list[int]]]:
    classes, counts = partition.classes, partition.label_counts
    if not classes:
        return [], [[size] for size in partition.shown_sizes]
    if len(classes) <= COLOURS:
        return classes, counts
    totals = [sum(column) for column in zip(*counts, strict=False)][: len(classes)]
    own = sorted(sorted(range(len(totals)), key=lambda index: -totals[index])[: COLOURS - 1])
    kept = [[row[index] for index in own] for row in counts]
    return (
        [*(classes[index] for index in own), f"{len(classes) - len(own):,} other classes"],
        [[*shown, sum(row) - sum(shown)] for shown, row in zip(kept, counts, strict=True)],
    )
