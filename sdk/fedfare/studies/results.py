"""Gathers what a study's folder holds, for the analysis."""

from collections.abc import Sequence

from fedfare.local.paths import anchored
from fedfare.studies.changes import DECIDE_THE_TEST_ROWS
from fedfare.studies.checks import sample_settings
from fedfare.studies.folder import StudyFolder
from fedfare.studies.stored import stored_run
from fedfare.studies.tuning import Tuning
from fedfare_core.studies import Run, StudyResults, Variant


def gather(
    tunings: Sequence[Tuning], folder: StudyFolder, notes: list[str], *, is_local: bool
) -> StudyResults:
    study, variants = tunings[0].cell.study, [_variant(each, folder) for each in tunings]
    if is_local:
        # So that the cheapest job runs from the study's folder.
        base = study.folder.resolve()
        variants = [each.model_copy(update={"job": anchored(each.job, base)}) for each in variants]
    sections = (each.job.spec.data.model_dump() for each in variants)
    if len({tuple(data[name] for name in DECIDE_THE_TEST_ROWS) for data in sections}) > 1:
        notes = [*notes, "The variants differ in their data, so not all share their test rows."]
    return StudyResults(
        name=study.metadata.name,
        description=study.spec.description,
        folds=study.spec.folds,
        score=study.spec.score,
        rope=study.spec.rope,
        target=study.spec.target,
        goal=study.spec.tuning.goal,
        variants=variants,
        notes=notes,
    )


def _variant(tuning: Tuning, folder: StudyFolder) -> Variant:
    cell, spec, chosen = tuning.cell, tuning.cell.study.spec, tuning.chosen()
    settings = sample_settings(cell) if chosen is None else chosen
    job, trials, runs = cell.job(settings), tuning.trials(), []
    for turn, place in cell.run_places.items():
        if chosen is not None:
            run = stored_run(folder, place, spec.target)
        elif tuning.is_over:
            cause = next((trial.message for trial in trials), "")
            run = Run(state="Failed", message=f"No trial of its search completed. {cause}".strip())
        else:
            run = Run(state="Unfinished", message="Its search has not finished.")
        own = {"repeat": turn.repeat, "fold": turn.fold, "seed": cell.seed(job, turn)}
        runs.append(run.model_copy(update=own))
    return Variant(
        name=cell.name,
        job=job,
        grid=dict(cell.grid),
        family=cell.family,
        trials=trials,
        runs=runs,
    )
