"""A folder of local runs as the dashboard's source. Nothing in it is written or locked."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fedfare.billing.folder import LOCAL_NAMESPACE, Whose, folder_statement
from fedfare.dashboard.folder_files import FolderFiles, find_runs
from fedfare_billing.local_usage import KILLED, UNENDED, USAGE_FILE, LocalUsage
from fedfare_billing.periods import ALWAYS, Span
from fedfare_billing.prices import load_book
from fedfare_billing.reports.charges import Charge
from fedfare_billing.reports.statement import Statement
from fedfare_billing.usage import Account, Terms
from fedfare_core.errors import FedfareError, InputError
from fedfare_core.outputs import BILL_FILE, JOB_FILE, RESULT_FILE, ROUNDS_FILE, Result, RoundRecord
from fedfare_dashboard.live.run_files import parse_rounds, read_document, read_manifest
from fedfare_dashboard.live.source import Job, NoSuchJobError, Resumes

# A run saves its usage every 2 s, even in the middle of a round.
_SILENT_SECONDS = 30
_TAIL_BYTES = 256 * 2**10
_LARGEST_BILL = 4 * 2**20
_MOST_DIGITS = 60
_INTERRUPTED = "It stopped without a result. The same `fedfare run` resumes it."
_NOTE = "Each run is priced as its own bill says, and counts in the month in which it began."


@dataclass(frozen=True)
class _Seen:
    """A run as its files were. `job` is Running for as long as it has no result."""

    versions: list[Hashable]
    files: FolderFiles
    job: Job
    usage: LocalUsage
    bill: Statement | None


class FolderSource:
    """A job's id is its folder's path from the root."""

    is_cluster = False

    def __init__(self, root: Path, clock: Callable[[], float]) -> None:
        self._root, self._clock = root.resolve(), clock
        self._seen: dict[str, _Seen] = {}
        self.name = str(root if root.name else self._root)

    def jobs(self) -> list[Job]:
        return list(map(self._now, self._look()))

    def job(self, id: str) -> Job:
        # An id is only ever looked up, so no address can name a path.
        if id not in self._seen or not self._seen[id].files.folder.is_dir():
            self._look()
        if (known := self._seen.get(id)) is None:
            raise NoSuchJobError(f"{self._root} has no run {id[:200]!r}. Was it moved or removed?")
        return self._now(self._see(id, known.files.folder))

    def id_of(self, account: Account) -> str:
        return account.uid

    def files(self, job: Job) -> FolderFiles:
        return FolderFiles(Path(job.uid))

    def price_folder(self, job: Job) -> Path | None:
        return Path(job.uid)

    def resumes(self, job: Job) -> Resumes:
        return Resumes(max(_usage(self.files(job)).starts - 1, 0))

    def bill(self, job: Job, records: Sequence[RoundRecord]) -> Statement:
        bill = _bill(job, self.files(job), records)
        return replace(bill, gaps=_gaps(job, bill))

    def costs(self, month: Span, by: str, *, spread_shared: bool) -> Statement:
        charges: list[Charge] = []
        terms: list[Terms] = []
        gaps: list[str] = []
        for number, seen in enumerate(self._look()):
            job, bill = seen.job, seen.bill
            if not month.start <= job.created < month.end:
                continue
            if bill is None:
                gaps.append(f"{job.id}: it has no {BILL_FILE} that can be read.")
                continue
            whose = Account(number, job.namespace, job.name, job.id, dict(job.labels), job.created)
            charges += [line._replace(account=whose) for line in bill.charges]
            terms += bill.terms
            gaps += [f"{job.id}: {gap}" for gap in _gaps(self._now(seen), bill)]
        terms = terms or [Terms(book=load_book())]
        return Statement("All runs", month, charges, terms, [_NOTE], gaps, by)

    def _look(self) -> list[_Seen]:
        found = {id: self._see(id, folder) for id, folder in find_runs(self._root).items()}
        self._seen = found
        return list(found.values())

    def _see(self, id: str, folder: Path) -> _Seen:
        files = FolderFiles(folder)
        keys = (JOB_FILE, RESULT_FILE, ROUNDS_FILE, BILL_FILE, USAGE_FILE)
        versions, known = list(map(files.version, keys)), self._seen.get(id)
        if known and known.versions == versions:
            return known
        usage, bill = _usage(files), None
        job = _job(id, files, usage)
        with suppress(FedfareError):
            bill = _bill(job, files, ())
            start = bill.period.start if bill.period else job.created
            job = replace(job, cost=bill.total, created=start)
        return _Seen(versions, files, job, usage, bill)

    def _now(self, seen: _Seen) -> Job:
        job, usage = seen.job, seen.usage
        # A run writes its job just before its meter starts.
        heard: float = seen.files.changed_at(JOB_FILE)
        if usage.open and usage.measured_at:
            heard = usage.measured_at.timestamp()
        if job.state != "Running" or self._clock() - heard < _SILENT_SECONDS:
            return job
        job = replace(job, state="Interrupted", message=_INTERRUPTED)
        killed = replace(job, crashes=job.crashes + 1, last_crash="The run was killed.")
        return killed if usage.open else job


def _job(id: str, files: FolderFiles, usage: LocalUsage) -> Job:
    kills = [gap for gap in usage.gaps if gap.startswith(KILLED)]
    job = Job(
        id=id,
        namespace=LOCAL_NAMESPACE,
        name=id.rpartition("/")[2],
        state="Running",
        created=files.changed_at(JOB_FILE) or files.changed_at(""),
        uid=str(files.folder),
        crashes=len(kills),
        last_crash=kills[-1] if kills else "",
    )
    try:
        manifest = read_manifest(files)
        named = manifest.metadata
        job = replace(job, manifest=manifest, name=named.name, labels=named.labels or {})
        job = replace(job, namespace=named.namespace or job.namespace)
        if result := read_document(files, RESULT_FILE, Result):
            return replace(job.with_result(result), state=result.state, message=result.message)
        return job.with_rounds(parse_rounds(files.last_lines(ROUNDS_FILE, _TAIL_BYTES)).records)
    except FedfareError as error:
        return replace(job, state="Damaged", message=str(error))


def _usage(files: FolderFiles) -> LocalUsage:
    with suppress(FedfareError):
        return read_document(files, USAGE_FILE, LocalUsage) or LocalUsage()
    return LocalUsage()


def _bill(job: Job, files: FolderFiles, records: Sequence[RoundRecord]) -> Statement:
    if not files.size(BILL_FILE):
        raise InputError(f"The run has no {BILL_FILE}.")
    if max(files.size(BILL_FILE), files.size(USAGE_FILE)) > _LARGEST_BILL:
        raise InputError(f"The run's bill is larger than the limit of {_LARGEST_BILL >> 20} MiB.")
    with suppress(ArithmeticError, ValueError):
        whose = Whose(job.namespace, job.name, dict(job.labels))
        bill = folder_statement(files.folder, records=records, whose=whose)
        if all(map(_is_plausible, bill.charges)):
            return bill
    raise InputError(f"{BILL_FILE} is damaged: a number in it is out of range.")


def _gaps(job: Job, bill: Statement) -> list[str]:
    """That a run has not ended is no gap while it is seen to go on."""
    return [gap for gap in bill.gaps if not (job.state == "Running" and gap.startswith(UNENDED))]


def _is_plausible(line: Charge) -> bool:
    amounts = (line.quantity, line.unit_price, line.cost)
    is_dated = ALWAYS.start <= line.start <= line.end <= ALWAYS.end
    return is_dated and all(abs(amount.adjusted()) < _MOST_DIGITS for amount in amounts)
