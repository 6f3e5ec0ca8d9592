"""The secure sum's messages, and what each signature and key is bound to. docs/formats.md gives their bytes.

The labels "card", "kit" and "box" go into hashes, and so can never change. They stand for a site's signed keys, its
round keys and an encrypted share.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from umbel.common.wire.binary import Bytes, Reader, sized, varint
from umbel.common.wire.frames import Action, read_name
from umbel.privacy.secure_sum.keys import KEY_BYTES, SIGNATURE_BYTES, Scope, Violation, is_signed
from umbel.privacy.secure_sum.shamir import SHARE_BYTES
from umbel.privacy.secure_sum.thresholds import MAX_SITES

ENCRYPTED_SHARE_BYTES = 2 * SHARE_BYTES + 16  # a share of the mask key, one of the self seed, and the tag
NO_SHARE = b"\xff" * SHARE_BYTES  # stands for a share that failed to decrypt; it is above the field's prime
_SIGNED_PAIR = f"{KEY_BYTES}s{KEY_BYTES}s{SIGNATURE_BYTES}s"


class SignedKeys(NamedTuple):
    """A site's name and public keys for a whole run, signed with its identity key. A site sends them when it joins."""

    name: str
    identity: bytes  # the Ed25519 key that verifies the site's signatures
    channel: bytes  # the X25519 key to which peers encrypt their shares for this site
    signature: bytes

    @classmethod
    def read(cls, reader: Reader) -> Self:
        return cls(read_name(reader), *reader.unpack(_SIGNED_PAIR))

    def encode(self) -> bytes:
        return sized(self.name.encode()) + self.identity + self.channel + self.signature

    def statement(self, scope: Scope) -> bytes:
        """Return the hash of the site's name and public keys, which the site signs to vouch for them."""
        return scope.digest("card", self.name.encode(), self.identity, self.channel)

    def verify(self, scope: Scope) -> None:
        if not is_signed(self.identity, self.signature, self.statement(scope)):
            raise Violation(
                f"the keys of {self.name} have a bad signature, or are for another run or roster",
                code="bad-keys-signature",
            )


class RoundKeys(NamedTuple):
    """The public keys that a site draws for one attempt at a sum, and a hash of its self-mask seed, all signed."""

    mask_key: bytes  # X25519, for agreeing on pairwise masks
    sealing_key: bytes  # X25519, for encrypting shares. The private key is never stored, so the sender can't decrypt.
    seed_hash: bytes
    signature: bytes

    @classmethod
    def read(cls, reader: Reader) -> Self:
        return cls(*reader.unpack(f"{KEY_BYTES}s{_SIGNED_PAIR}"))


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """The public settings of one attempt at a round's secure sum, and the hashes and keys derived from them.

    A round that is retried gets a new attempt with a higher `number`. The protocol refers to a site by its index in
    `sites`, which is sorted by name.
    """

    scope: Scope
    plan: bytes  # the plan's digest, which covers the settings of any noise
    round: int
    threshold: int
    number: int
    sites: Sequence[SignedKeys]

    @classmethod
    def decode(cls, raw: Bytes, *, scope: Scope, plan: bytes, round: int, threshold: int) -> Self:
        reader = Reader(raw)
        number = reader.varint()
        sites = [SignedKeys.read(reader) for _ in range(_read_count(reader))]
        reader.finish()
        return cls(scope=scope, plan=plan, round=round, threshold=threshold, number=number, sites=sites)

    def encode(self) -> bytes:
        return b"".join([varint(self.number), varint(len(self.sites)), *(signed.encode() for signed in self.sites)])

    @cached_property
    def digest(self) -> bytes:
        return self.scope.digest("attempt", self.plan, varint(self.round), varint(self.threshold), self.encode())

    def seed_hash(self, seed: bytes) -> bytes:
        return self.scope.digest("seed", self.digest, seed)

    def kit_statement(self, index: int, keys: RoundKeys) -> bytes:
        """Return the digest that the site at `index` signs to vouch for its round keys."""
        return self.scope.digest("kit", self.digest, varint(index), keys.mask_key, keys.sealing_key, keys.seed_hash)

    def verify_round_keys(self, index: int, keys: RoundKeys) -> None:
        signed = self.sites[index]
        if not is_signed(signed.identity, keys.signature, self.kit_statement(index, keys)):
            raise Violation(
                f"the set of round keys from {signed.name} has a bad signature, or is for another attempt",
                code="bad-round-keys-signature",
            )

    def share_cipher(self, secret: bytes, sender: int, receiver: int, keys: RoundKeys) -> ChaCha20Poly1305:
        """Return the cipher for the Shamir shares that the site `sender` gives to the site `receiver`.

        `keys` are the sender's round keys. `secret` is the X25519 secret between the sender's sealing key and the
        receiver's channel key.
        """
        names = (self.sites[index].name.encode() for index in (sender, receiver))
        return ChaCha20Poly1305(self.scope.derive(secret, "box", self.digest, *names, keys.mask_key, keys.sealing_key))

    def view(self, shown: Iterable[Bytes], round_keys: Mapping[int, RoundKeys], action: Action = Action.TRAIN) -> bytes:
        """Return a hash of all that the server has sent a site for this secure sum, to bind masks and signatures to.

        `shown` covers the model and the codec's state, and `action` names the query. If the server shows or asks
        different things of different sites, their hashes differ and it can't unmask the sum.
        """
        return self.scope.digest("view", self.digest, varint(action), encode_round_keys(round_keys), *shown)

    def self_key(self, seed: bytes) -> bytes:
        """Return the key of a site's self mask, which hides its input even if its pairwise masks are revealed."""
        return self.scope.derive(seed, "self mask", self.digest)

    def pair_key(self, secret: bytes, view: bytes, one: int, other: int) -> bytes:
        """Derive the key of two sites' pairwise mask in secure aggregation, which one adds and the other subtracts.

        `view` is a hash of what the server sent the site. If it differs between the two, their masks don't cancel.
        """
        return self.scope.derive(secret, "pair mask", view, *map(varint, sorted((one, other))))

    def survivors_statement(self, view: bytes, survivors: Sequence[int]) -> bytes:
        """Return the digest that a site signs to agree on the list of survivors."""
        return self.scope.digest("survivors", view, _encode_indices(survivors))


