"""The prices that a book can give, and the unit of each."""

from typing import Literal, NamedTuple

from fedfare_billing.periods import DAY, HOUR

Unit = Literal[
    "hour", "day", "month", "vCPU-hour", "GPU-hour", "GB", "GB-hour", "GB-month", "request", "query"
]


class Item(NamedTuple):
    """A book quotes the price of `per` units, as AWS's pages do. Only a `tiered` one has tiers."""

    description: str
    unit: Unit
    per: int = 1
    tiered: bool = False


ITEMS = {
    "fargate-vcpu-hour": Item("Fargate vCPU", "vCPU-hour"),
    "fargate-gb-hour": Item("Fargate memory", "GB-hour"),
    "gpu-hour": Item("One GPU, without its host", "GPU-hour"),
    "s3-gb-month": Item("S3 Standard storage", "GB-month", tiered=True),
    "s3-put-1000": Item("S3 PUT, COPY, POST and LIST", "request", per=1000),
    "s3-get-1000": Item("S3 GET and the rest", "request", per=1000),
    "egress-gb": Item("Data out to the internet", "GB", tiered=True),
    "cdn-gb": Item("CloudFront data out", "GB", tiered=True),
    "cdn-request-10000": Item("CloudFront HTTPS requests", "request", per=10_000),
    "load-balancer-hour": Item("Classic load balancer", "hour"),
    "load-balancer-gb": Item("Data through the load balancer", "GB"),
    "nat-hour": Item("NAT gateway", "hour"),
    "nat-gb": Item("Data through the NAT gateway", "GB"),
    "dns-zone-month": Item("Route 53 hosted zone", "month"),
    "dns-query-1000000": Item("Route 53 queries", "query", per=1_000_000, tiered=True),
    "ebs-gb-month": Item("EBS gp3 disk", "GB-month"),
    # Where a book has one of these, it stands for a whole group of a forecast's lines.
    "flat-federated-month": Item("Federated: all that runs all month", "month"),
    "flat-training-day": Item("Federated: all that runs while training", "day"),
    "flat-model-gb": Item("Federated: models down, with their updates", "GB"),
    "flat-centralized-month": Item("Centralized: all servers", "month"),
    "flat-sync-gb": Item("Centralized: data synced, with its labels", "GB"),
}


def unit_size(unit: Unit, gb_bytes: int, month_hours: int) -> int:
    """The seconds, bytes, byte-seconds or requests that make one unit."""
    month = month_hours * HOUR
    return {
        "hour": HOUR,
        "day": DAY,
        "month": month,
        "vCPU-hour": HOUR,
        "GPU-hour": HOUR,
        "GB": gb_bytes,
        "GB-hour": gb_bytes * HOUR,
        "GB-month": gb_bytes * month,
        "request": 1,
        "query": 1,
    }[unit]
