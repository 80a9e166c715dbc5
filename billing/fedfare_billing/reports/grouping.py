"""The options `--by` and `--selector`: how accounts are grouped, and which are chosen."""

import re
from collections.abc import Callable

from fedfare_billing.usage import Account
from fedfare_core.errors import InputError, did_you_mean

SHARED = "(shared)"
_LABEL = r"[A-Za-z0-9][-A-Za-z0-9_./]*"


def account_name(account: Account) -> str:
    if not account.namespace:
        return SHARED
    return f"{account.namespace}/{account.name or '(data)'}"


def grouping(by: str) -> Callable[[Account], str]:
    """The name of an account's group. The platform's is always its own."""
    if by == "job":
        return account_name
    if by == "namespace":
        return lambda account: account.namespace or SHARED
    if match := re.fullmatch(f"label[:=]({_LABEL})", by):
        return lambda account: (
            (account.labels or {}).get(match[1]) or f"(no {match[1]})"
            if account.namespace
            else SHARED
        )
    if by.startswith("label"):
        raise InputError(f"--by: {by[:80]!r} names no label. Write it as label:team.")
    mend = did_you_mean(by[:80], ["job", "namespace", "label:KEY"])
    raise InputError(f"--by: {by[:80]!r} is not a way to group. {mend}")


def read_selector(text: str) -> dict[str, str]:
    """The labels that a job must have, from `team=vision,stage=prod`."""
    labels: dict[str, str] = {}
    for part in text.split(","):
        match = re.fullmatch(rf"\s*({_LABEL})\s*==?\s*([^=]*?)\s*", part)
        if not match:
            raise InputError(f"--selector: {part[:80]!r} is not KEY=VALUE, such as team=vision.")
        if labels.setdefault(match[1], match[2]) != match[2]:
            raise InputError(f"--selector: no job has two values of {match[1]}. Give one.")
    return labels
