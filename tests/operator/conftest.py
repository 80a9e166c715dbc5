from contextlib import ExitStack

import pytest

from tests.operator.release import CHART, Release
from tests.servers.minio_server import MinioServer
from tests.servers.redis_server import RedisServer


@pytest.fixture(scope="session")
def with_crd(api_server):
    crd = CHART / "generated/crd.yaml"
    applied = api_server.kubectl("apply", "--server-side", "--force-conflicts", "-f", crd)
    assert applied.returncode == 0, applied.stderr
    assert api_server.kubectl("wait", "--for=condition=Established", "-f", crd).returncode == 0
    return api_server


@pytest.fixture(scope="module")
def servers(with_crd, tmp_path_factory):
    """A store and a Redis that no other module uses, since the operator removes stray users."""
    folder = tmp_path_factory.mktemp("servers")
    with MinioServer(folder) as minio, RedisServer(folder) as redis:
        yield with_crd, minio, redis


@pytest.fixture(scope="module")
def release(servers, tmp_path_factory):
    with Release(*servers, tmp_path_factory.mktemp("operator")) as release:
        yield release


@pytest.fixture
def jobs(release):
    return release.jobs


@pytest.fixture
def install(servers, tmp_path):
    """Installs a release of the test's own, with these values."""
    with ExitStack() as stack:
        yield lambda **values: stack.enter_context(Release(*servers, tmp_path, **values))
