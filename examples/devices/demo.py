"""Runs job.yaml with a process for each hospital, and kills one in the middle of a round.

python examples/devices/demo.py examples/heart-disease/patients.csv runs/real-hospitals
"""

import argparse
import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import fedfare.tokens

FEDFARE = [str(Path(sys.executable).with_name("fedfare"))]
DOOMED = [sys.executable, str(Path(__file__).resolve().with_name("doomed.py"))]
VICTIM = "Switzerland"


def split(table: Path, folder: Path) -> list[str]:
    """Writes a file for each hospital, and every fifth row as the server's test rows."""
    parts = defaultdict(list)
    with table.open(newline="", encoding="utf-8-sig") as file:
        for number, row in enumerate(csv.DictReader(file)):
            hospital = row.pop("dataset")
            del row["id"]
            parts["test" if number % 5 == 4 else hospital].append(row)
    for name, rows in parts.items():
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
    return sorted(parts.keys() - {"test"})


def read_until(process: subprocess.Popen[str], pattern: str) -> re.Match[str]:
    said = ""
    for line in process.stderr or ():
        said += line
        if found := re.search(pattern, line):
            return found
    sys.exit(f"A process ended early:\n{said}")


def play(table: Path, folder: Path, processes: ExitStack) -> None:
    def start(command: list[str], *arguments: str, **variables: str) -> subprocess.Popen[str]:
        process = subprocess.Popen(
            [*command, *arguments],
            cwd=folder,
            env=os.environ | {"OMP_NUM_THREADS": "1"} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        processes.enter_context(process)
        processes.callback(process.kill)
        return process

    hospitals = split(table, folder)
    shutil.copy(Path(__file__).with_name("job.yaml"), folder)
    server = start(FEDFARE, "run", "job.yaml", "--out=server", "--listen=0", "--workers=1")
    url = read_until(server, r"Serving devices at (http://[\d.:]+\d)")[1]
    tokens = fedfare.tokens.issue(folder / "server", range(1, len(hospitals) + 1))
    devices = {
        name: start(
            DOOMED if name == VICTIM else FEDFARE,
            *("device", f"--server={url}", f"--data={name}.csv", f"--out={name}"),
            FEDFARE_TOKEN=tokens[number],
        )
        for number, name in enumerate(hospitals, 1)
    }
    print(f"Started {', '.join(devices)}, in {folder}.", flush=True)

    victim = devices.pop(VICTIM)
    _, said = victim.communicate()
    if victim.returncode != -signal.SIGKILL:
        sys.exit(f"{VICTIM} ended early:\n{said}")
    print(f"{VICTIM} was killed as it began to train.\n")

    summary, _ = server.communicate()
    for line in (folder / "server/rounds.jsonl").read_text().splitlines():
        print("Round {round}: {reported} of {selected} reported".format_map(json.loads(line)))
    for name, device in devices.items():
        print(f"\n{name}: {device.communicate()[0]}", end="")
    print(f"\n{summary}", end="")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="patients.csv")
    parser.add_argument("folder", type=Path, help="A new folder, for the files and the run")
    given = parser.parse_args()
    if not given.table.is_file() or given.folder.exists():
        parser.error("give a table that exists, and a folder that does not")
    given.folder.mkdir(parents=True)
    with ExitStack() as stack:
        play(given.table, given.folder, stack)
