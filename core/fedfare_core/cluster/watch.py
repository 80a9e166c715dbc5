"""Follows the objects of one kind: list, watch, and list again, whatever ended the watch."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from threading import Event

from fedfare_core.cluster.kinds import Kind, Object
from fedfare_core.cluster.kube import Kube, KubeError, raise_if_refused, with_query

log = logging.getLogger(__name__)

_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 15.0


@dataclass(frozen=True)
class Listed:
    """Every object that exists now. One that is not here was deleted, perhaps unseen."""

    objects: list[Object]


@dataclass(frozen=True)
class Changed:
    """An object was added or changed, or else it was `deleted` and this was its last state."""

    object: Object
    deleted: bool


def follow(
    kube: Kube,
    kind: Kind,
    stop: Event,
    namespace: str | None = None,
    *,
    labels: str = "",
    relist_seconds: int = 60,
) -> Iterator[Listed | Changed]:
    """Yields until `stop` is set, which a quiet watch notices late: use a daemon thread."""
    wait = _FIRST_WAIT_SECONDS
    while not stop.is_set():
        try:
            objects, version = kube.listing(kind, namespace, labels=labels)
            yield Listed(objects)
            query = {"resourceVersion": version, "labelSelector": labels}
            for change in _watch(kube, kind.path(namespace), query, relist_seconds):
                if stop.is_set():
                    return
                yield change
            wait = _FIRST_WAIT_SECONDS
        except KubeError as error:
            log.warning("Watching %s failed, and starts again: %s", kind.plural, error)
            wait = min(2 * wait, _LONGEST_WAIT_SECONDS)
        stop.wait(wait)


def _watch(kube: Kube, path: str, query: dict[str, str], seconds: int) -> Iterator[Changed]:
    target = with_query(path, query | {"watch": "true", "timeoutSeconds": str(seconds)})
    with kube.reaching():
        response = kube.send("GET", target, timeout=seconds + 10)
        try:
            raise_if_refused(response)
            for line in response:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    raise KubeError(event["object"]["code"], event["object"]["message"])
                yield Changed(event["object"], deleted=event["type"] == "DELETED")
        finally:
            response.close()
            response.release_conn()
