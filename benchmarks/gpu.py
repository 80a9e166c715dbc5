"""Whole rounds on a GPU beside one CPU core: `python -m benchmarks.gpu`."""

import os
import sys
from statistics import median
from tempfile import TemporaryDirectory

import torch

import fedfare
from benchmarks.workloads import WORKLOADS, Workload


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Seconds a round:\n")
    on_gpu = [_seconds(workload, workload.rounds) for workload in WORKLOADS.values()]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print("| Workload | GPU | One core | Times as fast |\n|---|---|---|---|")
    for workload, gpu in zip(WORKLOADS.values(), on_gpu, strict=True):
        cpu = _seconds(workload, 3)
        print(f"| {workload.name} | {gpu:.3f} | {cpu:.3f} | {cpu / gpu:.0f}× |", flush=True)


def _seconds(workload: Workload, rounds: int) -> float:
    records: list[fedfare.RoundRecord] = []
    with TemporaryDirectory() as out:
        job = workload.manifest(stop={"rounds": rounds})
        fedfare.run(job, out, workers=1, on_round=records.append)
    return median(record.seconds for record in records[1:])


if __name__ == "__main__":
    main()
