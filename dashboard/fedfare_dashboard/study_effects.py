"""A plot for each setting that a grid or a search varied."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

from pydantic import JsonValue

from fedfare_billing.money import dollars
from fedfare_core.quantities import count_text
from fedfare_core.studies.effects import Effect, number_of, value_text
from fedfare_core.studies.report import StudyReport
from fedfare_dashboard.scales import Axis, dollar_tick
from fedfare_dashboard.study_charts import OTHERS, colours, score_axis, spans_decades
from fedfare_dashboard.study_plot import Colour, Plot, Trace

_MOST_APART = 16  # with more searched effects, the variants share each setting's plot
_MOST_DOTS = 200  # in one plot; the lines still rest on every trial


class _Seen(NamedTuple):
    """A trial of the search, or a variant of the grid."""

    value: JsonValue
    score: float | None
    chosen: bool = False


def effect_plots(report: StudyReport) -> list[Plot]:
    effects = [one for one in report.effects if any(level.count for level in one.levels)]
    searched = [one for one in effects if one.source == "search"]
    together: dict[tuple[str, str, str], list[Effect]] = defaultdict(list)
    for one in effects:
        apart = one.source == "search" and len(searched) <= _MOST_APART
        together[one.source, one.setting, one.within if apart else ""].append(one)
    return [_plot(report, alike) for alike in together.values()]


def _plot(report: StudyReport, effects: Sequence[Effect]) -> Plot:
    setting, searched = effects[0].setting, effects[0].source == "search"
    seen = [list(_seen(report, effect)) for effect in effects]
    everything = [one for found in seen for one in found]
    levels = [level for effect in effects for level in effect.levels]
    labels = [*(level.label for level in levels), *(value_text(one.value) for one in everything)]
    numeric = all(level.at is not None for level in levels)
    categories = [] if numeric else list(dict.fromkeys(labels))

    def place(value: JsonValue) -> float:
        return float(categories.index(value_text(value))) if categories else number_of(value) or 0.0

    every, palette, traces = len(everything) // _MOST_DOTS + 1, colours(report), []
    for index, (effect, found) in enumerate(zip(effects, seen, strict=True)):
        uncoloured: Colour = "faint" if len(effects) > 1 else 0
        colour = palette.get(effect.within, uncoloured) if searched else index
        shown = [one for at, one in enumerate(found) if one.chosen or at % every == 0]
        means = sorted(
            (place(level.label if categories else level.at), level.mean)
            for level in effect.levels
            if level.mean is not None
        )
        traces.append(Trace(OTHERS if colour == "faint" else effect.within, means, colour=colour))
        traces += _dots(shown, place, _wording(report, effect), colour)
    numbers = [place(one.value) for one in everything]
    return Plot(
        f"{setting}, {'searched' if searched else 'in the grid'}",
        Axis(
            setting, log=spans_decades(numbers), whole=all(n % 1 == 0 for n in numbers), zero=False
        ),
        _goal_axis(report) if searched else score_axis(report),
        traces,
        marks=sorted({place(one.value) for one in everything[::every] if one.score is None}),
        categories=categories,
        caption=_caption(effects, _wording(report, effects[0])),
    )


def _seen(report: StudyReport, effect: Effect) -> Iterator[_Seen]:
    for one in report.variants:
        if effect.source == "search" and one.name == effect.within:
            for trial in one.trials:
                if effect.setting in trial.settings:
                    yield _Seen(trial.settings[effect.setting], trial.score, trial.chosen)
        elif effect.source == "grid" and one.family == effect.within and effect.setting in one.grid:
            yield _Seen(one.grid[effect.setting], one.score.mean if one.score else None)


def _dots(
    seen: Sequence[_Seen],
    place: Callable[[JsonValue], float],
    text: Callable[[float], str],
    colour: Colour,
) -> Iterator[Trace]:
    for ring in (False, True):
        scored = [(v, s) for v, s, chosen in seen if s is not None and (chosen or not ring)]
        spots = [(place(value), score) for value, score in scored]
        tips = [f"{value_text(value)}: {text(score)}" for value, score in scored]
        yield Trace("", spots, line=False, ring=ring, colour=colour, tips=tips)


def _wording(report: StudyReport, effect: Effect) -> Callable[[float], str]:
    if effect.source == "grid" or report.goal == "accuracy":
        return report.measure.text
    if report.goal == "cost":
        return lambda cost: dollars(Decimal(cost))
    return lambda rounds: f"{count_text(rounds)} rounds"


def _goal_axis(report: StudyReport) -> Axis:
    return {
        "accuracy": score_axis(report, "Validation"),
        "rounds": Axis("Rounds to the target, on validation rows"),
        "cost": Axis("Forecast to the target, on validation rows", dollar_tick),
    }[report.goal]


def _caption(effects: Sequence[Effect], text: Callable[[float], str]) -> str:
    """Tells of the effect that is largest."""
    ranked = [
        (sorted((lv.mean, lv.label) for lv in effect.levels if lv.mean is not None), effect.within)
        for effect in effects
    ]
    means, within = max(ranked, key=lambda entry: entry[0][-1][0] - entry[0][0][0])
    low, high = (f"{label} ({text(mean)})" for mean, label in (means[0], means[-1]))
    whose = f"It matters most for {within}, whose mean" if len(effects) > 1 else "The mean"
    sentences = [f"{whose} is highest at {high} and lowest at {low}."]
    if len(means) == 1:
        sentences = [f"Only {low} has a score."]
    elif means[0][0] == means[-1][0]:
        sentences = ["The scores show no difference."]
    if unscored := sum(level.unscored for effect in effects for level in effect.levels):
        sentences.append(f"Dotted lines mark the {unscored:,} with no score.")
    return " ".join(sentences)
