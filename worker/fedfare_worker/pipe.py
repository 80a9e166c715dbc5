"""A worker process of a local run. It reads a task a line, and writes a reply a line.

The first line sets it up. It ends when its input closes, so it never outlives a killed parent.
"""

import os
import sys
import threading
from queue import SimpleQueue

from fedfare_core.data import Dataset
from fedfare_core.local_setup import LocalSetup
from fedfare_core.store import FolderStore, StoreError
from fedfare_core.tasks import TASK, Reply


def main() -> None:
    # Whatever the user's model prints goes to standard error, apart from the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    lines: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_read_until_closed, args=[lines], daemon=True).start()

    # Loading torch takes seconds, which pass while the parent prepares the data.
    from fedfare_worker.performer import Performer

    setup = LocalSetup.model_validate_json(lines.get())
    store = FolderStore(setup.store)
    performer = Performer(setup.job, Dataset.open(setup.dataset), store, setup.code_folder)
    while True:
        try:
            reply = performer.perform(TASK.validate_json(lines.get()))
        except StoreError as error:
            reply = Reply(error=str(error))
        replies.write(reply.model_dump_json().encode() + b"\n")
        replies.flush()


def _read_until_closed(lines: SimpleQueue[bytes]) -> None:
    with os.fdopen(os.dup(sys.stdin.fileno()), "rb") as tasks:
        while (line := tasks.readline()).endswith(b"\n"):
            lines.put(line)
    os._exit(0)


if __name__ == "__main__":
    main()
