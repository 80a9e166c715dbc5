"""The bucket, and a MinIO user for each job and each namespace."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from urllib.parse import urlsplit

import urllib3
from minio import MinioAdmin, S3Error
from minio.credentials.providers import StaticProvider
from minio.error import MinioAdminException, MinioException
from minio.minioadmin import _COMMAND

from fedfare_core.cluster.credentials import Owner, owner_of, store_policy, user_name
from fedfare_core.cluster.layout import PREPARED_PREFIX
from fedfare_core.cluster.names import JobKey
from fedfare_core.store.s3 import S3Store, connect
from fedfare_core.store.settings import StoreSettings
from fedfare_operator.access import UnavailableError
from fedfare_operator.access.sealing import seal


class StoreUsers:
    """With a `shared` key, for a store that has no admin API, everyone gets that one."""

    def __init__(self, root: StoreSettings, shared: StoreSettings | None = None) -> None:
        self._root, self._shared, self._own_users = root, shared, shared is None
        timeout = urllib3.Timeout(connect=3, read=15)
        pool = urllib3.PoolManager(timeout=timeout, retries=urllib3.Retry(1), maxsize=10)
        self._client = connect(root, pool)
        url = urlsplit(root.endpoint)
        self._admin = MinioAdmin(
            endpoint=url.netloc,
            credentials=StaticProvider(root.access_key, root.secret_key),
            region=root.region,
            secure=url.scheme == "https",
            http_client=pool,
        )
        # The store cannot say which password a user has.
        self._passwords: dict[Owner, str] = {}

    def settings_of(self, owner: Owner, password: str) -> StoreSettings:
        return self._shared or replace(self._root, access_key=user_name(owner), secret_key=password)

    def admit(self, owner: Owner, password: str) -> None:
        """Make the user, or make it again if the store was wiped."""
        user = user_name(owner)
        with self._explaining():
            if self._passwords.get(owner) == password and self._exists(user):
                return
            self.ensure_bucket()
            if self._own_users:
                self._admin.policy_add(user, policy=store_policy(owner, self._root.bucket))
                self._add_user(user, password)
                self._admin.policy_set(user, user=user)
            self._passwords[owner] = password

    def owners(self) -> set[Owner]:
        if not self._own_users:
            return set(self._passwords.copy())
        with self._explaining():
            return set(filter(None, map(owner_of, json.loads(self._admin.user_list()))))

    def remove(self, owner: Owner) -> None:
        self._passwords.pop(owner, None)
        with self._explaining():
            if self._own_users and self._exists(user_name(owner)):
                self._admin.user_remove(user_name(owner))
                self._admin.policy_remove(user_name(owner))

    def remove_prepared_data(self, job: JobKey) -> None:
        """The job's copy of its data, which an aggregator that was cut short leaves behind."""
        store = S3Store(self._root, job.store_prefix)
        store.delete(*store.list(PREPARED_PREFIX))

    def ensure_bucket(self) -> None:
        with self._explaining():
            if not self._client.bucket_exists(self._root.bucket):
                try:
                    self._client.make_bucket(self._root.bucket)
                except S3Error as error:
                    if error.code != "BucketAlreadyOwnedByYou":
                        raise

    def _add_user(self, user: str, password: str) -> None:
        """As `MinioAdmin.user_add`, which offers no choice of cipher.

        It needs two private names of minio-py. The images take that library from the lock, and
        tests/operator/test_access.py logs in to a real MinIO as users that this made.
        """
        request = json.dumps({"status": "enabled", "secretKey": password}).encode()
        self._admin._url_open(
            method="PUT",
            command=_COMMAND.ADD_USER,
            query_params={"accessKey": user},
            body=seal(request, self._root.secret_key),
        )

    def _exists(self, user: str) -> bool:
        with suppress(MinioAdminException):
            return not self._own_users or bool(self._admin.user_info(user))
        return False

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        failing = f"The store at {self._root.endpoint}"
        try:
            yield
        except urllib3.exceptions.HTTPError as error:
            raise UnavailableError("StoreUnavailable", f"{failing} does not answer.") from error
        except MinioAdminException as error:
            mend = "If it is not MinIO, set the chart's store.ownUsers to false, with a shared key."
            message = f"{failing} refuses to manage users. {mend} It says: {error}"
            raise UnavailableError("StoreUnavailable", message) from error
        except MinioException as error:
            cause = error.message if isinstance(error, S3Error) else error
            raise UnavailableError("StoreUnavailable", f"{failing} refuses: {cause}") from error
