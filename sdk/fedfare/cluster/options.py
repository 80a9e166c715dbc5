"""How a command is told which cluster, namespace and job."""

import re
from typing import Annotated

import typer

from fedfare_core.errors import InputError

Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", help="The namespace (the kubeconfig's).")
]
Context = Annotated[
    str | None, typer.Option("--context", help="The kubeconfig's context (its current one).")
]

_JOB = re.compile(r"(?:(?:flj|fljobs?)(?:\.fedfare\.dev)?/)?([a-z0-9]([-.a-z0-9]*[a-z0-9])?)")


def job_name(reference: str) -> str:
    """The name in `flj/NAME`, in any of the ways that kubectl spells it, or a bare name."""
    if match := _JOB.fullmatch(reference.strip().lower()):
        return match[1]
    raise InputError(f"{reference!r} does not name a job. Write it as flj/NAME.")
