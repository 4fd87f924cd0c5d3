"""Mutual TLS between the nodes of a Ray cluster, with no secret to hand out other than the cluster's token.

Each node derives the same certificate authority from the token, and issues a certificate to itself.
"""

import contextlib
import hashlib
import ipaddress
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from protocol.errors import InputError
from protocol.formats.files import write_atomically
from protocol.transport.access import LOOPBACK

# Wide, so that no host's clock matters. The certificates are worthless once the token is no longer used.
VALID_FROM = datetime(1970, 1, 2, tzinfo=UTC)
VALID_UNTIL = datetime(9999, 1, 1, tzinfo=UTC)


def cluster_token() -> str:
    """Read the token from Ray's own variables."""
    token = os.environ.get("RAY_AUTH_TOKEN", "")
    if not token:
        with contextlib.suppress(OSError, UnicodeError):
            token = Path(os.environ.get("RAY_AUTH_TOKEN_PATH", "")).read_text()
    if not token.strip():
        raise InputError("RAY_AUTH_TOKEN_PATH must name a file that holds the cluster's token")
    return token.strip()


def issue(token: str, host: str, folder: Path) -> dict[str, str]:
    """Write the credentials of the node at `host` into `folder`. Returns the variables that make Ray use them."""
    # Only clusters need it, and every command imports this module.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    # A slow hash, since a certificate lets whoever sees it test guesses at the token. 31 bytes are below P-256's order.
    secret = hashlib.scrypt(token.encode(), salt=b"repertory ray authority", n=2**14, r=8, p=1, dklen=31)
    authority_key = ec.derive_private_key(1 + int.from_bytes(secret), ec.SECP256R1())
    node_key = ec.generate_private_key(ec.SECP256R1())

    def certificate(subject: str, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=repertory-authority"),
            subject_name=x509.Name.from_rfc4514_string(f"CN=repertory-{subject}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=VALID_FROM,
            not_valid_after=VALID_UNTIL,
        )
        signed = builder.add_extension(extension, critical=True).sign(authority_key, hashes.SHA256())
        return signed.public_bytes(serialization.Encoding.PEM)

    names = [x509.IPAddress(ipaddress.ip_address(address)) for address in (host, LOOPBACK)]
    contents = {
        "RAY_TLS_CA_CERT": certificate("authority", authority_key, x509.BasicConstraints(ca=True, path_length=0)),
        "RAY_TLS_SERVER_CERT": certificate(
            "node", node_key, x509.SubjectAlternativeName([*names, x509.DNSName("localhost")])
        ),
        "RAY_TLS_SERVER_KEY": node_key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
    }
    variables = {"RAY_USE_TLS": "1"}
    for variable, content in contents.items():
        path = folder / f"{variable.lower()}.pem"
        write_atomically(path, content, mode=0o600, durable=False)
        variables[variable] = str(path)
    return variables


@contextlib.contextmanager
def using_tls(host: str, folder: Path) -> Iterator[None]:
    """Have Ray use TLS in this block, as the node at the IP address `host`. Enter it before Ray is imported."""
    variables = issue(cluster_token(), host, folder)
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous)
