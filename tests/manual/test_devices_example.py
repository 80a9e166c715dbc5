"""The example of four hospitals, as five real processes of the installed command."""

import json
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[2] / "examples/devices/demo.py"


def test_three_hospitals_finish_when_the_fourth_is_killed(public_data, tmp_path):
    table, folder = public_data / "heart-disease/patients.csv", tmp_path / "demo"
    command = [sys.executable, DEMO, table, folder]
    demo = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert demo.returncode == 0, demo.stderr

    rounds = list(map(json.loads, (folder / "server/rounds.jsonl").read_text().splitlines()))
    counts = [(record["selected"], record["reported"]) for record in rounds]
    assert len(counts) == 20
    # The round of its death had selected it, and went on with the other three.
    fatal = counts.index((4, 3), 9)
    assert counts[fatal - 1] == (4, 4)
    assert {reported for _, reported in counts[fatal:]} == {3}

    result = json.loads((folder / "server/result.json").read_text())
    assert result["state"] == "Complete"
    # The commonest of the five labels is 46% of the test rows, and batches are drawn afresh.
    assert result["accuracy"] > 0.49
    released = (folder / "server/model.safetensors").read_bytes()
    for name in ("Cleveland", "Hungary", "VA Long Beach"):
        assert (folder / name / "model.safetensors").read_bytes() == released
    assert not (folder / "Switzerland/model.safetensors").exists()
