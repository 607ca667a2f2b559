"""Keys and certificates. Each service makes its own private key, which never leaves it."""

import ipaddress
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA384
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_ssh_private_key,
)

_LIFETIME = timedelta(days=3650)


def node_key(path: Path) -> bytes:
    """Make a node's key unless it exists, and return the public half."""
    if not path.exists():
        _new_key(path, PrivateFormat.OpenSSH)
    public = load_ssh_private_key(path.read_bytes(), None).public_key()
    return public.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)


def tls_identity(key_path: Path, certificate_path: Path, hosts: Sequence[str]) -> None:
    """Make a key and a self-signed certificate, unless they exist for these hosts.

    Peers trust this one certificate, so there is no authority whose key could be stolen.
    """
    names = x509.SubjectAlternativeName([_name(host) for host in hosts])
    if key_path.exists() and certificate_path.exists():
        existing = x509.load_pem_x509_certificate(certificate_path.read_bytes())
        if any(extension.value == names for extension in existing.extensions):
            return
    key, now = _new_key(key_path, PrivateFormat.PKCS8), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Sepal")])
    builder = x509.CertificateBuilder(
        issuer_name=subject,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + _LIFETIME,
    )
    certificate = builder.add_extension(names, critical=False).sign(key, SHA384())
    _store(certificate_path, certificate.public_bytes(Encoding.PEM), 0o644)


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _new_key(path: Path, form: PrivateFormat) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP384R1())
    _store(path, key.private_bytes(Encoding.PEM, form, NoEncryption()), 0o600)
    return key


def _store(path: Path, content: bytes, mode: int) -> None:
    path.parent.mkdir(exist_ok=True)
    draft = path.with_suffix(".partial")
    draft.touch(0o600)
    draft.write_bytes(content)
    draft.chmod(mode)
    draft.replace(path)
