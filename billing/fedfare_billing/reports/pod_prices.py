"""What a second of a pod costs: as Fargate, or as its share of an EC2 instance."""

from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from fedfare_billing.money import plain, rounded
from fedfare_billing.periods import HOUR, MINUTE
from fedfare_billing.prices import Price, PriceBook, Tier
from fedfare_billing.usage import FARGATE, Size
from fedfare_core.errors import InputError

GIB = 2**30
_FARGATE_OVERHEAD = 256 * 2**20
_FARGATE_SIZES = [
    (millicores, int(gib * GIB))
    for millicores, choices in {
        250: (0.5, 1, 2),
        500: range(1, 5),
        1000: range(2, 9),
        2000: range(4, 17),
        4000: range(8, 31),
        8000: range(16, 61, 4),
        16000: range(32, 121, 8),
    }.items()
    for gib in choices
]
# OpenCost's ratio of the price of a core to that of a GB.
_CORE_IN_GB = Fraction("7.4607")
_SHARE_PLACES = 6


@dataclass(frozen=True)
class PodPrices:
    """`cpu` is of core-seconds, `memory` of byte-seconds, and `gpu` of GPU-seconds."""

    pods_as: str
    cpu: Price
    memory: Price
    gpu: Price | None

    @property
    def least_seconds(self) -> int:
        return MINUTE if self.pods_as == FARGATE else 0

    def billed_size(self, asked: Size) -> tuple[Size, str]:
        """The size that is paid for, and a note if a reader would not expect it."""
        amounts = (("CPU", asked.millicores), ("memory", asked.memory_bytes))
        missing = " or ".join(name for name, amount in amounts if not amount)
        note = missing and f"no {missing} requested, so the smallest size"
        if self.pods_as != FARGATE:
            millicores, memory = _FARGATE_SIZES[0]
            return Size(
                asked.millicores or millicores, asked.memory_bytes or memory, asked.gpus
            ), note
        for millicores, memory in _FARGATE_SIZES:
            if millicores >= asked.millicores and memory >= asked.memory_bytes + _FARGATE_OVERHEAD:
                return Size(millicores, memory, asked.gpus), note
        return asked, "larger than any Fargate size, so as requested"


def pod_prices(book: PriceBook, pods_as: str) -> PodPrices:
    gpu = book.prices.get("gpu-hour")
    if pods_as == FARGATE:
        cpu, memory = book.price("fargate-vcpu-hour"), book.price("fargate-gb-hour")
        return PodPrices(pods_as, cpu, memory, gpu)
    instance = book.instance(pods_as)
    host = instance.hour.first
    if instance.gpus:
        host -= instance.gpus * book.price("gpu-hour").first
        if host <= 0:
            raise InputError(
                f"In the price book {book.name}, the GPUs of {pods_as} cost as much as all of it "
                f"(${plain(instance.hour.first)} an hour). Lower gpu-hour."
            )
    shares = Fraction(instance.vcpu) * _CORE_IN_GB + Fraction(instance.memory_gib)
    gb_hour = Fraction(host) / shares

    def share(unit: str, size: int, price: Fraction) -> Price:
        tier = Tier(price=Decimal(plain(rounded(price, _SHARE_PLACES))))
        return Price(unit=unit, unit_size=size, tiers=[tier], note=instance.hour.note)

    cpu = share("vCPU-hour", HOUR, gb_hour * _CORE_IN_GB)
    return PodPrices(pods_as, cpu, share("GB-hour", GIB * HOUR, gb_hour), gpu)
