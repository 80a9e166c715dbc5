"""Rounds through Celery, Redis and MinIO beside local ones: `python -m benchmarks.distributed`.

The servers, the aggregator and one worker pod share this machine's cores, over loopback.
"""

import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.local_run import measure
from benchmarks.workloads import WORKLOADS, Workload
from fedfare.cluster.datasets import find_source, put_data
from fedfare.local.workers import cores
from fedfare_core.cluster.names import data_prefix
from tests.servers.job_pods import JobPods
from tests.servers.minio_server import MinioServer
from tests.servers.redis_server import RedisServer

_REPEATS = 3
_MULTISTEP = WORKLOADS["multistep"]
_TARGETS = {
    _MULTISTEP: "1.3×",
    # The same 2 MB model, so that it is all overhead: one step on one client.
    replace(_MULTISTEP, name="idle", samples=10, cohort=1, rounds=50): "0.100 s",
}


def main() -> None:
    print(f"{cores()} cores. Seconds a round: the median of {_REPEATS} runs, taken in turns.\n")
    print("| Workload | Local | Distributed | Ratio | Target | Clients | Store requests a round |")
    print("|---|---|---|---|---|---|---|")
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with RedisServer(folder) as redis, MinioServer(folder) as minio:
            put_data(minio.store(data_prefix("bench")), *find_source("mnist"), force=False)
            for workload, target in _TARGETS.items():
                runs = [_both(workload, folder, redis, minio) for _ in range(_REPEATS)]
                local, distributed, requests = map(median, zip(*runs, strict=True))
                print(
                    f"| {workload.name} | {local:.3f} | {distributed:.3f} | "
                    f"{distributed / local:.2f}× | {target} | {workload.cohort} | {requests:.0f} |",
                    flush=True,
                )


def _both(
    workload: Workload, folder: Path, redis: RedisServer, minio: MinioServer
) -> tuple[float, float, float]:
    """Seconds a round on each path, and the job's requests, its start and end too, by rounds."""
    local = measure(workload.manifest()).seconds
    with JobPods(folder, redis, minio, workload.manifest(), "bench") as pods:
        pods.aggregator()
        pods.worker(cores())
        # Asking more often would take time from the rounds.
        while (status := pods.status())["state"] not in ("Complete", "Failed"):
            if any(process.popen.poll() is not None for process in pods.processes):
                sys.exit("\n".join(process.output() for process in pods.processes))
            time.sleep(1)
        if status["state"] == "Failed":
            sys.exit(status["message"])
        distributed = median(record["seconds"] for record in pods.get("/rounds?after=1").json())
        requests = sum(n for (name, *_), n in pods.metrics().items() if "store_requests" in name)
    return local, distributed, requests / workload.rounds


if __name__ == "__main__":
    main()
