"""Runs a Celery worker with a process for each of the pod's cores.

The main process imports torch, so that its children share the memory, but never touches a tensor:
threads that torch started before a fork would hang the children.
"""

import logging
import os
import sys
from functools import cache

from fedfare_core.cluster.broker import TASK_NAME, Broker
from fedfare_core.cluster.messages import Order
from fedfare_core.cluster.settings import PodSettings
from fedfare_core.errors import InputError
from fedfare_worker.service.probe import health_file
from fedfare_worker.service.watchdog import Watchdog


def main() -> None:
    try:
        settings = PodSettings.from_variables()
    except InputError as error:
        sys.exit(f"error: {error}")
    # A container that restarts finds its predecessor's file.
    health_file().unlink(missing_ok=True)
    # These libraries would size their thread pools by the node's cores.
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    from fedfare_worker.service.handler import Handler

    health_file().parent.mkdir(parents=True, exist_ok=True)
    health_file().touch()
    broker = Broker(settings.redis_url, settings.key)
    handler = cache(lambda: Handler(settings, broker))

    def perform(order: str) -> None:
        handler().handle(Order.model_validate_json(order))

    broker.celery.task(perform, name=TASK_NAME)
    Watchdog(broker, settings.cores).install()
    # Two lines for each task would drown everything else.
    for name in ("celery.worker.strategy", "celery.app.trace"):
        logging.getLogger(name).setLevel(logging.WARNING)
    options = ["--pool=prefork", f"--concurrency={settings.cores}", "--loglevel=INFO"]
    # With mingle and gossip, a worker can hang for good as it starts.
    options += ["--without-mingle", "--without-gossip", "--without-heartbeat"]
    broker.celery.start(["--quiet", "worker", *options])


if __name__ == "__main__":
    main()
