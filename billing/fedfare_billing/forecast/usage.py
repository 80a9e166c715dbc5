"""The cost model: what a fleet uses, in seconds, bytes and requests. No price appears here."""

import math
from collections.abc import Iterator
from enum import StrEnum
from fractions import Fraction
from typing import NamedTuple

from fedfare_billing.forecast.fleet import Fleet
from fedfare_billing.periods import DAY


class Part(StrEnum):
    """The parts into which a forecast's lines are added up."""

    ALWAYS = "Servers that run all month"
    TRAINING = "Servers for training"
    CONTROL = "Check-ins and plans"
    MODELS = "Models down and updates up"
    STORAGE = "Storage"
    DEPLOYMENT = "Deployment"
    SYNC = "Data sync and labels"


class Use(NamedTuple):
    """`key` is an item of the price book, or with `instance` an instance type."""

    part: Part
    item: str
    key: str
    amount: int | Fraction
    instance: bool = False


class Period(NamedTuple):
    """What is priced: one month, or all of training if that lasts longer."""

    seconds: Fraction
    months: Fraction

    @classmethod
    def of(cls, fleet: Fleet, month_seconds: int) -> "Period":
        seconds = max(fleet.training_seconds, Fraction(month_seconds))
        return cls(seconds, seconds / month_seconds)


def training(fleet: Fleet, period: Period) -> Iterator[Use]:
    yield from _servers(fleet, period, "federated")
    yield Use(Part.TRAINING, "Load balancer", "load-balancer-hour", fleet.training_seconds)

    # Data in is free, but the load balancer charges for both directions.
    answers = fleet.check_ins * fleet.message_size
    plans = fleet.downloads * fleet.plan_size
    balancer = "load-balancer-gb"
    yield Use(Part.CONTROL, f"Check-ins started by the {fleet.check_in}", "egress-gb", answers)
    yield Use(Part.CONTROL, "Plans down", "egress-gb", plans)
    yield Use(Part.CONTROL, "Check-ins and plans, load balancer", balancer, 2 * answers + plans)
    models = fleet.downloads * fleet.download_size
    yield Use(Part.MODELS, "Models down", "egress-gb", models)
    yield Use(Part.MODELS, "Models down, load balancer", balancer, models)
    yield Use(Part.MODELS, "Updates up, load balancer", balancer, fleet.updates * fleet.update_size)

    saved = fleet.trainings * fleet.rounds
    stored = saved * fleet.model_size * period.seconds
    yield Use(Part.STORAGE, "Each round's model, written to S3", "s3-put-1000", saved)
    yield Use(Part.STORAGE, "Each round's model, kept in S3", "s3-gb-month", stored)


def deployment(fleet: Fleet) -> Iterator[Use]:
    reads = fleet.rollouts * fleet.population
    sent = reads * fleet.rollout_size
    if fleet.rollout == "s3":
        yield Use(Part.DEPLOYMENT, "Reads from S3", "s3-get-1000", reads)
        yield Use(Part.DEPLOYMENT, "Model out of S3", "egress-gb", sent)
    elif fleet.rollout == "cdn":
        yield Use(Part.DEPLOYMENT, "Reads from the CDN", "cdn-request-10000", reads)
        yield Use(Part.DEPLOYMENT, "Model out of the CDN", "cdn-gb", sent)


def centralized(fleet: Fleet, period: Period) -> Iterator[Use]:
    yield from _servers(fleet, period, "centralized")
    yield Use(Part.ALWAYS, "Load balancer", "load-balancer-hour", period.seconds)

    count = syncs(fleet, period)
    data, labels = count * fleet.sync_size, count * fleet.label_size
    yield Use(Part.SYNC, "Data sync and labels, load balancer", "load-balancer-gb", data + labels)
    yield Use(Part.SYNC, "Data sync, written to S3", "s3-put-1000", count)
    month = period.seconds / period.months
    yield Use(Part.SYNC, "Synced data, kept in S3 for a month", "s3-gb-month", data * month)
    yield Use(Part.SYNC, "Labels back", "egress-gb", labels)


def syncs(fleet: Fleet, period: Period) -> Fraction:
    return fleet.population * fleet.syncs_per_month * period.months


def _servers(fleet: Fleet, period: Period, side: str) -> Iterator[Use]:
    """A side's instances with their disks, and the network that both sides need."""
    lasts = {"all": period.seconds, "training": fleet.training_seconds}
    server_seconds = Fraction(0)
    for server in fleet.servers:
        if server.side in (side, "both"):
            days = server.days
            seconds = lasts[days] if isinstance(days, str) else fleet.trainings * days * DAY
            part = Part.ALWAYS if days == "all" else Part.TRAINING
            role = server.role.replace("-", " ")
            item = f"{role[:1].upper()}{role[1:]}: {server.instances} × {server.type}"
            yield Use(part, item, server.type, server.instances * seconds, instance=True)
            server_seconds += server.instances * seconds
    yield Use(Part.STORAGE, "Servers' disks", "ebs-gb-month", server_seconds * fleet.disk_size)
    yield Use(Part.ALWAYS, "NAT gateway", "nat-hour", period.seconds)
    yield Use(Part.ALWAYS, "NAT traffic", "nat-gb", fleet.nat_traffic * period.months)
    begun_months = math.ceil(period.months) * period.seconds / period.months
    yield Use(Part.ALWAYS, "DNS zone", "dns-zone-month", begun_months)
    yield Use(Part.ALWAYS, "DNS queries", "dns-query-1000000", fleet.dns_queries * period.months)
