"""Billing holds a job's pod until its time is recorded. If billing is down, the hold must end."""

from datetime import datetime

from fedfare_core.cluster.billing_access import POD_FINALIZER
from fedfare_core.cluster.kinds import POD, Object
from fedfare_core.cluster.kube import Kube, KubeError


def is_held(pod: Object) -> bool:
    return POD_FINALIZER in pod["metadata"].get("finalizers", ())


def seconds_to_release(pod: Object, hold_seconds: float, now: datetime) -> float | None:
    """None for a pod that is not waiting to go."""
    deleted = pod["metadata"].get("deletionTimestamp")
    if not (deleted and is_held(pod)):
        return None
    # The timestamp is the end of the grace period. With no hold, even that is not waited for.
    return hold_seconds and hold_seconds - (now - datetime.fromisoformat(deleted)).total_seconds()


def release(kube: Kube, pod: Object) -> None:
    metadata = pod["metadata"]
    # This kind of patch removes one finalizer, whatever has happened to the others.
    change = {"metadata": {"$deleteFromPrimitiveList/finalizers": [POD_FINALIZER]}}
    path = POD.path(metadata["namespace"], metadata["name"])
    try:
        kube.call("PATCH", path, change, content_type="application/strategic-merge-patch+json")
    except KubeError as error:
        if error.status != 404:
            raise
