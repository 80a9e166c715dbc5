"""A plot of lines, bands and dots on zoomed axes, laid out in percent of its frame."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from markupsafe import Markup

from fedfare_dashboard.charts import COLOURS, Point, cut, spaced_ticks
from fedfare_dashboard.page import render
from fedfare_dashboard.scales import Axis, Scale, fit

Colour = int | Literal["ink", "faint"]

_NEAREST = 1.0  # in percent of the frame; a line needs no points closer than this
_FAINT_NEAREST = 3.0


@dataclass(frozen=True)
class Trace:
    """`band` is (x, low, high): an area under a `line`, and else a bar through each dot.

    Traces of one name share an entry in the legend, and one without a name has none.
    """

    name: str
    points: Sequence[Point]
    band: Sequence[tuple[float, float, float]] = ()
    dashed: bool = False
    line: bool = True
    dots: bool = False
    ring: bool = False
    colour: Colour | None = None
    tips: Sequence[str] = ()
    """What each dot says on hover."""


class Level(NamedTuple):
    """A dashed line across the plot."""

    y: float
    name: str
    colour: Colour | None = None


@dataclass(frozen=True)
class Plot:
    """With `categories`, x is an index into them. Without `y` the plot is a density.

    `y_span` replaces the span of the data, and what lies outside it is cut off.
    """

    title: str
    x: Axis
    y: Axis | None
    traces: Sequence[Trace]
    levels: Sequence[Level] = ()
    marks: Sequence[float] = ()
    categories: Sequence[str] = ()
    y_span: tuple[float, float] | None = None
    caption: str = ""


def figure(plot: Plot) -> Markup:
    """For a page. It stretches with the page while its text keeps its size."""
    return Markup(render("study_figure.html", plot=plot, **laid_out(plot)))


def laid_out(plot: Plot) -> dict[str, Any]:
    """What the template `study_marks.html` draws."""
    traces, levels = [_finite(trace) for trace in plot.traces], plot.levels
    across, up = _across(plot, traces), _up(plot, traces, levels)
    given = [trace.colour for trace in traces] + [level.colour for level in levels]
    colours = [_css(index if colour is None else colour) for index, colour in enumerate(given)]
    shapes = [
        _shape(trace, colour, across, up)
        for trace, colour in zip(traces, colours, strict=False)
        if trace.points or trace.band
    ]
    lines = [
        {"name": level.name, "colour": colour, "key": "dashed", "top": _top(up, level.y)}
        for level, colour in zip(levels, colours[len(traces) :], strict=True)
    ]
    entries = [entry for entry in (*shapes, *lines) if entry["name"]]
    legend = {entry["name"]: entry for entry in reversed(entries)}
    shapes.reverse()  # the first is drawn last, and so on top
    return {
        "shapes": sorted(shapes, key=lambda shape: shape["colour"] != "faint"),
        "levels": lines,
        "marks": [across.percent(mark) for mark in plot.marks],
        "legend": [legend[name] for name in dict.fromkeys(entry["name"] for entry in entries)],
        "x_label": across.label,
        "x_ticks": spaced_ticks([(across.percent(at), text) for at, text in across.ticks]),
        "y_label": up.label,
        "y_ticks": [(_top(up, at), text) for at, text in up.ticks],
    }


def _finite(trace: Trace) -> Trace:
    return replace(
        trace,
        points=[point for point in trace.points if math.isfinite(sum(point))],
        band=[edges for edges in trace.band if math.isfinite(sum(edges))],
    )


def _across(plot: Plot, traces: Sequence[Trace]) -> Scale:
    if count := len(plot.categories):
        ticks = [
            (float(i), cut(name, max(30 // count - 1, 8))) for i, name in enumerate(plot.categories)
        ]
        return Scale(plot.x.label, -0.5, count - 0.5, log=False, ticks=ticks)
    return fit(plot.x, [*(at[0] for one in traces for at in (*one.points, *one.band)), *plot.marks])


def _up(plot: Plot, traces: Sequence[Trace], levels: Sequence[Level]) -> Scale:
    if plot.y is None:
        return Scale("", 0, 1.05, log=False, ticks=[(0, "")])
    heights = [y for one in traces for _, y in one.points]
    edges = [y for one in traces for _, *both in one.band for y in both]
    # A band may pass the ends of what is possible, such as 100%, where no point does.
    if heights and min(heights) >= 0:
        most = 1 if max(heights) <= 1 else math.inf
        edges = [min(y, most) for y in edges if y > 0]
    span = plot.y_span or [*heights, *edges]
    return fit(replace(plot.y, zero=False), [*span, *(level.y for level in levels)])


def _shape(trace: Trace, colour: str, across: Scale, up: Scale) -> dict[str, Any]:
    def placed(points: Iterable[Point]) -> list[Point]:
        return [(round(across.percent(x), 1), _top(up, y)) for x, y in points]

    def path(points: Iterable[Point]) -> str:
        nearest = _FAINT_NEAREST if colour == "faint" else _NEAREST
        return " ".join(f"{x:g},{y:g}" for x, y in _spaced(placed(points), nearest))

    lows, highs = [(x, y) for x, y, _ in trace.band], [(x, y) for x, _, y in trace.band]
    dotted = trace.dots or trace.ring or not trace.line or len(trace.points) == 1
    spots = placed(trace.points) if dotted else []
    tips = trace.tips or [trace.name] * len(spots)
    bars = [] if trace.line else list(zip(placed(lows), placed(highs), strict=True))
    return {
        "name": trace.name,
        "colour": colour,
        "key": _key(trace),
        "line": path(trace.points) if trace.line and len(trace.points) > 1 else "",
        "band": f"{path(lows)} {path(reversed(highs))}" if trace.line and trace.band else "",
        "bars": [(x, min(low, 100), max(high, 0)) for (x, low), (_, high) in bars],
        "dots": [(x, y, tip) for (x, y), tip in zip(spots, tips, strict=False) if 0 <= y <= 100],
    }


def _key(trace: Trace) -> str:
    """Its sign in the legend."""
    if trace.ring:
        return "ring"
    if not trace.line:
        return "dot"
    if not trace.points:
        return "area"
    return "dashed" if trace.dashed else "solid"


def _spaced(points: Sequence[Point], nearest: float) -> list[Point]:
    kept = list(points[:1])
    for point in points[1:-1]:
        if math.dist(point, kept[-1]) >= nearest:
            kept.append(point)
    return kept + list(points[1:][-1:])


def _top(scale: Scale, value: float) -> float:
    return round(100 - scale.percent(max(value, scale.low) if scale.log else value), 1)


def _css(colour: Colour) -> str:
    return f"c{colour % COLOURS}" if isinstance(colour, int) else colour
