"""The certificates that a cluster's nodes derive from its token."""

import os
import ssl
from contextlib import suppress

import pytest

from deploy.ray.tls import issue, using_tls


def context(protocol, token, host, folder):
    folder.mkdir()
    files = issue(token, host, folder)
    made = ssl.SSLContext(protocol)
    made.verify_mode = ssl.CERT_REQUIRED
    made.load_verify_locations(files["RAY_TLS_CA_CERT"])
    made.load_cert_chain(files["RAY_TLS_SERVER_CERT"], files["RAY_TLS_SERVER_KEY"])
    return made


def shake_hands(folder, client_token, dialled="192.0.2.11"):
    """Connect, in memory, to a node at 192.0.2.11 whose token is "one"."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    server = context(ssl.PROTOCOL_TLS_SERVER, "one", "192.0.2.11", folder / "a").wrap_bio(up, down, server_side=True)
    client_context = context(ssl.PROTOCOL_TLS_CLIENT, client_token, "192.0.2.12", folder / "b")
    client = client_context.wrap_bio(down, up, server_hostname=dialled)
    for side in (client, server) * 2:
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return server.getpeercert()


def test_nodes_with_one_token_accept_each_other(tmp_path):
    assert ("IP Address", "192.0.2.12") in shake_hands(tmp_path, "one")["subjectAltName"]
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("*/*")} == {0o600}


@pytest.mark.parametrize("arguments", [("two",), ("one", "192.0.2.13")], ids=["another token", "another address"])
def test_a_node_that_is_not_the_one_meant_is_refused(tmp_path, arguments):
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands(tmp_path, *arguments)


def test_a_later_ray_of_the_same_process_does_not_inherit_the_certificates(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "one")
    before = dict(os.environ)
    with using_tls("192.0.2.11", tmp_path):
        assert os.environ["RAY_USE_TLS"] == "1"
    assert dict(os.environ) == before
