"""A study's curves, and its scores against cost and against ε."""

from collections.abc import Callable, Sequence
from typing import Literal

from fedfare_billing.money import dollars
from fedfare_core.quantities import size_text
from fedfare_core.studies.report import MeanPoint, StudyReport, VariantSummary
from fedfare_dashboard.charts import COLOURS, Point
from fedfare_dashboard.page import epsilon_text
from fedfare_dashboard.scales import Axis, dollar_tick, number_tick, percent_tick
from fedfare_dashboard.study_plot import Colour, Level, Plot, Trace

Against = Literal["rounds", "uploads", "bytes", "simulatedSeconds", "dollars"]
AGAINST: dict[Against, str] = {
    "rounds": "rounds",
    "uploads": "uploads",
    "bytes": "bytes, down and up",
    "simulatedSeconds": "simulated time",
    "dollars": "forecast dollars",
}
MOST_DRAWN = 40

_MOST_COLOURED = 8
_LOG_ABOVE = 20  # ends that lie further apart than this factor need a log scale
_ZOOM_FROM_POINTS = 20
_TIME_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60))
OTHERS = "Other variants"


def colours(report: StudyReport) -> dict[str, int]:
    """Of many variants only the cheapest, the best, the front and the next best get one."""
    names = [one.name for one in report.variants]
    if len(names) > COLOURS:
        ranked = [one.name for one in report.ranked]
        front = [one.name for one in report.ranked if one.on_front]
        first = [report.cheapest.variant] if report.cheapest else []
        kept = list(dict.fromkeys([*first, ranked[0], *front, *ranked]))[:_MOST_COLOURED]
        names = [name for name in ranked if name in kept]
    return {name: index for index, name in enumerate(names)}


def score_axis(report: StudyReport, rows: str = "Test") -> Axis:
    tick = percent_tick if report.measure.share else number_tick
    return Axis(f"{rows} {report.measure.name}", tick)


def spans_decades(values: Sequence[float]) -> bool:
    return bool(values) and 0 < _LOG_ABOVE * min(values) < max(values)


def curve_plot(report: StudyReport, against: Against) -> Plot:
    """Each variant's mean, with a band of one standard deviation."""
    palette, others = colours(report), [one.name for one in report.ranked[:MOST_DRAWN]]
    by_name = {one.name: one for one in report.variants}
    shown = [by_name[name] for name in dict.fromkeys([*palette, *others]) if by_name[name].curve]
    # Centralized training has epochs, but no uploads, no clock and one price.
    flat = [one for one in shown if one.centralized and against != "rounds"]
    curved = [one for one in shown if not any(one is it for it in flat)]
    axis, place = _x_axis(against, curved)
    traces = []
    for one in curved:
        name, colour = _styled(one, palette)
        points = [(x, p) for p in one.curve if (x := place(p)) is not None and (x or not axis.log)]
        band = [(x, p.score - p.sd, p.score + p.sd) for x, p in points if p.sd is not None]
        line = [(x, point.score) for x, point in points]
        traces.append(Trace(name, line, () if colour == "faint" else band, colour=colour))
    levels = [Level(one.score.mean, *_styled(one, palette)) for one in flat if one.score]
    return Plot(
        f"{report.measure.title} against {AGAINST[against]}",
        axis,
        score_axis(report),
        traces,
        [*levels, *_target(report)],
        y_span=None if axis.log else _after_the_start(curved, palette),
    )


def front_plot(report: StudyReport) -> Plot:
    """Each variant's score against the forecast for its whole run."""
    placed = {
        one.name: (float(one.effort.dollars), f"for {dollars(one.effort.dollars)}")
        for one in report.variants
        if one.effort and one.effort.dollars is not None
    }
    traces = _dots(report, placed)
    front = sorted(
        (placed[one.name][0], one.score.mean)
        for one in report.variants
        if one.on_front and one.score
    )
    if len(front) > 1:
        traces.append(Trace("The front", _staircase(front), colour="ink"))
    if (cheapest := report.cheapest) and report.target:
        name = f"{cheapest.variant}, stopped at the target: {dollars(cheapest.dollars)}"
        spot = [(float(cheapest.dollars), report.target)]
        traces.append(
            Trace(name, spot, line=False, ring=True, colour=colours(report)[cheapest.variant])
        )
    log = spans_decades([x for trace in traces for x, _ in trace.points])
    return Plot(
        f"{report.measure.title} against forecast cost",
        Axis("Forecast for the whole run", dollar_tick, log=log, zero=False),
        score_axis(report),
        traces,
        _target(report),
    )


