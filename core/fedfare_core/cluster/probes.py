"""The kubelet's probes."""

from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


def serve_probes(port: int, checks: dict[str, Callable[[], bool]]) -> None:
    """Answer each path with 200 while its check holds, from a thread of its own."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            check = checks.get(self.path)
            self.send_response(404 if check is None else 200 if check() else 503)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            """Probes are not news."""

    Thread(target=ThreadingHTTPServer(("", port), Handler).serve_forever, daemon=True).start()
