"""Tests of finding and downloading the regions network's weights, against a local server."""

import hashlib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import pytest

from brainsweep.preprocess.regions import weights
from brainsweep.utils.errors import UserError

CONTENT = b"the weights"


@pytest.fixture
def served_path(tmp_path, monkeypatch):
    """Serve `CONTENT` as the published weights, with an empty cache, and return the path of the served file."""
    path = tmp_path / "model.safetensors"
    path.write_bytes(CONTENT)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        monkeypatch.setattr(weights, "WEIGHTS_URL", f"http://127.0.0.1:{server.server_port}/{path.name}")
        monkeypatch.setattr(weights, "WEIGHTS_SHA256", hashlib.sha256(CONTENT).hexdigest())
        monkeypatch.setattr(weights, "user_cache_path", lambda name: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv(weights.WEIGHTS_VARIABLE, str(tmp_path / "user"))
        yield path
        server.shutdown()


def test_weights_are_downloaded_once(served_path):
    assert weights.find_weights() is None

    path = weights.fetch_weights()
    served_path.unlink()

    assert path.read_bytes() == CONTENT
    assert weights.fetch_weights() == path


@pytest.mark.parametrize("fault", ["absent", "other content"])
def test_failed_download_says_what_to_download_and_where(served_path, tmp_path, fault):
    if fault == "absent":
        served_path.unlink()
    else:
        served_path.write_bytes(b"a proxy's error page")

    with pytest.raises(UserError) as raised:
        weights.fetch_weights()

    assert weights.WEIGHTS_URL in str(raised.value)
    assert str(tmp_path / "cache" / weights.RELATIVE_PATH) in str(raised.value)
    assert weights.find_weights() is None


def test_user_directory_comes_first_and_its_hash_is_checked(served_path, tmp_path):
    weights.fetch_weights()
    user_path = tmp_path / "user" / weights.RELATIVE_PATH
    user_path.parent.mkdir(parents=True)
    user_path.write_bytes(CONTENT)
    assert weights.fetch_weights() == user_path

    user_path.write_bytes(CONTENT[:-1])
    with pytest.raises(UserError, match="not the published file"):
        weights.fetch_weights()


def test_disabled_weights_are_not_downloaded(served_path, tmp_path, monkeypatch):
    monkeypatch.setenv(weights.WEIGHTS_VARIABLE, weights.DISABLED_VALUE)

    with pytest.raises(UserError, match="Unset it"):
        weights.fetch_weights()

    assert not (tmp_path / "cache").exists()
