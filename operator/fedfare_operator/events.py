"""The Events that `kubectl describe flj` lists: one for each crash and each change of state."""

import logging
from datetime import datetime

from fedfare_core.cluster.kinds import EVENT, FLJOB
from fedfare_core.cluster.kube import Kube, KubeError
from fedfare_operator.children.metadata import FIELD_MANAGER
from fedfare_operator.decide.verdict import Verdict, one_line
from fedfare_operator.job import Job
from fedfare_operator.status import JobStatus

log = logging.getLogger(__name__)


def changes(old: JobStatus, new: JobStatus, verdict: Verdict) -> list[tuple[str, str, str]]:
    """The type, reason and message of each event. Where a Job has such an event, its reason."""
    events = []
    if new.crashes and new.crashes.count > (old.crashes.count if old.crashes else 0):
        events.append(("Warning", "PodCrashed", new.crashes.last))
    if old.state == "Suspended" != new.state:
        events.append(("Normal", "Resumed", "The job is resumed."))
    if (old.state, old.reason) != (new.state, new.reason) and new.state != "Finishing":
        amiss = verdict.warning or new.state in ("Stalled", "Failed")
        usual = {"Complete": "Completed", "Suspended": "Suspended"}.get(verdict.state)
        reason = verdict.reason if amiss or not usual else usual
        events.append(("Warning" if amiss else "Normal", reason, one_line(verdict.message)))
    return events


def record_changes(kube: Kube, job: Job, new: JobStatus, verdict: Verdict, now: datetime) -> None:
    key, time = job.key, now.isoformat()
    subject = {"name": key.name, "namespace": key.namespace, "uid": key.uid}
    for kind, reason, message in changes(job.status, new, verdict):
        log.info("%s/%s: %s: %s", key.namespace, key.name, reason, message)
        event = {
            "metadata": {"generateName": f"{key.name}-", "namespace": key.namespace},
            "involvedObject": subject | {"apiVersion": FLJOB.api_version, "kind": FLJOB.name},
            "source": {"component": FIELD_MANAGER},
            "type": kind,
            "reason": reason,
            "message": message,
            "count": 1,
            "firstTimestamp": time,
            "lastTimestamp": time,
        }
        try:
            kube.create(EVENT, event)
        except KubeError as error:
            log.warning("An event of %s/%s is lost: %s", key.namespace, key.name, error)
