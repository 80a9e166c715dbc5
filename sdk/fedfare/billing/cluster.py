"""Fetches usage from a cluster's billing controller, through the API server's proxy."""

import base64
import json
from dataclasses import dataclass, field

from fedfare_billing.periods import Span
from fedfare_billing.usage import Usage
from fedfare_core.cluster import billing_access as access
from fedfare_core.cluster.kinds import SECRET, SERVICE, Object
from fedfare_core.cluster.kube import Kube, KubeError, raise_if_refused, with_query
from fedfare_core.cluster.names import AUTHOR_SECRET
from fedfare_core.errors import FedfareError, InputError

_ANSWER_SECONDS = 120


@dataclass(frozen=True)
class Billing:
    """A way to the controller. A reader's `token` opens every bill, an author's one namespace's."""

    kube: Kube
    namespace: str
    service: str
    token: str = field(repr=False)

    @property
    def sees_all(self) -> bool:
        return self.token.partition(":")[0] == access.EVERY_NAMESPACE

    def usage(self, window: Span, namespace: str | None = None, job: str | None = None) -> Usage:
        proxy = SERVICE.path(self.namespace, f"{self.service}:{access.BILLING_PORT}", "proxy")
        query = {"start": str(window.start), "end": str(window.end)}
        query |= {"namespace": namespace or "", "job": job or ""}
        target, headers = with_query(f"{proxy}/usage", query), {access.TOKEN_HEADER: self.token}
        with self.kube.reaching():
            response = self.kube.send("GET", target, None, headers, _ANSWER_SECONDS)
            content = response.data
        if response.status < 500 and content.startswith(b'{"detail"'):
            raise InputError(str(json.loads(content)["detail"]))
        try:
            raise_if_refused(response)
        except KubeError as error:
            if error.status in (401, 403):
                raise InputError(
                    f"You may not reach billing through the API server: {error}. "
                    "Ask whoever installed Fedfare to add you to store.proxyUsers."
                ) from None
            raise FedfareError(
                f"Billing is not answering: {error}. Try again, or see "
                f"`kubectl -n {self.namespace} logs deploy/{self.service}`."
            ) from None
        return Usage.from_json(content, "Billing's answer")


def find_billing(kube: Kube, namespace: str) -> Billing:
    """As a reader if the user is one, and else as an author in the namespace."""
    as_author = _billing(kube, _secret(kube, namespace, AUTHOR_SECRET))
    # Anyone can name a Secret so in a namespace of their own, so the likely places come first.
    for place in dict.fromkeys([as_author.namespace] if as_author else [namespace, kube.namespace]):
        if as_reader := _billing(kube, _secret(kube, place, access.READER_SECRET)):
            return as_reader
    if as_author:
        return as_author
    found = [each for secret in _reader_secrets(kube) if (each := _billing(kube, secret))]
    if len(found) > 1:
        raise InputError(
            f"Fedfare is installed in {', '.join(each.namespace for each in found)}. Choose one "
            "with `kubectl config set-context --current --namespace NAMESPACE`."
        )
    if not found:
        raise InputError(
            f"You have no way to the bills of the namespace {namespace}. An author needs the edit "
            "role there, and the platform team a place in the chart's billing.readers. Check too "
            "that Fedfare is installed with billing, and that the namespace has had a job."
        )
    return found[0]


def _billing(kube: Kube, secret: Object | None) -> Billing | None:
    data = (secret or {}).get("data") or {}
    token, service = (
        base64.b64decode(data.get(key, "")).decode(errors="replace")
        for key in (access.TOKEN_KEY, access.SERVICE_KEY)
    )
    namespace, _, name = service.partition("/")
    return Billing(kube, namespace, name, token) if token and name else None


def _secret(kube: Kube, namespace: str, name: str) -> Object | None:
    try:
        return kube.get(SECRET, namespace, name)
    except KubeError as error:
        if error.status == 401:
            raise InputError(f"{kube.server} does not accept your kubeconfig. Log in.") from None
        if error.status != 403:
            raise
        return None


def _reader_secrets(kube: Kube) -> list[Object]:
    try:
        return kube.list(SECRET, fields=f"metadata.name={access.READER_SECRET}")
    except KubeError as error:
        if error.status != 403:
            raise
        return []