def epsilon_plot(report: StudyReport) -> Plot:
    """The best federated variant without an ε is a level to hold the others against."""
    placed = {
        one.name: (one.epsilon, f"at ε {epsilon_text(one.epsilon)}")
        for one in report.variants
        if one.epsilon is not None
    }
    plain = [
        Level(one.score.mean, f"{one.name}, with no ε", colours(report).get(one.name, "ink"))
        for one in report.ranked
        if one.score and one.epsilon is None and not one.centralized
    ]
    return Plot(
        f"{report.measure.title} against ε",
        Axis("ε at the end of the run", log=spans_decades([x for x, _ in placed.values()])),
        score_axis(report),
        _dots(report, placed),
        plain[:1],
    )


def _dots(report: StudyReport, placed: dict[str, tuple[float, str]]) -> list[Trace]:
    palette, traces = colours(report), []
    for one in sorted(report.variants, key=lambda one: palette.get(one.name, COLOURS)):
        if one.score and one.name in placed:
            (x, where), mean, sd = placed[one.name], one.score.mean, one.score.sd
            name, colour = _styled(one, palette)
            bar = [(x, mean - sd, mean + sd)] if sd else []
            tip = f"{one.name}: {report.measure.text(mean)} {where}"
            traces.append(Trace(name, [(x, mean)], bar, line=False, colour=colour, tips=[tip]))
    return traces


def _x_axis(
    against: Against, variants: Sequence[VariantSummary]
) -> tuple[Axis, Callable[[MeanPoint], float | None]]:
    field, unit, size = against.replace("Seconds", "_seconds"), "seconds", 1
    ends = [float(end) for one in variants if (end := getattr(one.curve[-1], field))]
    if against == "simulatedSeconds":
        unit, size = next((u for u in _TIME_UNITS if max(ends, default=0) >= 3 * u[1]), (unit, 1))
    log, epochs = spans_decades(ends), any(one.centralized for one in variants)
    axes = {
        "rounds": Axis(
            "Rounds; epochs if centralized" if epochs else "Rounds", log=log, whole=True
        ),
        "uploads": Axis("Uploads", log=log, whole=True),
        "bytes": Axis("Bytes, down and up", size_text, log=log, whole=True),
        "simulatedSeconds": Axis(f"Simulated {unit}", log=log),
        "dollars": Axis("Forecast, if training stops there", dollar_tick, log=log, zero=False),
    }

    def place(point: MeanPoint) -> float | None:
        value = getattr(point, field)
        return None if value is None else float(value) / size

    return axes[against], place


def _after_the_start(
    variants: Sequence[VariantSummary], palette: dict[str, int]
) -> tuple[float, float] | None:
    """The span without each run's first tenth, whose steep climb would flatten all the rest."""
    named = [one.curve for one in variants if one.name in palette]
    if not named or min(map(len, named)) < _ZOOM_FROM_POINTS:
        return None
    scores = [p.score for curve in named for p in curve if p.rounds >= curve[-1].rounds / 10]
    scores += [one.curve[-1].score for one in variants]
    return min(scores), max(scores)


def _staircase(points: Sequence[Point]) -> list[Point]:
    steps = [points[0]]
    for x, y in points[1:]:
        steps += [(x, steps[-1][1]), (x, y)]
    return steps


def _styled(variant: VariantSummary, palette: dict[str, int]) -> tuple[str, Colour]:
    return (variant.name, palette[variant.name]) if variant.name in palette else (OTHERS, "faint")


def _target(report: StudyReport) -> list[Level]:
    target = report.target
    return [Level(target, f"Target, {percent_tick(target)}", "ink")] if target else []
