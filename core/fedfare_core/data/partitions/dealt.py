"""Partitions for which the data suffices. They are written out, in memory no larger than it."""

import numpy as np

from fedfare_core.data.holdout import shuffled
from fedfare_core.data.partitions.base import (
    Listed,
    Pools,
    apportion,
    spans,
    split_evenly,
    starts,
    turns,
)
from fedfare_core.data.partitions.draws import dirichlet_labels, size_factors
from fedfare_core.data.partitions.plan import Plan
from fedfare_core.data.samples import Indices


def deal(plan: Plan) -> Listed:
    factors = size_factors(plan.seed, np.arange(plan.count), plan.imbalance)
    if plan.kind == "singleLabel" and plan.samples is None:
        # Each class is shared out among its own clients, so no row is left over or held twice.
        groups = np.split(factors, np.cumsum(plan.clients_of_class)[:-1])
        classes = zip(plan.classes.sizes, groups, strict=True)
        sizes = np.concatenate([apportion(rows, group) for rows, group in classes if len(group)])
    else:
        sizes = apportion(plan.count * plan.samples if plan.samples else len(plan.labels), factors)
    return Listed(plan.kind, _DEALERS[plan.kind](plan, sizes), sizes)


def natural(plan: Plan, owners: Indices, names: list[str]) -> Listed:
    """The data's own clients: a random `count` of them, each with `samples` rows at most."""
    chosen = np.sort(shuffled(len(names), plan.seed, "natural clients")[: plan.count])
    everyone = Pools.of(plan.shuffled_rows, owners)
    sizes = np.minimum(everyone.sizes[chosen], plan.samples or len(owners))
    rows = everyone.order[spans(starts(everyone.sizes)[chosen], sizes)]
    in_source_order = Pools.of(np.sort(rows), owners).order
    return Listed(plan.kind, in_source_order, sizes, [names[client] for client in chosen])


def _iid(plan: Plan, sizes: Indices) -> Indices:
    return plan.shuffled_rows[: sizes.sum()]


def _shards(plan: Plan, sizes: Indices) -> Indices:
    by_label = Pools.of(_iid(plan, sizes), plan.labels).order
    shard_sizes = split_evenly(sizes, plan.label_shards).ravel()
    laid_out = shuffled(len(shard_sizes), plan.seed, "shards")
    firsts = np.empty_like(shard_sizes)
    firsts[laid_out] = starts(shard_sizes[laid_out])
    return by_label[spans(firsts, shard_sizes)]


def _single_label(plan: Plan, sizes: Indices) -> Indices:
    labels = np.repeat(plan.single_labels(np.arange(plan.count)), sizes)
    return plan.classes.take(labels, turns(labels))


def _dirichlet(plan: Plan, sizes: Indices) -> Indices:
    """Clients draw in turn. Who finds a class used up draws again, among those that are left."""
    owners = np.repeat(np.arange(plan.count), sizes)
    labels = np.empty_like(owners)
    left = plan.classes.sizes.copy()
    waiting = np.arange(len(owners))
    while len(waiting):
        clients, wanted = np.unique(owners[waiting], return_counts=True)
        drawn = dirichlet_labels(
            plan.seed, clients, wanted, plan.concentration, np.flatnonzero(left)
        )
        served = turns(drawn) < left[drawn]
        labels[waiting[served]] = drawn[served]
        left -= np.bincount(drawn[served], minlength=len(left))
        waiting = waiting[~served]
    return plan.classes.take(labels, turns(labels))


_DEALERS = {"iid": _iid, "shards": _shards, "singleLabel": _single_label, "dirichlet": _dirichlet}
