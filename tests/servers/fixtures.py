"""One server of each kind for the whole session. A test that breaks a server starts its own."""

import os
import uuid

import pytest

from tests.servers.process import PROGRAMS


@pytest.fixture(scope="session")
def server_programs():
    """The folder of redis-server, minio, etcd, kube-apiserver, kubectl and helm."""
    if not (PROGRAMS.parent / ".installed").exists():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("The servers are not installed: run infra/install-servers")
    return PROGRAMS


@pytest.fixture(scope="session")
def redis_server(server_programs, tmp_path_factory):
    from tests.servers.redis_server import RedisServer

    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def minio_server(server_programs, tmp_path_factory):
    from tests.servers.minio_server import MinioServer

    with MinioServer(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="session")
def api_server(server_programs, tmp_path_factory):
    from tests.servers.api_server import ApiServer

    with ApiServer(tmp_path_factory.mktemp("kubernetes")) as server:
        yield server


@pytest.fixture
def kube_namespace(api_server):
    """The name of a new namespace on the session's API server."""
    name = f"test-{uuid.uuid4().hex[:8]}"
    api_server.kube.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
    return name
