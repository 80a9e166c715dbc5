"""The liveness probe: `python -m fedfare_worker.service.probe`. It imports next to nothing."""

import os
import sys
import time
from pathlib import Path

STALE_SECONDS = 30


def health_file() -> Path:
    """The worker touches it every second that it is well."""
    return Path(os.environ.get("FEDFARE_CACHE") or "/tmp") / "worker-is-well"


def main() -> None:
    # There is no file until the worker has loaded its libraries.
    if health_file().exists():
        seconds = time.time() - health_file().stat().st_mtime
        if seconds > STALE_SECONDS:
            sys.exit(f"The worker is stuck: it was last well {seconds:.0f} s ago.")


if __name__ == "__main__":
    main()
