"""Every example trains, and learns."""

import shutil
from pathlib import Path

import pytest

import fedfare

EXAMPLES = Path(__file__).parents[2] / "examples"
LEAST_ACCURACY = {
    "digits.yaml": 0.95,
    "phones.yaml": 0.9,
    "own-model/job.yaml": 0.95,
    "own-algorithm/job.yaml": 0.9,
    "mnist.yaml": 0.97,
    "mnist-writers.yaml": 0.92,
    # The commonest of its five labels is 45% of the rows.
    "hospitals.yaml": 0.52,
}


def test_no_example_is_left_out():
    assert {str(path.relative_to(EXAMPLES)) for path in EXAMPLES.rglob("*.yaml")} == {
        *LEAST_ACCURACY
    }


@pytest.mark.parametrize("name", LEAST_ACCURACY)
def test_example(name, tmp_path, request):
    folder = shutil.copytree(EXAMPLES, tmp_path / "examples")
    if name.startswith(("mnist", "hospitals")):
        for data in request.getfixturevalue("public_data").iterdir():
            if not (folder / data.name).exists():
                (folder / data.name).symlink_to(data)
    result = fedfare.run(folder / name, tmp_path / "run")
    assert result.state == "Complete"
    assert result.accuracy >= LEAST_ACCURACY[name]
    assert result.rounds <= 90
