"""From a study's results to its report: the verdicts, the front, and the cheapest variant."""

from collections.abc import Iterator, Sequence
from decimal import Decimal

from fedfare_core.spec import with_sections
from fedfare_core.studies.effects import effects_of
from fedfare_core.studies.measures import ACCURACY, RMSE, Measure
from fedfare_core.studies.pairs import Pair, Scores, every_pair, listed, standing
from fedfare_core.studies.report import Cheapest, StudyReport, VariantSummary
from fedfare_core.studies.results import StudyResults
from fedfare_core.studies.summaries import Price, summary_of

_USUAL_ROPE = 0.01


def analyse(study: StudyResults, price: Price) -> StudyReport:
    """The variants have one `data.task`, and a regression has no target."""
    measure = RMSE if study.variants[0].job.spec.data.task == "regression" else ACCURACY
    variants = [summary_of(variant, study, price) for variant in study.variants]
    means = {one.name: one.score.mean for one in variants if one.score}
    usual_rope = _USUAL_ROPE * (1 if measure.share else min(means.values(), default=1))
    rope = usual_rope if study.rope is None else study.rope
    scores: dict[str, Scores] = {
        one.name: {(run.repeat, run.fold): run.score for run in one.runs} for one in variants
    }
    pairs = every_pair(scores, study.folds, rope, measure)
    front = _front(variants, measure)
    return StudyReport(
        name=study.name,
        description=study.description,
        measure=measure,
        score=study.score,
        folds=study.folds,
        rope=rope,
        target=study.target,
        goal=study.goal,
        conclusion=_conclusion(means, pairs, measure),
        cheapest=_cheapest(variants, study),
        notes=[*study.notes, *_unfinished(variants)],
        variants=[one.model_copy(update={"on_front": one.name in front}) for one in variants],
        pairs=pairs,
        effects=effects_of(study.variants, means),
    )


def by_cost_to_target(variants: Sequence[VariantSummary]) -> list[tuple[Decimal, VariantSummary]]:
    """Those that reached the target in any run, the cheapest first. Fewer bytes break a tie."""
    found = [
        (effort.dollars, effort.bytes, place)
        for place, one in enumerate(variants)
        if (effort := one.to_target) and effort.dollars is not None
    ]
    return [(dollars, variants[place]) for dollars, _, place in sorted(found)]


def surely_cheaper(one: VariantSummary, other: VariantSummary, folds: int | None) -> bool:
    """The same test on each run's cost to the target, with no rope."""
    costs: dict[str, Scores] = {
        variant.name: {
            (run.repeat, run.fold): float(run.to_target.dollars)
            for run in variant.runs
            if run.to_target and run.to_target.dollars is not None
        }
        for variant in (one, other)
    }
    (pair,) = every_pair(costs, folds, 0, Measure(name="cost", lower_is_better=True))
    return pair.winner == one.name


def _front(variants: Sequence[VariantSummary], measure: Measure) -> set[str]:
    """The variants that no other beats in score or in cost without losing in the other."""
    worth = {
        one.name: (measure.merit(one.score.mean), -one.effort.dollars)
        for one in variants
        if one.score and one.effort and one.effort.dollars is not None
    }
    return {
        name
        for name, own in worth.items()
        if not any(it != own and it[0] >= own[0] and it[1] >= own[1] for it in worth.values())
    }


def _cheapest(variants: Sequence[VariantSummary], study: StudyResults) -> Cheapest | None:
    """A variant that failed, or missed the target in any run, is not one to recommend."""
    for dollars, one in by_cost_to_target(variants):
        if one.reached == one.ended:
            job = next(variant.job for variant in study.variants if variant.name == one.name)
            stop = job.spec.stop.model_copy(update={"accuracy": study.target})
            return Cheapest(variant=one.name, dollars=dollars, job=with_sections(job, stop=stop))
    return None


def _conclusion(means: dict[str, float], pairs: Sequence[Pair], measure: Measure) -> str:
    if not means:
        return "No run has a score, so there is no verdict."
    best = max(means, key=lambda name: measure.merit(means[name]))
    score = measure.text(means[best])
    if not pairs:
        return f"{best} has a mean {measure.name} of {score}. There is no other variant to compare."
    return f"{best} has the best mean {measure.name}, {score}. {standing(best, pairs)}"


def _unfinished(variants: Sequence[VariantSummary]) -> Iterator[str]:
    planned = sum(len(one.runs) for one in variants)
    for state, what in (("Failed", "failed"), ("Unfinished", "did not finish")):
        if counts := {one.name: count for one in variants if (count := one.count(state))}:
            names = listed([f"{count:,} of {name}" for name, count in counts.items()])
            yield (
                f"{sum(counts.values()):,} of {planned:,} runs {what}: {names}. "
                "Means and verdicts rest on the others."
            )
