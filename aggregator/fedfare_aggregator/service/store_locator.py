"""Finds what a job names in its namespace's part of the store."""

import os
import posixpath
import re
from dataclasses import replace
from pathlib import Path

from fedfare_aggregator.service.patient_store import PatientStore
from fedfare_core.cluster.layout import UNFINISHED_FILE
from fedfare_core.cluster.names import data_prefix
from fedfare_core.data import cache_folder
from fedfare_core.errors import InputError, did_you_mean
from fedfare_core.store.fetch import fetch, fetch_address, split_address
from fedfare_core.store.s3 import S3Store, StoreDeniedError


class StoreLocator:
    """A relative path starts at the namespace's data/ prefix. An absolute one is in the image."""

    def __init__(self, bucket: S3Store, namespace: str, own: PatientStore) -> None:
        self._bucket, self._namespace, self._own = bucket, namespace, own
        self._copies = cache_folder() / "fetched"

    def locate(self, reference: str, field: str) -> Path:
        try:
            if reference.startswith("s3://"):
                return self._own.patiently(lambda: self._at_address(reference))
            if reference.startswith("/") and os.path.exists(reference):  # noqa: PTH110
                return Path(reference)
            return self._in_data(reference)
        except InputError as error:
            raise InputError(f"{field}: {error}") from None

    def find_named(self, name: str) -> Path | None:
        found = self._fetch(data_prefix(self._namespace) + name)
        return found if found and found.is_dir() else None

    def without_copies(self, message: str) -> str:
        """The message with each file named as its author knows it."""
        return re.sub(rf"{re.escape(str(self._copies))}/[0-9a-f]+/", "", message)

    def _in_data(self, reference: str) -> Path:
        prefix = data_prefix(self._namespace)
        key = posixpath.normpath(posixpath.join(prefix, reference.replace("\\", "/")))
        put = f"`fedfare data put -n {self._namespace} PATH"
        if "://" in reference or not key.startswith(f"{self._namespace}/"):
            raise InputError(
                f"{reference} is outside the namespace's data. Put it there with {put}`, and give "
                "the name that it prints."
            )
        if found := self._fetch(key):
            return found
        keys = self._own.patiently(lambda: self._bucket.under(prefix).list(""))
        names = sorted({each.partition("/")[0] for each in keys})
        near = did_you_mean(posixpath.basename(key), names) if names else ""
        raise InputError(
            f"{self._bucket.address(key)} does not exist. Put it there with {put} --as "
            f"{reference}`, then apply the job again. {near}".strip()
        )

    def _fetch(self, key: str) -> Path | None:
        found = self._own.patiently(lambda: fetch(self._bucket, key, self._copies))
        if found and (found / UNFINISHED_FILE).exists():
            raise InputError(
                f"{self._bucket.address(key)} is only partly there. Run `fedfare data put` on it "
                "to its end, then apply the job again."
            )
        return found

    def _at_address(self, address: str) -> Path:
        bucket, key = split_address(address)
        is_ours = bucket == self._bucket.settings.bucket
        if is_ours and key.startswith(f"{self._namespace}/"):
            found = self._fetch(key)
        elif not is_ours and {"AWS_ACCESS_KEY_ID", "AWS_ENDPOINT_URL"} & os.environ.keys():
            found = fetch_address(address, self._copies)
        else:
            found = self._elsewhere(S3Store(replace(self._bucket.settings, bucket=bucket)), key)
        if found is None:
            raise InputError(f"{address} does not exist.")
        return found

    def _elsewhere(self, store: S3Store, key: str) -> Path | None:
        try:
            return fetch(store, key, self._copies)
        except StoreDeniedError as error:
            # If this is refused too, the job's user is only missing for the moment.
            self._bucket.list(data_prefix(self._namespace) + UNFINISHED_FILE)
            raise InputError(
                f"{error} A job reads {self._bucket.address(self._namespace)}/: put the data "
                "there with `fedfare data put`."
            ) from None
