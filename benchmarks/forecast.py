"""Times `fedfare forecast` on bare numbers, beside the start of `fedfare --help`."""

import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

FEDFARE = Path(sys.executable).with_name("fedfare")
RUNS = 9


def seconds(arguments: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run([FEDFARE, *arguments], check=True, capture_output=True)
    return time.perf_counter() - began


def main() -> None:
    with TemporaryDirectory() as folder:
        commands = {
            "--help": ["--help"],
            "forecast": ["forecast"],
            "forecast --html": ["forecast", "--html", f"{folder}/forecast.html"],
        }
        runs = [[seconds(arguments) for arguments in commands.values()] for _ in range(RUNS)]
    medians = [statistics.median(times) for times in zip(*runs, strict=True)]
    for name, median in zip(commands, medians, strict=True):
        print(f"fedfare {name:16} {median:5.2f} s  {median / medians[0]:4.1f} × --help")


if __name__ == "__main__":
    main()
