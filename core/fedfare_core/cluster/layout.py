"""What lies in a namespace's part of the store, beside each job's own files."""

from fedfare_core.cluster.names import JobKey, jobs_prefix
from fedfare_core.outputs import RESULT_FILE
from fedfare_core.store.s3 import S3Store

UNFINISHED_FILE = ".unfinished"
"""Lies in a folder of data until all of it has been put, so that no job trains on half."""
PREPARED_PREFIX = "prepared/"
"""Under a job's prefix while it runs: its data as arrays for its workers, and its devices' plan."""


def finished_jobs(bucket: S3Store, namespace: str, name: str) -> list[JobKey]:
    """The jobs of this name that left a result, deleted ones too, the newest first."""
    prefix = jobs_prefix(namespace, name)
    results = [
        (entry.modified, uid)
        for entry in bucket.entries(prefix)
        for uid, _, file in [entry.key.removeprefix(prefix).partition("/")]
        if file == RESULT_FILE
    ]
    return [JobKey(namespace, name, uid) for _, uid in sorted(results, reverse=True)]
