"""From a job's name to its files in the store."""

from fedfare_core.cluster.kinds import FLJOB, Object
from fedfare_core.cluster.kube import Kube, KubeError
from fedfare_core.cluster.layout import finished_jobs
from fedfare_core.cluster.names import JobKey
from fedfare_core.errors import InputError, did_you_mean
from fedfare_core.store.s3 import S3Store


def find_job(
    kube: Kube, bucket: S3Store, namespace: str, name: str
) -> tuple[JobKey, Object | None]:
    """The job's key and its FLJob; once that is deleted, the newest such job's key and None."""
    try:
        if job := kube.get(FLJOB, namespace, name):
            return JobKey(namespace, name, job["metadata"]["uid"]), job
        if finished := finished_jobs(bucket, namespace, name):
            return finished[0], None
        names = _names(kube, namespace)
    except KubeError as error:
        if error.status != 403:
            raise
        raise InputError(
            f"You may not read the FLJobs of the namespace {namespace}. "
            "Ask for the edit role there, or choose another namespace with -n."
        ) from None
    mend = did_you_mean(name, names) if names else "Choose another namespace with -n."
    raise InputError(
        f"The namespace {namespace} has no job {name}, and no deleted one finished there. {mend}"
    )


def _names(kube: Kube, namespace: str) -> list[str]:
    try:
        return [job["metadata"]["name"] for job in kube.list(FLJOB, namespace)]
    except KubeError as error:
        if error.status != 404:
            raise
        return []
