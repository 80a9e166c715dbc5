"""The job's store as the round loop sees it: an outage is a long call, and not an error."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from fedfare_aggregator import blobs, checkpoints
from fedfare_aggregator.service.monitor import Monitor
from fedfare_aggregator.service.shutdown import Shutdown
from fedfare_core.store import MissingKeyError, StoreError
from fedfare_core.store.s3 import S3Store

T = TypeVar("T")


class PatientStore:
    def __init__(self, store: S3Store, monitor: Monitor, shutdown: Shutdown) -> None:
        self.requests = store.requests
        self.has_new_checkpoint = False
        self._store, self._monitor, self._shutdown = store, monitor, shutdown
        self._remover = ThreadPoolExecutor(1)
        self._removals: list[Future[None]] = []

    def __str__(self) -> str:
        return str(self._store)

    def put(self, key: str, content: bytes, *, durable: bool = True) -> None:
        self.patiently(lambda: self._store.put(key, content))
        self.has_new_checkpoint |= key.startswith(checkpoints.PREFIX)

    def get(self, key: str) -> bytes:
        return self.patiently(lambda: self._store.get(key))

    def list(self, prefix: str) -> list[str]:
        self.settle()
        return self.patiently(lambda: self._store.list(prefix))

    def delete(self, *keys: str) -> None:
        if not all(key.startswith(blobs.PREFIX) for key in keys):
            self.patiently(lambda: self._store.delete(*keys))
            return
        # These keys are never used again, so the round need not wait. The sweep at the next
        # checkpoint removes any that an outage leaves.
        self._removals = [removal for removal in self._removals if not removal.done()]
        self._removals.append(self._remover.submit(self._store.delete, *keys))

    def settle(self) -> None:
        """Wait for the removals under way."""
        while wait(self._removals, timeout=1).not_done:
            self._shutdown.check()

    def cancel_removals(self) -> None:
        self._remover.shutdown(wait=False, cancel_futures=True)

    def patiently(self, call: Callable[[], T]) -> T:
        waited = False
        while True:
            try:
                outcome = call()
            except MissingKeyError:
                raise
            except StoreError as error:
                waited = True
                self._monitor.waiting("WaitingForStore", f"Waiting for the store. {error}")
                self._shutdown.check()
                time.sleep(1)
            else:
                if waited:
                    self._monitor.progressed()
                return outcome
