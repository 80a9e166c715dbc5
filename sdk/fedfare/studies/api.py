"""The Python way to run a study."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

from fedfare.api import plain_values
from fedfare.studies.conductor import Watcher
from fedfare.studies.reading import Study, load_study, parse_study
from fedfare.studies.running import Site, ThisMachine, checked, run_study
from fedfare.studies.terminal import Terminal
from fedfare_core.errors import InputError
from fedfare_core.studies.report import StudyReport


def study(
    study: str | PathLike[str] | Mapping[str, Any],
    out: str | PathLike[str] | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    only: str | Sequence[str] = (),
    workers: int | None = None,
    cluster: bool = False,
    progress: bool = True,
) -> StudyReport:
    """Run a study, or go on with it, as `fedfare study` does.

    Args:
        study: A study file's path, or its content. In content, relative paths start at the working
            folder.
        out: The study's folder (`runs/NAME`).
        overrides: Fields to change, such as `{"repeats": 1, "job.stop.rounds": 5}`.
        only: Names or patterns of the variants to run now (all).
        workers: How many runs go at once (one a core; four on a cluster).
        cluster: Run the jobs as FLJobs, on the cluster of the current kubeconfig.
        progress: Show progress on standard error.

    Returns:
        The analysis, as in `report.json`. It lists the runs that failed, and those that a spent
        budget left unfinished.

    Raises:
        InputError: The study, a variant or its data is wrong, or `out` holds another study.
        KeyboardInterrupt: Once the runs have saved their state, and the report is written.
    """
    changes = plain_values(overrides or {})
    if isinstance(study, str | PathLike):
        loaded = load_study(Path(study), changes)
    else:
        loaded = parse_study(plain_values(study), changes)
    patterns = [only] if isinstance(only, str) else only
    with Terminal() if progress else nullcontext(Watcher()) as watcher:
        plan = checked(loaded, Path(out) if out else None, patterns, site_of(loaded, cluster))
        finished = run_study(plan, workers, watcher)
    if finished.ending == "Interrupted":
        raise KeyboardInterrupt
    return finished.report


def site_of(
    study: Study, cluster: bool, namespace: str | None = None, context: str | None = None
) -> Site:
    if not cluster:
        if namespace or context:
            raise InputError("--namespace and --context choose a cluster. Add --cluster.")
        return ThisMachine(study)
    from fedfare.cluster.study_site import Cluster  # loads the Kubernetes client

    return Cluster(study, namespace, context)
