"""Runs a paper's studies, each in a folder of its own, and writes the findings beside them."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedfare.reproductions.catalogue import FACE_AGE, Paper, Part
from fedfare.reproductions.findings import Findings
from fedfare.reproductions.reporting import FINDINGS_FILE, report
from fedfare.studies.api import site_of
from fedfare.studies.reading import Study, parse_study
from fedfare.studies.running import Finished, checked, run_study
from fedfare.studies.terminal import Terminal
from fedfare_core.data import LocalLocator, prepare
from fedfare_core.errors import InputError
from fedfare_core.spec.data import Data
from fedfare_core.spec.yaml_text import read_yaml
from fedfare_core.store import FolderStore

_QUICK_NOTE = (
    "This is the quick form, on a small part of the paper's budget. Its accuracies and rounds "
    "cannot be compared with the published ones."
)


@dataclass(frozen=True)
class Request:
    paper: Paper
    out: Path
    part_names: Sequence[str]
    quick: bool
    overrides: Mapping[str, Any]
    images: str | None
    workers: int | None
    cluster: bool
    namespace: str | None
    context: str | None


def reproduce(request: Request) -> tuple[Findings, list[Finished]]:
    """Every part is checked before the first one starts."""
    plans, finished = {}, []
    for part in _parts(request):
        study = _study(part, request)
        site = site_of(study, request.cluster, request.namespace, request.context)
        plans[part.name] = checked(study, request.out / part.name, [], site)
    for name, plan in plans.items():
        print(f"{request.paper.name}: {name}", file=sys.stderr)
        with Terminal() as terminal:
            finished.append(run_study(plan, request.workers, terminal))
        if finished[-1].ending == "Interrupted":
            break
    notes = list(_notes(request, finished))
    findings, figures = report(request.paper, request.out, notes, quick=request.quick)
    store = FolderStore(request.out)
    for file, content in {FINDINGS_FILE: findings.markdown(), **figures}.items():
        store.put(file, content.encode())
    return findings, finished


def _parts(request: Request) -> list[Part]:
    paper, names = request.paper, request.part_names
    if request.images and FACE_AGE not in (part.name for part in paper.parts):
        raise InputError(f"--images: {paper.name} runs on MNIST alone. Remove it.")
    parts = paper.chosen(names or [FACE_AGE] * bool(request.images))
    if any(part.name == FACE_AGE for part in parts) != bool(request.images):
        raise InputError(
            f"--part {FACE_AGE} and --images go together. Give a folder that holds a folder of "
            "images for each age group: the paper's images do not come with Fedfare."
        )
    return parts


def _study(part: Part, request: Request) -> Study:
    """As content, so that relative paths start at the working folder and not in the package."""
    changes = {**part.quick, "description": _QUICK_NOTE} if request.quick else {}
    if part.name == FACE_AGE and request.images:
        changes |= _for_images(request.images)
    content = read_yaml(request.paper.file(part))[0].value
    return parse_study(content, {**changes, **request.overrides})


def _for_images(folder: str) -> dict[str, Any]:
    try:
        info = prepare(Data(source=folder), 0, LocalLocator(Path())).info
    except InputError as error:
        message = str(error).replace("data.source", "--images")
        raise InputError(message.replace("the manifest's folder", "the working folder")) from None
    if len(info.sample_shape) != 3:
        raise InputError(f"--images: {folder} holds no images. Give a folder for each age group.")
    arguments = {"classes": info.outputs, "channels": info.sample_shape[0]}
    return {"job.data.source": folder, "job.model.args": arguments}


def _notes(request: Request, finished: Sequence[Finished]) -> Iterator[str]:
    if request.quick:
        yield _QUICK_NOTE
    if request.overrides:
        yield f"Changed with --set: {', '.join(request.overrides)}."
    if any(study.ending == "BudgetReached" for study in finished):
        yield "A study's bills have reached its budget. Raise budget.maxUSD to go on."
