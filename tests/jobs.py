"""Builders of test jobs. A test states only what differs from a small job on the digits."""

import subprocess
import sys
from pathlib import Path

import yaml

from fedfare_core.spec import parse_job

FEDFARE = Path(sys.executable).with_name("fedfare")


def manifest(name="test", **spec):
    small = {
        "data": {"source": "digits"},
        "clients": {"count": 10, "perRound": 4},
        "model": {"hidden": [16]},
        "stop": {"rounds": 3},
    }
    return {
        "apiVersion": "fedfare.dev/v1alpha1",
        "kind": "FLJob",
        "metadata": {"name": name},
        "spec": {field: value for field, value in (small | spec).items() if value is not None},
    }


def job(name="test", **spec):
    return parse_job(manifest(name, **spec), "test job")


def job_file(folder, name="test", **spec):
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump(manifest(name, **spec)))
    return path


def fedfare(*arguments, **options):
    """Run the installed command."""
    command = [FEDFARE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
