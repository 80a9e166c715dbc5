"""Cost as Prometheus metrics. They are floats, for graphs and alerts. A bill is exact."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from fedfare_billing.controller.statuses import Posted
from fedfare_billing.reports.statement import Statement
from fedfare_core.cluster.names import JobKey


def metrics_text(jobs: Mapping[JobKey, Posted], month: Statement) -> bytes:
    """`month` is this month so far, grouped by namespace."""
    return generate_latest(_Costs(jobs, month))


@dataclass
class _Costs(Collector):
    jobs: Mapping[JobKey, Posted]
    month: Statement

    def collect(self) -> Iterator[GaugeMetricFamily]:
        # Not `namespace` and `job`, which Prometheus sets to those of the pod that it scrapes.
        labels = ["job_namespace", "job_name"]
        cost = GaugeMetricFamily("fedfare_job_cost_usd", "A job's status.cost.", labels=labels)
        budget = GaugeMetricFamily("fedfare_job_budget_usd", "A job's budget.", labels=labels)
        for key, posted in self.jobs.items():
            cost.add_metric([key.namespace, key.name], float(posted.cost))
            if posted.budget is not None:
                budget.add_metric([key.namespace, key.name], float(posted.budget))
        month = GaugeMetricFamily(
            "fedfare_month_cost_usd", "The cost of this UTC month so far.", labels=labels[:1]
        )
        for namespace, total, _ in self.month.groups:
            month.add_metric([namespace], float(total))
        gaps = len(self.month.gaps)
        yield from (cost, budget, month)
        yield GaugeMetricFamily("fedfare_month_gaps", "The gaps in this month's bill.", value=gaps)
