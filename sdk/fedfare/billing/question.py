"""From what a user asks of a cluster's bills to a statement. The pricing is done here."""

import re
from dataclasses import dataclass, replace

from fedfare.billing.cluster import find_billing
from fedfare_billing.periods import Span
from fedfare_billing.prices import PriceBook
from fedfare_billing.reports.statement import REPRICED, Choice, Statement, statement
from fedfare_billing.usage import Usage
from fedfare_core.cluster.kube import Kube
from fedfare_core.errors import InputError


@dataclass(frozen=True)
class Question:
    """`book` and `pods_as` replace those with which the usage was billed."""

    window: Span
    choice: Choice
    job_name: str | None = None
    by: str | None = None
    book: PriceBook | None = None
    pods_as: str | None = None


def ask(kube: Kube, question: Question) -> Statement:
    choice, window = question.choice, question.window
    here = kube.namespace if choice.namespace is None else choice.namespace
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", here):
        raise InputError(f"--namespace: {here[:80]!r} is not the name of a namespace.")
    billing = find_billing(kube, here)
    if choice.spread_shared and not billing.sees_all:
        raise InputError(
            "--shared spread rests on everyone's bills, so it needs the chart's reader role. "
            f"You see only the namespace {here}."
        )
    if question.job_name or not billing.sees_all:
        choice = replace(choice, namespace=here)
    if question.job_name:
        usage = billing.usage(window, here, question.job_name)
        choice = replace(choice, job=usage.accounts[0].uid)
        if choice.spread_shared:
            everyone = billing.usage(window)
            accounts = {each.id: each for each in usage.accounts + everyone.accounts}
            kept = {"training": usage.training, "accounts": list(accounts.values())}
            usage = everyone.model_copy(update=kept)
    else:
        usage = billing.usage(window, None if choice.spread_shared else choice.namespace)
    return answer(usage, replace(question, choice=choice))


def answer(usage: Usage, question: Question) -> Statement:
    choice = question.choice
    by = question.by or (None if choice.job else "job" if choice.namespace else "namespace")
    asked = {"book": question.book, "pods_as": question.pods_as}
    changes = {name: value for name, value in asked.items() if value is not None}
    if not changes:
        return statement(usage, choice, by)
    terms = {id: each.model_copy(update=changes) for id, each in usage.terms.items()}
    # A budget was held against the prices of its time.
    accounts = [account._replace(budget=None) for account in usage.accounts]
    made = statement(usage.model_copy(update={"terms": terms, "accounts": accounts}), choice, by)
    return replace(made, notes=[REPRICED, *made.notes])
