"""Many small rounds on the digits, each one evaluated, with the report and the forecast."""

from benchmarks.scale import Figures
from benchmarks.scale.both_paths import cluster_figures, local_figures
from tests.jobs import manifest

SIZE = 10_000


def measure(size: int) -> Figures:
    job = manifest("rounds", stop={"rounds": size}, evaluate={"every": 1}, forecast={})
    # Shortly before the end, so that training's memory can be told from the report's.
    late = size - 200
    return {"Rounds": f"{size:,}"} | local_figures(job) | cluster_figures(job, late_round=late)
