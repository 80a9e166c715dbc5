"""The wheel and an install from git both run a job, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.jobs import job_file

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_job(source, tmp_path):
    pip, bare = (sys.executable, "-m", "pip"), ("--no-deps", "--no-build-isolation", "--no-index")
    if source == "wheel":
        run(*pip, "wheel", *bare, "--wheel-dir", tmp_path, ROOT)
        [package] = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists() and shutil.which("git"):
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this copy of the project is not a git checkout")
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    # The libraries are borrowed. The editable Fedfare among them is a .pth file, and is not read.
    env = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
    python = venv / "bin" / "python"
    run(python, "-m", "pip", "install", *bare, "--ignore-installed", package, env=env)
    home = run(python, "-c", "import fedfare_worker as w; print(w.__file__)", env=env, cwd=tmp_path)
    assert home.startswith(str(venv))
    job = job_file(tmp_path, forecast={})
    result = run(venv / "bin" / "fedfare", "run", job, "--json", env=env, cwd=tmp_path)
    assert json.loads(result)["state"] == "Complete"