class Survivors(NamedTuple):
    """The server's list of the sites whose masked inputs are in the sum.

    It is the body of the request to sign the list. The request to unmask also fills in the peers' signatures on the
    list, and the shares that the peers encrypted for the receiving site.
    """

    attempt: int
    indices: list[int]
    signatures: Mapping[int, bytes] = {}
    encrypted_shares: bytes = b""  # from each peer that sent round keys, in the order of their indices

    @classmethod
    def decode(cls, raw: Bytes) -> Self:
        reader = Reader(raw)
        attempt = reader.varint()
        indices = _read_indices(reader)
        signatures = {index: bytes(reader.take(SIGNATURE_BYTES)) for index in _read_indices(reader)}
        return cls(attempt, indices, signatures, bytes(reader.take(len(reader))))

    def encode(self) -> bytes:
        lists = _encode_indices(self.indices) + _encode_indices(list(self.signatures))
        return b"".join([varint(self.attempt), lists, *self.signatures.values(), self.encrypted_shares])


def encode_round_keys(round_keys: Mapping[int, RoundKeys]) -> bytes:
    return _encode_indices(list(round_keys)) + b"".join(itertools.chain(*round_keys.values()))


def read_round_keys(reader: Reader) -> dict[int, RoundKeys]:
    return {index: RoundKeys.read(reader) for index in _read_indices(reader)}


def require_distinct(what: str, values: Sequence[object]) -> None:
    """Raise `Violation` if two of `values` are equal. `what` names the kind of value, such as "name"."""
    if len(set(values)) < len(values):
        raise Violation(f"a {what} is repeated", code=f"repeated-{what.replace(' ', '-')}")


def _encode_indices(indices: Sequence[int]) -> bytes:
    return b"".join(map(varint, [len(indices), *indices]))


def _read_indices(reader: Reader) -> list[int]:
    indices = [reader.varint() for _ in range(_read_count(reader))]
    if any(one >= other for one, other in itertools.pairwise(indices)):
        raise Violation("a site is repeated in a list, or out of order", code="unordered-list")
    return indices


def _read_count(reader: Reader) -> int:
    if (count := reader.varint()) > MAX_SITES:
        raise Violation(f"a list has {count} sites, and the limit is {MAX_SITES}", code="too-many-sites")
    return count
