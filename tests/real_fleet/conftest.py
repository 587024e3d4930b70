from contextlib import closing

import pytest

from tests.real_fleet.servers import FaultyProxy, SeaweedFS, use_endpoint


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with closing(SeaweedFS(tmp_path_factory.mktemp("s3"))) as server:
        yield server


@pytest.fixture
def bucket(s3, monkeypatch):
    """An empty prefix, with the AWS variables set for its server."""
    use_endpoint(monkeypatch, s3.port)
    return s3.bucket()


@pytest.fixture
def proxy(s3, bucket, monkeypatch):
    """Stores that start from now on reach the server through it."""
    with closing(FaultyProxy(s3.port)) as proxy:
        use_endpoint(monkeypatch, proxy.port)
        yield proxy
