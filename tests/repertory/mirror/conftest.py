import pytest
from s3 import BUCKET, s3_server


@pytest.fixture(scope="session")
def _s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as started:
        yield started


@pytest.fixture
def s3(_s3, monkeypatch):
    """The process of an S3 server, at which this test's clients are pointed."""
    server, variables = _s3
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture
def bucket(s3, tmp_path):
    return f"s3://{BUCKET}/{tmp_path.name}"


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def url(request, tmp_path):
    """An empty mirror of each kind."""
    return request.getfixturevalue("bucket") if request.param == "s3" else str(tmp_path / "mirror")
