"""A job with every default filled in, and its clients. Each process works out the same."""

from fedfare_core.data import Dataset, Partition, cohort_size, make_partition, resolve_clients
from fedfare_core.errors import InputError
from fedfare_core.spec import FLJob, Spec, with_defaults, with_sections
from fedfare_core.spec.data import Clients
from fedfare_core.spec.defaults import filled
from fedfare_core.spec.rules import broken_rule
from fedfare_core.spec.training import Algorithm


def resolve_job(job: FLJob, dataset: Dataset) -> FLJob:
    data = filled(job.spec.data, test_fraction=dataset.info.held_out_fraction)
    job = with_sections(with_defaults(job), data=data)
    if job.spec.algorithm.name == "centralized":
        return job
    clients = resolve_clients(job.spec.clients, dataset)
    job = with_sections(job, clients=clients, algorithm=_with_ages(job.spec.algorithm, clients))
    # Some rules need the population, which only the data could tell.
    counted = clients.model_copy(update={"per_round": cohort_size(clients), "fraction": None})
    if rule := broken_rule(with_sections(job, clients=counted).spec):
        raise InputError(
            f"{rule.field}: {rule.message} The population is {clients.count:,} and the cohort "
            f"{cohort_size(clients):,}."
        )
    return job


def clients_of(spec: Spec, dataset: Dataset) -> Clients:
    """The `clients` of a resolved job. Centralized training has one, which holds every row."""
    if spec.algorithm.name == "centralized":
        return resolve_clients(Clients(partition="iid", count=1, per_round=1), dataset)
    return spec.clients


def partition_of(spec: Spec, dataset: Dataset) -> Partition:
    return make_partition(clients_of(spec, dataset), dataset, spec.seed)


def _with_ages(algorithm: Algorithm, clients: Clients) -> Algorithm:
    if algorithm.name != "coop" or clients.count is None:
        return algorithm
    most = clients.count if algorithm.max_age is None else algorithm.max_age // 2
    algorithm = filled(algorithm, min_age=min(clients.count // 6, most))
    return filled(algorithm, max_age=max(clients.count // 2, 2 * (algorithm.min_age or 0)))
