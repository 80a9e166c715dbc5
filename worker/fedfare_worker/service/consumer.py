"""Runs a Celery worker with a process for each of the pod's cores.

The main process imports torch, so that its children share the memory, but never touches a tensor:
threads that torch started before a fork would hang the children.
"""

import logging
from functools import cache

from fedfare_core.cluster.broker import TASK_NAME, Broker
from fedfare_core.cluster.messages import Order
from fedfare_core.cluster.settings import PodSettings
from fedfare_worker.service.handler import Handler
from fedfare_worker.service.watchdog import Watchdog


def consume() -> None:
    settings = PodSettings.from_variables()
    broker = Broker(settings.redis_url, settings.key)
    handler = cache(lambda: Handler(settings, broker))

    def perform(order: str) -> None:
        handler().handle(Order.model_validate_json(order))

    broker.celery.task(perform, name=TASK_NAME)
    Watchdog(broker, settings.cores, settings.port).install()
    # Two lines for each task would drown everything else.
    for name in ("celery.worker.strategy", "celery.app.trace"):
        logging.getLogger(name).setLevel(logging.WARNING)
    options = ["--pool=prefork", f"--concurrency={settings.cores}", "--loglevel=INFO"]
    # With mingle and gossip, a worker can hang for good as it starts.
    options += ["--without-mingle", "--without-gossip", "--without-heartbeat"]
    broker.celery.start(["--quiet", "worker", *options])
