"""Records jobs, the terms on which they are billed, and the bytes that they keep."""

import json
from collections.abc import Mapping
from sqlite3 import Connection

from fedfare_billing.ledger.tables import account_id, add_gap, advance_clock, read_clock
from fedfare_billing.meters.jobs import SeenJob
from fedfare_billing.periods import Span
from fedfare_billing.usage import Terms
from fedfare_core.cluster.billing_access import HOLD_SECONDS
from fedfare_core.cluster.names import JobKey

_OLDER = "The job is older than the ledger, which holds nothing of this span."


def adopt_terms(db: Connection, terms: Terms, now: int) -> None:
    newest = db.execute("SELECT document FROM terms ORDER BY id DESC LIMIT 1").fetchone()
    if newest is None:
        advance_clock(db, "begun", now)
    elif (kept := Terms.model_validate_json(newest[0])).model_copy(update={"since": 0}) == terms:
        return
    else:
        now = max(now, kept.since)
    document = terms.model_copy(update={"since": now}).model_dump_json()
    db.execute("INSERT INTO terms (document) VALUES (?)", (document,))


def record_job(db: Connection, job: SeenJob) -> None:
    account = account_id(db, job.key, job.created)
    (labels,) = db.execute("SELECT labels FROM accounts WHERE id = ?", (account,)).fetchone()
    begun = read_clock(db, "begun") or 0
    missed = job.billed_before or job.created < begun - HOLD_SECONDS
    if labels is None and job.created < begun and missed:
        add_gap(db, Span(job.created, begun), _OLDER, account)
    db.execute(
        """UPDATE accounts SET name = :name, labels = :labels, opened = :created, budget = :budget,
            ended = :ended, closed = iif(:ended IS NULL, NULL, closed)
        WHERE id = :id""",
        {
            "id": account,
            "name": job.key.name,
            "labels": json.dumps(job.labels),
            "created": job.created,
            "budget": job.budget,
            "ended": job.ended,
        },
    )


def record_size(db: Connection, owner: JobKey, size: int, now: int) -> None:
    """The last size is taken to have held until now."""
    account = account_id(db, owner, now)
    last = db.execute(
        "SELECT start, end, bytes FROM stored WHERE account = ? ORDER BY start DESC LIMIT 1",
        (account,),
    ).fetchone()
    if last and now < last[1]:
        return
    if last:
        db.execute(
            "UPDATE stored SET end = ? WHERE account = ? AND start = ?", (now, account, last[0])
        )
    if size != (last[2] if last else 0):
        db.execute("REPLACE INTO stored VALUES (?, ?, ?, ?)", (account, now, now, size))


def record_bucket(db: Connection, sizes: Mapping[JobKey, int], now: int) -> None:
    """Whoever is not among `sizes` keeps nothing now."""
    keepers = db.execute(
        """SELECT namespace, name, uid FROM accounts WHERE
        (SELECT bytes FROM stored WHERE account = id ORDER BY start DESC LIMIT 1) > 0"""
    )
    emptied = {JobKey(*row): 0 for row in keepers}
    for owner, size in (emptied | dict(sizes)).items():
        record_size(db, owner, size, now)
