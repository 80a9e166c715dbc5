"""Whose the bytes in the bucket are, by their prefix."""

import re
from collections import Counter
from collections.abc import Iterable

from fedfare_billing.usage import PLATFORM, namespace_itself
from fedfare_core.cluster.names import JobKey

_JOB_KEY = re.compile(r"([a-z0-9-]+)/jobs/([a-z0-9.-]+)/([a-z0-9-]+)/")
_NAMESPACE_KEY = re.compile(r"([a-z0-9-]+)/")


def bytes_by_owner(sizes: Iterable[tuple[str, int]]) -> Counter[JobKey]:
    stored: Counter[JobKey] = Counter()
    for key, size in sizes:
        if match := _JOB_KEY.match(key):
            stored[JobKey(*match.groups())] += size
        elif match := _NAMESPACE_KEY.match(key):
            stored[namespace_itself(match[1])] += size
        else:
            stored[PLATFORM] += size
    return stored
