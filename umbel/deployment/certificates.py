"""Making and reading a federation's TLS certificates, and the keys with which its SuperNodes sign in."""

import datetime
import ipaddress
from collections.abc import Iterable
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from umbel.common.errors import UsageError
from umbel.common.storage.files import PRIVATE, write_atomic

AUTHORITY_DAYS = 3650
SERVER_DAYS = 825
_AUTHORITY = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Umbel federation CA")])


def write_authority(certificate_path: Path, key_path: Path) -> None:
    """Create the federation's certificate authority: a private key and a self-signed certificate."""
    key = _new_key(key_path, PrivateFormat.PKCS8)
    usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)  # signs certificates and CRLs
    builder = _builder(_AUTHORITY, key, AUTHORITY_DAYS).add_extension(x509.BasicConstraints(True, 0), critical=True)
    certificate = builder.add_extension(usage, critical=True).sign(key, hashes.SHA384())
    write_atomic(certificate_path, certificate.public_bytes(Encoding.PEM))


def write_server_certificate(
    certificate_path: Path, key_path: Path, *, authority_key: Path, hosts: Iterable[str]
) -> None:
    """Create the coordinator's TLS key, and a certificate for `hosts` that the federation's authority signs."""
    try:
        signer = serialization.load_pem_private_key(authority_key.read_bytes(), None)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"A new certificate needs the CA's key, {authority_key} ({error}). Put it back.", code="bad-ca-key"
        ) from None
    if not isinstance(signer, ec.EllipticCurvePrivateKey):
        raise UsageError(
            f"{authority_key} is not the key that `umbel provision` wrote. Put that back.", code="bad-ca-key"
        )
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Umbel coordinator")])
    builder = _builder(subject, _new_key(key_path, PrivateFormat.PKCS8), SERVER_DAYS)
    for extension in (
        x509.BasicConstraints(False, None),
        x509.SubjectAlternativeName([_general_name(host) for host in dict.fromkeys(hosts)]),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ):
        builder = builder.add_extension(extension, critical=False)
    write_atomic(certificate_path, builder.sign(signer, hashes.SHA384()).public_bytes(Encoding.PEM))


def write_node_key(private_path: Path, public_path: Path) -> None:
    """Create the OpenSSH key pair with which a site's SuperNode signs in at the SuperLink."""
    public = _new_key(private_path, PrivateFormat.OpenSSH).public_key()
    write_atomic(public_path, public.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n")


def read_public_key(path: Path) -> bytes:
    """Read an OpenSSH public key, and return it in the form under which the SuperLink registers it."""
    try:
        key = serialization.load_ssh_public_key(path.read_bytes())
    except (OSError, ValueError, UnsupportedAlgorithm) as error:
        raise UsageError(f"{path} is not an OpenSSH public key ({error}).", code="bad-node-key") from None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise UsageError(
            f"{path} is not an ECDSA key. Make one with `ssh-keygen -t ecdsa -b 384`.", code="bad-node-key"
        )
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def read_node_key(path: Path) -> ec.EllipticCurvePrivateKey:
    """Read a site's private sign-in key. Raise `UsageError` if it isn't ECDSA, or if other accounts can read it."""
    try:
        key = serialization.load_ssh_private_key(path.read_bytes(), None)
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(
            f"connection.key_path: {path} is not an OpenSSH private key ({error}).", code="bad-node-key"
        ) from None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise UsageError(f"connection.key_path: {path} is not an ECDSA key.", code="bad-node-key")
    require_private_key_file(path, setting="connection.key_path")
    return key


def require_private_key_file(path: Path, *, setting: str) -> None:
    """Raise `UsageError` if other accounts have any access to the key file that `setting` names."""
    if path.stat().st_mode & 0o077:
        raise UsageError(f"{setting}: others can read {path}. Run `chmod 600` on it.", code="readable-key")


def _new_key(path: Path, form: PrivateFormat) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP384R1())
    write_atomic(path, key.private_bytes(Encoding.PEM, form, NoEncryption()), mode=PRIVATE)
    return key


def _builder(subject: x509.Name, key: ec.EllipticCurvePrivateKey, days: int) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(
        _AUTHORITY, subject, key.public_key(), x509.random_serial_number(), now - day, now + days * day
    )
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
