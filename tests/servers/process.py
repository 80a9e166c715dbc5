"""Starts and stops the programs that tests and benchmarks run against."""

import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

PROGRAMS = Path(__file__).resolve().parents[2] / ".tools/servers/bin"


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, what, seconds=90):
    """The first true value of `condition()`. `what` may be a function, to describe a late state."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what() if callable(what) else what}")
        time.sleep(0.05)
    return value


class Process:
    """A program with a log and a process group of its own. It can be stopped and started again."""

    def __init__(self, command, log, variables=None):
        self.command = [str(part) for part in command]
        self.log = log
        self.variables = variables or {}
        self.popen = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            self.popen = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | self.variables,
                process_group=0,
            )
        wait_until(self._started, lambda: f"{self.command[0]} to start:\n{self.output()[-3000:]}")

    def ready(self):
        return True

    def output(self):
        return self.log.read_text(errors="replace")

    def signal(self, number):
        """Signal the program and its children."""
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def terminate(self):
        """Stop it as a kubelet does, and return its exit status."""
        self.popen.terminate()
        status = self.popen.wait(60)
        self.kill()
        return status

    def kill(self):
        if self.popen:
            self.signal(signal.SIGKILL)
            self.popen.wait()
            self.popen = None

    def _started(self):
        if self.popen.poll() is not None:
            raise RuntimeError(f"{self.command[0]} ended at once:\n{self.output()[-3000:]}")
        return self.ready()
