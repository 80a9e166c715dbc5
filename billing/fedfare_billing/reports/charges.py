"""Prices usage, line by line. docs/cost-rules.md has the rules."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Literal, NamedTuple

from fedfare_billing.money import QUANTITY_PLACES, times
from fedfare_billing.periods import Span, by_month, month_of, utc
from fedfare_billing.prices import Price, Tier
from fedfare_billing.reports.pod_prices import GIB, PodPrices, pod_prices
from fedfare_billing.usage import Account, PodTime, Requests, Size, Stored, Terms, Usage

Kind = Literal["CPU", "Memory", "GPU", "Requests", "Storage", "Egress", "Shared"]

_FREE = Price(unit="request", unit_size=1, tiers=[Tier(price=Decimal(0))])
_NO_GPU_PRICE = Price(
    unit="GPU-hour",
    unit_size=3600,
    tiers=[Tier(price=Decimal(0))],
    note="not priced: the book has no gpu-hour",
)
_SCALE = 10**QUANTITY_PLACES
_LAST_PLACE = Decimal(1).scaleb(-QUANTITY_PLACES)


class Charge(NamedTuple):
    """One line, within one month. `resource` is a pod's name, and `resource_id` its UID."""

    account: Account
    terms: Terms
    kind: Kind
    item: str
    start: int
    end: int
    quantity: Decimal
    unit: str
    unit_price: Decimal
    cost: Decimal
    note: str = ""
    resource: str = ""
    resource_id: str = ""
    repeated: bool = False


class Tariff:
    """Terms, with each price looked up once. Refuses terms that lack a price."""

    def __init__(self, terms: Terms) -> None:
        book = terms.book
        self.terms = terms
        self.pods: PodPrices = pod_prices(book, terms.pods_as)
        self.storage = Rate.of(book.price("s3-gb-month"))
        self.egress = Rate.of(book.price("egress-gb"))
        self.requests = {
            "put": ("Store requests: PUT, LIST", Rate.of(book.price("s3-put-1000"))),
            "get": ("Store requests: GET", Rate.of(book.price("s3-get-1000"))),
            "free": ("Store requests: DELETE, 5xx", Rate.of(_FREE)),
        }
        self._parts: dict[Size, list[tuple[Kind, str, int, Rate]]] = {}

    def parts(self, asked: Size) -> list[tuple[Kind, str, int, "Rate"]]:
        """A pod's lines: the kind, the item, the amount that is billed each second, its rate."""
        if asked not in self._parts:
            size, note = self.pods.billed_size(asked)
            cpu, memory = Rate.of(self.pods.cpu, 1000, note), Rate.of(self.pods.memory, 1, note)
            self._parts[asked] = [
                ("CPU", f"CPU, {size.millicores / 1000:g} vCPU", size.millicores, cpu),
                ("Memory", f"Memory, {size.memory_bytes / GIB:g} GB", size.memory_bytes, memory),
            ]
            if size.gpus:
                gpu = Rate.of(self.pods.gpu or _NO_GPU_PRICE)
                self._parts[asked].append(("GPU", f"GPU, {size.gpus} requested", size.gpus, gpu))
        return self._parts[asked]


class Rate(NamedTuple):
    unit: str
    unit_size: int
    price: Decimal
    note: str

    @classmethod
    def of(cls, price: Price, parts: int = 1, note: str = "") -> "Rate":
        return cls(price.unit, price.unit_size * parts, price.first, _joined(note, price.note))

    def applied(self, usage: int) -> tuple[Decimal, str, Decimal, Decimal]:
        """Quantity, unit, unit price and cost. It rounds as `money.rounded` does, but faster."""
        whole, rest = divmod(usage * _SCALE, self.unit_size)
        whole += (2 * rest, whole % 2) > (self.unit_size, 0)
        quantity = times(Decimal(whole), _LAST_PLACE)
        return quantity, self.unit, self.price, times(quantity, self.price)


def charges(usage: Usage) -> list[Charge]:
    """Every line of the usage, account by account."""
    accounts = {account.id: account for account in usage.accounts}
    tariffs = {id: Tariff(terms) for id, terms in sorted(usage.terms.items())}
    lines: dict[int, list[Charge]] = {id: [] for id in accounts}

    def tariff(account: Account, time: int) -> Tariff:
        if account.uid:
            return tariffs[account.terms]
        end, known = month_of(time).end, list(tariffs.values())
        return next((each for each in reversed(known) if each.terms.since < end), known[0])

    for pod in usage.pods:
        account = accounts[pod.account]
        end = max(pod.end, pod.start + tariff(account, pod.start).pods.least_seconds)
        repeated = usage.repeated.get(pod.account, ())
        for span in by_month(max(pod.start, usage.window.start), min(end, usage.window.end)):
            lines[pod.account] += _pod(account, tariff(account, span.start), pod, span, repeated)
    for requests in usage.requests:
        account = accounts[requests.account]
        lines[account.id].append(_requests(account, tariff(account, requests.start), requests))
    for stored in usage.stored:
        account = accounts[stored.account]
        lines[account.id].append(_storage(account, tariff(account, stored.start), stored))
    return [line for own in lines.values() for line in own]


def _pod(
    account: Account, tariff: Tariff, pod: PodTime, span: Span, repeated: Sequence[Span]
) -> Iterator[Charge]:
    start, end = span
    ran_until = min(end, pod.end)
    again = sum(max(0, min(ran_until, b) - max(start, a)) for a, b in repeated)
    parts = tariff.parts(Size(pod.millicores, pod.memory_bytes, pod.gpus))
    for seconds, is_repeated in ((end - start - again, False), (again, True)):
        if not seconds:
            continue
        time = f"{seconds:,} s"
        if end > pod.end and not is_repeated:
            time += f"; ran {pod.end - pod.start} s of the {tariff.pods.least_seconds} s minimum"
        for kind, item, amount, rate in parts:
            yield Charge(
                account,
                tariff.terms,
                kind,
                f"Repeated work: {item}" if is_repeated else item,
                start,
                end,
                *rate.applied(amount * seconds),
                _joined(time, rate.note),
                pod.name,
                pod.uid,
                is_repeated,
            )


def _requests(account: Account, tariff: Tariff, row: Requests) -> Charge:
    kind: Kind
    if row.kind == "egress":
        kind, item, rate, used = "Egress", "Egress to devices", tariff.egress, row.bytes_out
        note = f"{row.bytes_out:,} bytes"
    else:
        kind, (item, rate), used = "Requests", tariff.requests[row.kind], row.number
        note = f"{row.bytes_in:,} bytes in, {row.bytes_out:,} out"
    priced = rate.applied(used)
    return Charge(
        account, tariff.terms, kind, item, row.start, row.end, *priced, _joined(note, rate.note)
    )


def _storage(account: Account, tariff: Tariff, row: Stored) -> Charge:
    seconds, rate = row.end - row.start, tariff.storage
    note = _joined(f"{row.byte_seconds // seconds:,} bytes on average for {seconds:,} s", rate.note)
    item, priced = f"Storage in {utc(row.start)[:7]}", rate.applied(row.byte_seconds)
    return Charge(account, tariff.terms, "Storage", item, row.start, row.end, *priced, note)


def _joined(first: str, second: str) -> str:
    return f"{first}; {second}" if first and second else first or second
