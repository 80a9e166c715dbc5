"""The connections to an S3 store, and the count of what goes through them."""

from collections import Counter
from collections.abc import Callable
from threading import Lock
from typing import Any, Literal
from urllib.parse import urlsplit

import urllib3

from fedfare_core.store.base import Requests

Send = Callable[..., urllib3.BaseHTTPResponse]
"""Makes one HTTP request, with the arguments of urllib3's `urlopen`."""
Traffic = Counter[Literal["put", "get", "list", "delete", "bytes_in", "bytes_out"]]
"""Requests by kind, and the bytes of objects that went into the store and came out of it."""


class CountingPool(urllib3.PoolManager):
    """Counts each request that the store answered. Like S3's bill, it leaves out server errors."""

    def __init__(self, send: Send | None = None) -> None:
        super().__init__(timeout=urllib3.Timeout(connect=5, read=30), retries=False, maxsize=16)
        self.requests: Requests = Counter()
        self._bytes: Traffic = Counter()
        self._send = send
        self._lock = Lock()

    def traffic(self) -> Traffic:
        with self._lock:
            return self._bytes + Counter(dict(self.requests))

    def urlopen(self, method: str, url: str, **options: Any) -> Any:  # type: ignore[override]
        response = (self._send or super().urlopen)(method, url, redirect=False, **options)
        if response.status < 500:
            kind = _kind(method, url)
            with self._lock:
                self.requests[kind] += 1
                if method == "PUT":
                    self._bytes["bytes_in"] += len(options.get("body") or b"")
                elif method == "GET" and kind == "get" and response.status < 300:
                    self._bytes["bytes_out"] += int(response.headers.get("Content-Length", 0))
        return response


def _kind(method: str, url: str) -> Literal["put", "get", "list", "delete"]:
    if method in ("GET", "HEAD"):
        return "list" if "list-type=" in urlsplit(url).query else "get"
    return "delete" if method == "DELETE" else "put"
