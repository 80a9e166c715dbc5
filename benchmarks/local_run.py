"""Runs `fedfare run` as a user would, and reads its round times and its memory."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from fedfare_core.outputs import ROUNDS_FILE, RoundRecord, read_rounds

FEDFARE = Path(sys.executable).with_name("fedfare")


@dataclass(frozen=True)
class Measured:
    records: list[RoundRecord]
    peak_bytes: int
    """The resident sets of all processes, added. Pages that they share count once for each."""

    @property
    def seconds(self) -> float:
        """The median round, without the first, which warms the caches."""
        return median(record.seconds for record in self.records[1:])


def measure(manifest: dict[str, Any]) -> Measured:
    with TemporaryDirectory() as scratch:
        job, out = Path(scratch, "job.yaml"), Path(scratch, "run")
        job.write_text(json.dumps(manifest))
        with Path(scratch, "log").open("w+") as log:
            run = psutil.Popen([FEDFARE, "run", job, "--out", out], stdout=log, stderr=log)
            peak = _watch_memory(run)
            if run.returncode:
                sys.exit(Path(log.name).read_text())
        lines = (out / ROUNDS_FILE).read_bytes().splitlines()
        return Measured(list(read_rounds(lines, ROUNDS_FILE)), peak)


def command_seconds(*arguments: str) -> float:
    def once() -> float:
        began = time.perf_counter()
        subprocess.run([FEDFARE, *arguments], check=True, capture_output=True)
        return time.perf_counter() - began

    return median(once() for _ in range(7))


def _watch_memory(run: psutil.Popen) -> int:
    peaks: dict[int, int] = {}
    while run.poll() is None:
        with suppress(psutil.Error, OSError):
            for process in (run, *run.children()):
                peaks[process.pid] = max(peaks.get(process.pid, 0), _peak_resident(process))
        time.sleep(0.25)
    return sum(peaks.values())


def _peak_resident(process: psutil.Process) -> int:
    # Linux keeps each process's high-water mark, so no peak falls between two looks.
    status = Path(f"/proc/{process.pid}/status")
    for line in status.read_text().splitlines() if status.exists() else ():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024
    return int(process.memory_info().rss)
