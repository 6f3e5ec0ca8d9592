"""The server's side of the secure sum."""

from collections.abc import Iterable, Sequence

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from umbel.common.wire.binary import Bytes, Reader
from umbel.common.wire.frames import Action
from umbel.privacy.secure_sum import shamir
from umbel.privacy.secure_sum.keys import SIGNATURE_BYTES, Scope, Violation, is_signed, public_bytes, shared_secret
from umbel.privacy.secure_sum.masks import Block, Int64, Residues
from umbel.privacy.secure_sum.messages import (
    ENCRYPTED_SHARE_BYTES,
    NO_SHARE,
    Attempt,
    RoundKeys,
    SignedKeys,
    Survivors,
    require_distinct,
)


class Collector:
    """The server's side of one secure aggregation: it relays keys, adds the sites' masked inputs and unmasks the sum.

    Each `take_*` method stores one site's reply. If the reply is invalid, the method raises and stores nothing.
    """

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self._indices = {signed.name: index for index, signed in enumerate(attempt.sites)}
        self._round_keys: dict[int, RoundKeys] = {}
        self._encrypted_shares: dict[int, dict[int, bytes]] = {}  # by sender, and then by receiver
        self._survivors: set[int] = set()
        self._signatures: dict[int, bytes] = {}
        self._shares: dict[int, dict[int, bytes]] = {}  # by the share's holder, and then by the secret's owner

    @property
    def round_keys(self) -> dict[int, RoundKeys]:
        return dict(sorted(self._round_keys.items()))

    def take_round_keys(self, site: str, raw: Bytes) -> None:
        """Verify and store a site's round keys, with the encrypted shares that the site made for its peers."""
        index = self._indices[site]
        reader = Reader(raw)
        keys = RoundKeys.read(reader)
        encrypted_shares = {
            peer: bytes(reader.take(ENCRYPTED_SHARE_BYTES)) for peer in self._indices.values() if peer != index
        }
        reader.finish()
        self.attempt.verify_round_keys(index, keys)
        require_distinct("mask key", [each.mask_key for each in (keys, *self._round_keys.values())])
        for key in (keys.mask_key, keys.sealing_key):
            shared_secret(X25519PrivateKey.generate(), key, site)  # raises for a key that the peers would refuse
        self._round_keys[index] = keys
        self._encrypted_shares[index] = encrypted_shares

    def expect_inputs(self, shown: Iterable[Bytes], blocks: Sequence[Block], action: Action = Action.TRAIN) -> None:
        """Close secure aggregation's key exchange, and start an empty sum of masked inputs with the layout `blocks`.

        `shown` is the other data, such as the model's digest, that each site receives and hashes into its mask keys.
        `action` is the code of the query that the inputs answer, which is hashed in too.
        """
        self._view = self.attempt.view(shown, self.round_keys, action)
        self._blocks = blocks
        self._total = Residues(blocks)

    def take_input(self, site: str, raw: Bytes) -> None:
        """Add a site's masked input to the secure sum, and note that the site has not dropped out."""
        self._total.add(Residues.unpack(self._blocks, raw))
        self._survivors.add(self._indices[site])

    def to_agree(self, site: str) -> bytes:
        """Return the message that asks a site to sign the list of the sites whose inputs are in the secure sum."""
        return Survivors(self.attempt.number, sorted(self._survivors)).encode()

    def take_signature(self, site: str, raw: Bytes) -> None:
        index = self._indices[site]
        statement = self.attempt.survivors_statement(self._view, sorted(self._survivors))
        if len(raw) != SIGNATURE_BYTES or not is_signed(self.attempt.sites[index].identity, bytes(raw), statement):
            raise Violation("the site's signature on the list of survivors is invalid", code="bad-survivors-signature")
        self._signatures[index] = bytes(raw)

    def to_unmask(self, site: str) -> bytes:
        """Return the message that asks a site for its secret shares, which the server needs to unmask the sum."""
        index = self._indices[site]
        signatures = dict(sorted(self._signatures.items())[: self.attempt.threshold])
        encrypted_shares = b"".join(
            self._encrypted_shares[sender][index] for sender in sorted(self._round_keys) if sender != index
        )
        return Survivors(self.attempt.number, sorted(self._survivors), signatures, encrypted_shares).encode()

    def take_shares(self, site: str, raw: Bytes) -> None:
        reader = Reader(raw)
        shares = {owner: bytes(reader.take(shamir.SHARE_BYTES)) for owner in sorted(self._round_keys)}
        reader.finish()
        self._shares[self._indices[site]] = shares

    def total(self) -> list[Int64]:
        """Remove the masks and return the sum of the survivors' inputs. Call this once, as it unmasks in place."""
        attempt = self.attempt
        for owner in self._round_keys:
            secret = self._rebuild(owner)
            if owner in self._survivors:
                self._total.mask(attempt.self_key(secret), subtract=True)
                continue
            mask_key = X25519PrivateKey.from_private_bytes(secret)
            for peer in self._survivors:  # add the pairwise masks that the dropout would have added
                shared = shared_secret(mask_key, self._round_keys[peer].mask_key, attempt.sites[peer].name)
                self._total.mask(attempt.pair_key(shared, self._view, owner, peer), subtract=owner > peer)
        return self._total.signed()

    def _rebuild(self, owner: int) -> bytes:
        """Rebuild the secret of the site `owner` from its peers' Shamir shares, and check it against its round keys.

        The secret is the self-mask seed of a survivor, or the private mask key of a dropout. If there is a spare share,
        one wrong share is tolerated.
        """
        threshold = self.attempt.threshold
        shares = [(holder, held[owner]) for holder, held in sorted(self._shares.items()) if held[owner] != NO_SHARE]
        for left_out in range(threshold, -1, -1):
            chosen = (shares[:left_out] + shares[left_out + 1 :])[:threshold]
            if len(chosen) == threshold and self._matches(owner, secret := shamir.combine(dict(chosen))):
                return secret
        name = self.attempt.sites[owner].name
        raise Violation(f"the shares of the secret of {name} don't match its round keys", code="bad-shares")

    def _matches(self, owner: int, secret: bytes) -> bool:
        keys = self._round_keys[owner]
        if owner in self._survivors:
            return self.attempt.seed_hash(secret) == keys.seed_hash
        return public_bytes(X25519PrivateKey.from_private_bytes(secret)) == keys.mask_key


def read_signed_keys(raw: Bytes, site: str, scope: Scope) -> SignedKeys:
    """Parse the signed keys that a site sends when it joins. Raise `Violation` if its peers would refuse them."""
    signed = SignedKeys.read(Reader(raw))
    if signed.name != site:
        raise Violation(f"the site's signed keys carry the name {signed.name!r}", code="wrong-name")
    signed.verify(scope)
    shared_secret(X25519PrivateKey.generate(), signed.channel, site)
    return signed
