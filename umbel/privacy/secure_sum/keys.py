"""The secure sum's signatures, key agreement and hashes, and the file that holds a site's identity key."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from filelock import FileLock

from umbel.common.errors import UmbelError, UsageError
from umbel.common.storage.files import PRIVATE, make_folder, safe_name, write_atomic
from umbel.common.wire.binary import Bytes, sized, varint

KEY_BYTES = 32
SIGNATURE_BYTES = 64
_PROTOCOL = b"umbel secure sum 1"


class Violation(UmbelError):
    """The error raised when a message breaks the secure sum's protocol.

    The error's text is sent to the other party, so the text holds nothing secret and begins with the error's code.
    """

    def __init__(self, message: str = "", *, code: str = "") -> None:
        super().__init__(f"{code}: {message}" if code else message, code=code)


@dataclass(frozen=True)
class Scope:
    """The run and the peers that secure aggregation's hashes and keys are bound to, so that none works elsewhere.

    `roster` is the fingerprint of the sites' list of trusted peers, or "" if they have none.
    """

    run: str
    roster: str

    def digest(self, purpose: str, *fields: Bytes) -> bytes:
        """Return a SHA-256 of `purpose` and `fields` that is specific to this run and its list of trusted peers."""
        hasher = hashes.Hash(hashes.SHA256())
        hasher.update(b"".join(map(sized, (_PROTOCOL, purpose.encode(), self.run.encode(), self.roster.encode()))))
        for field in fields:
            hasher.update(varint(len(field)))
            hasher.update(field)
        return hasher.finalize()

    def derive(self, secret: bytes, purpose: str, *fields: Bytes) -> bytes:
        """Derive a key from `secret` by HKDF, specific to this run, its trusted peers, `purpose` and `fields`."""
        return HKDF(hashes.SHA256(), KEY_BYTES, salt=None, info=self.digest(purpose, *fields)).derive(secret)


@lru_cache(maxsize=4096)  # simulated sites in one process check the same signatures, round after round
def is_signed(identity: bytes, signature: bytes, statement: bytes) -> bool:
    """Return whether `signature` is a valid Ed25519 signature on `statement` by the public key `identity`."""
    try:
        Ed25519PublicKey.from_public_bytes(identity).verify(signature, statement)
    except InvalidSignature:
        return False
    return True


def shared_secret(private: X25519PrivateKey, public: bytes, owner: str) -> bytes:
    """Return the X25519 secret shared with the site `owner`. Raise `Violation` if its public key is degenerate."""
    try:
        return private.exchange(X25519PublicKey.from_public_bytes(public))
    except ValueError:
        raise Violation(f"the key of {owner} gives a secret of all zeros", code="degenerate-key") from None


def public_bytes(key: X25519PrivateKey | Ed25519PrivateKey) -> bytes:
    return key.public_key().public_bytes_raw()


def identity_path(state: Path, site: str) -> Path:
    return state / "identities" / f"{safe_name(site)}.key"


def own_identity(state: Path, site: str) -> Ed25519PrivateKey:
    """Return the site's private signing key from its state folder, creating the key on first use."""
    path = identity_path(state, site)
    if not path.exists():
        make_folder(path.parent)
        with FileLock(path.parent / ".lock"):
            if not path.exists():
                write_identity(path, Ed25519PrivateKey.generate())
    return read_identity(path)


def write_identity(path: Path, key: Ed25519PrivateKey) -> None:
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    write_atomic(path, key.private_bytes(*form), mode=PRIVATE)


def read_identity(path: Path) -> Ed25519PrivateKey:
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (FileNotFoundError, ValueError, TypeError):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise UsageError(
            f"{path} is not the identity key that Umbel wrote. Restore it from a copy.", code="bad-identity-key"
        )
    return key
