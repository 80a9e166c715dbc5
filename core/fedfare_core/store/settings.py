"""Where an S3 store is, and who is asking."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from fedfare_core.errors import InputError

STORE_VARIABLES = {
    "endpoint": "FEDFARE_STORE_ENDPOINT",
    "bucket": "FEDFARE_STORE_BUCKET",
    "region": "FEDFARE_STORE_REGION",
    "access_key": "FEDFARE_STORE_ACCESS_KEY",
    "secret_key": "FEDFARE_STORE_SECRET_KEY",
}
"""The names of the settings in a pod's environment, and as the keys of a Secret."""


@dataclass(frozen=True)
class StoreSettings:
    """`endpoint` is a URL. With no access key, requests are anonymous."""

    endpoint: str
    bucket: str
    region: str
    access_key: str
    secret_key: str = field(repr=False)
    session_token: str | None = field(default=None, repr=False)

    @classmethod
    def from_variables(cls, variables: Mapping[str, str] = os.environ) -> Self:
        return cls(**{name: required(variables, each) for name, each in STORE_VARIABLES.items()})

    def to_variables(self) -> dict[str, str]:
        return {variable: getattr(self, name) for name, variable in STORE_VARIABLES.items()}


def required(variables: Mapping[str, str], name: str) -> str:
    if not variables.get(name):
        raise InputError(f"{name} is not set.")
    return variables[name]
