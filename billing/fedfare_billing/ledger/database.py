"""The SQLite file. Threads and processes may share it, and a reader never holds up a writer."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from threading import Lock

from fedfare_billing.ledger.schema import migrate
from fedfare_core.errors import InputError

_BUSY_SECONDS = 30


class Database:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = Lock()
        try:
            self._db = self._connect()
            self._db.execute("PRAGMA journal_mode = WAL")
            # The store forgets an event once it is answered, so a commit must survive a power cut.
            self._db.execute("PRAGMA synchronous = FULL")
            with self.writing() as db:
                migrate(db, path)
        except sqlite3.Error as error:
            raise InputError(
                f"Cannot open the ledger {path}: {error}. Check its volume, or restore a copy."
            ) from None

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """One transaction: all of it is on disk when the block ends, or none."""
        with self._lock, self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield self._db

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """The ledger as it was at one moment."""
        with closing(self._connect()) as db:
            db.execute("BEGIN")
            yield db

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(
            self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
