"""The commands that a user of a cluster types, and the pod settings that fit a small one."""

import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.jobs import fedfare
from tests.servers.process import PROGRAMS

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/fedfare"

_LITTLE = {"resources": {"requests": {"cpu": "10m", "memory": "100Mi"}}}


def small_pods(**workers):
    """For the spec of a job that must fit beside others on a node with two cores."""
    return {"aggregator": _LITTLE, "workers": _LITTLE | workers}


def run(program, *arguments, **options):
    """The output of kubectl or helm, which must succeed."""
    command = [shutil.which(program) or PROGRAMS / program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=700, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def fedfare_json(*arguments, **options):
    done = fedfare(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@dataclass(frozen=True)
class Release:
    name: str
    namespace: str

    def helm(self, *command_and_options, **options):
        command, rest = command_and_options[0].split(), command_and_options[1:]
        return run("helm", *command, self.name, *rest, "--namespace", self.namespace, **options)
