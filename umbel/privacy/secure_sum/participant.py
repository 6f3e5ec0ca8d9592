"""A site's side of the secure sum. The site checks everything that the server sends, since the server may lie."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from umbel.common.errors import UmbelError
from umbel.common.wire.binary import Bytes, Reader
from umbel.common.wire.frames import Instruction
from umbel.privacy.secure_sum import shamir
from umbel.privacy.secure_sum.keys import KEY_BYTES, Scope, Violation, is_signed, public_bytes, shared_secret
from umbel.privacy.secure_sum.masks import Residues
from umbel.privacy.secure_sum.messages import (
    ENCRYPTED_SHARE_BYTES,
    NO_SHARE,
    Attempt,
    RoundKeys,
    SignedKeys,
    Survivors,
    encode_round_keys,
    read_round_keys,
    require_distinct,
)
from umbel.privacy.secure_sum.record import Record
from umbel.privacy.secure_sum.roster import IdentityRoster
from umbel.privacy.secure_sum.thresholds import Thresholds

_NONCE = bytes(12)  # a fixed nonce is safe, since each key encrypts only one message


class StaleKeys(UmbelError):
    """The error raised when the server refers to keys that the site no longer has. The site must join again."""


class Unrepeatable(UmbelError):
    """The error raised when a site is asked again for a masked input that it can't reproduce exactly.

    The site must send nothing else, since two inputs under the same masks would reveal their difference.
    """


class InputRequest(NamedTuple):
    """What a site needs from the server in order to mask its input for secure aggregation.

    `attempt` numbers this try at the sum, and `round_keys` has each site's public keys by its index. `shown` is other
    data that is hashed into the masks' keys, such as the model's digest.
    """

    instruction: Instruction
    attempt: int
    round_keys: Mapping[int, RoundKeys]
    shown: Sequence[Bytes]


class Participant:
    """Carries out one step of the secure sum for one site. The caller must hold a lock on the record at `path`.

    The site's progress is saved in that record. So a repeated request gets the same reply, even after a restart, and a
    different request for a step that is already done raises `Violation`.
    """

    def __init__(
        self,
        name: str,
        identity: Ed25519PrivateKey,
        path: Path,
        *,
        run: str,
        thresholds: Thresholds,
        roster: IdentityRoster | None,
    ) -> None:
        self._name = name
        self._identity = identity
        self._path = path
        self._thresholds = thresholds
        self._roster = roster
        self._scope = Scope(run, roster.fingerprint if roster else "")
        self._record = Record.open(path)
        self._channel = X25519PrivateKey.from_private_bytes(self._record.channel)

    def signed_keys(self) -> SignedKeys:
        """Return the site's public keys for this run, signed with its identity key."""
        signed = SignedKeys(self._name, public_bytes(self._identity), public_bytes(self._channel), b"")
        return signed._replace(signature=self._identity.sign(signed.statement(self._scope)))

    def round_keys(self, instruction: Instruction, body: bytes) -> bytes:
        """Begin a secure sum: make fresh secrets, and return signed public keys and each peer's encrypted shares."""
        attempt = self._decode(instruction, body)
        if attempt.digest == self._record.digest:
            return self._record.kit
        if attempt.number <= self._record.attempt:
            raise Violation(
                f"attempt {attempt.number} is not past this site's last, {self._record.attempt}", code="old-attempt"
            )
        self._check_cohort(attempt.sites)
        own = self._index(attempt)
        mask_key = X25519PrivateKey.generate()
        seed = secrets.token_bytes(KEY_BYTES)
        sharing = {"count": len(attempt.sites), "threshold": attempt.threshold}
        key_shares = shamir.split(mask_key.private_bytes_raw(), **sharing)
        seed_shares = shamir.split(seed, **sharing)
        sealing_key = X25519PrivateKey.generate()
        keys = RoundKeys(public_bytes(mask_key), public_bytes(sealing_key), attempt.seed_hash(seed), b"")
        keys = keys._replace(signature=self._identity.sign(attempt.kit_statement(own, keys)))
        encrypted_shares = []
        for peer, signed in enumerate(attempt.sites):
            if peer != own:
                share_cipher = attempt.share_cipher(
                    shared_secret(sealing_key, signed.channel, signed.name), own, peer, keys
                )
                encrypted_shares.append(share_cipher.encrypt(_NONCE, key_shares[peer] + seed_shares[peer], None))
        record = Record(
            channel=self._record.channel,
            attempt=attempt.number,
            round=attempt.round,
            request=body,
            digest=attempt.digest,
            kit=b"".join([*keys, *encrypted_shares]),
            mask_key=mask_key.private_bytes_raw(),
            seed=seed,
            own_share=seed_shares[own],
        )
        self._save(record)
        return record.kit

    def check_input(self, request: InputRequest) -> Attempt:
        """Raise `Violation` unless the server's request for a masked input is safe. Return the sum's settings."""
        attempt = self._current(request.instruction, request.attempt)
        round_keys = request.round_keys
        seen = request.instruction.token, attempt.view(request.shown, round_keys, request.instruction.action)
        if self._record.sent and seen != (self._record.token, self._record.view):
            raise Violation(
                "this site has given an input under these round keys, and gives no second", code="second-input"
            )
        if any(index >= len(attempt.sites) for index in round_keys):
            raise Violation("some round keys are from a site that is not in this attempt", code="unknown-site")
        if round_keys.get(self._index(attempt)) != RoundKeys.read(Reader(self._record.kit)):
            raise Violation("the list of round keys lacks this site's own", code="own-keys-missing")
        _require_enough(len(round_keys), "sites with round keys", attempt)
        require_distinct("mask key", [keys.mask_key for keys in round_keys.values()])
        for index, keys in round_keys.items():
            attempt.verify_round_keys(index, keys)
        return attempt

    def mask(self, request: InputRequest, values: Residues) -> bytes:
        """Add the site's self mask and pairwise masks to `values` in place, and return the result as bytes."""
        attempt = self.check_input(request)
        record = self._record
        if not record.seed:
            raise Unrepeatable("this attempt is over, and its secrets are erased", code="secrets-erased")
        own = self._index(attempt)
        view = attempt.view(request.shown, request.round_keys, request.instruction.action)
        mask_key = X25519PrivateKey.from_private_bytes(record.mask_key)
        values.mask(attempt.self_key(record.seed))
        for peer, keys in request.round_keys.items():
            if peer != own:
                secret = shared_secret(mask_key, keys.mask_key, attempt.sites[peer].name)
                values.mask(attempt.pair_key(secret, view, own, peer), subtract=own > peer)
        masked = values.pack()
        sent = self._scope.digest("input", masked)
        if record.sent not in (b"", sent):  # the masks would cancel in the difference of the two inputs
            raise Unrepeatable(
                "its first input under these round keys is lost, and it gives no second", code="input-lost"
            )
        self._save(
            replace(
                record,
                token=request.instruction.token,
                view=view,
                kits=encode_round_keys(request.round_keys),
                sent=sent,
            )
        )
        return masked

    def agree(self, instruction: Instruction, body: bytes) -> bytes:
        """Sign the server's list of the sites whose inputs are in the secure sum. A site signs only one such list."""
        survivors = Survivors.decode(body)
        attempt = self._current(instruction, survivors.attempt)
        self._save(self._with_survivors(attempt, survivors.indices))
        return self._identity.sign(attempt.survivors_statement(self._record.view, survivors.indices))

    def unmask(self, instruction: Instruction, body: bytes) -> bytes:
        """Return this site's Shamir share of one secret of each site, and erase its own secrets for the attempt.

        The share is of a survivor's self-mask seed, or of a dropout's mask key. It is never of both, because the two
        together would unmask that site's input.
        """
        survivors = Survivors.decode(body)
        attempt = self._current(instruction, survivors.attempt)
        record = self._with_survivors(attempt, survivors.indices)
        if record.shares:
            return record.shares
        if self._thresholds.lying:
            self._require_agreement(attempt, survivors)
        own = self._index(attempt)
        encrypted_shares = Reader(survivors.encrypted_shares)
        shares = []
        for peer, keys in read_round_keys(Reader(record.kits)).items():
            if peer == own:
                shares.append(record.own_share)
                continue
            secret = shared_secret(self._channel, keys.sealing_key, attempt.sites[peer].name)
            try:
                both = attempt.share_cipher(secret, peer, own, keys).decrypt(
                    _NONCE, bytes(encrypted_shares.take(ENCRYPTED_SHARE_BYTES)), None
                )
            except InvalidTag:  # the other sites' shares may be enough
                both = 2 * NO_SHARE
            shares.append(both[shamir.SHARE_BYTES :] if peer in survivors.indices else both[: shamir.SHARE_BYTES])
        encrypted_shares.finish()
        self._save(record.finished(b"".join(shares)))
        return self._record.shares

    def _check_cohort(self, sites: Sequence[SignedKeys]) -> None:
        """Raise unless the secure sum's sites are distinct, verified and enough, and include this site's own keys."""
        names = [signed.name for signed in sites]
        require_distinct("name", names)
        require_distinct("key", [key for signed in sites for key in (signed.identity, signed.channel)])
        if names != sorted(names) or self._name not in names:
            raise Violation("the cohort is out of order, or lacks this site", code="bad-cohort")
        if self.signed_keys() not in sites:
            raise StaleKeys(code="stale-keys")
        if flaw := replace(self._thresholds, sites=len(sites)).flaw():
            raise Violation(flaw, code="unsafe-threshold")
        for signed in sites:
            if self._roster and not self._roster.lists(signed.name, signed.identity):
                raise Violation(f"{signed.name} is not in this site's roster with that key", code="not-in-roster")
            signed.verify(self._scope)

    def _with_survivors(self, attempt: Attempt, survivors: list[int]) -> Record:
        """Check the server's list of the sites in the secure sum, and return this site's state with that list fixed."""
        record = self._record
        if not record.sent:
            raise Violation("this site has given no input in this attempt", code="no-input")
        if record.survivors not in (None, survivors):
            raise Violation(
                "this site has taken another list of survivors, and never gives both shares of a peer",
                code="second-survivors-list",
            )
        if self._index(attempt) not in survivors:
            raise Violation("the list of survivors lacks this site", code="not-a-survivor")
        if not read_round_keys(Reader(record.kits)).keys() >= set(survivors):
            raise Violation(
                "the list of survivors has a site that this one didn't mask against", code="unknown-survivor"
            )
        _require_enough(len(survivors), "survivors", attempt)
        return replace(record, survivors=survivors)

    def _require_agreement(self, attempt: Attempt, survivors: Survivors) -> None:
        """Raise `Violation` unless enough peers signed the same list of sites in the sum, and saw the same data."""
        if self._record.survivors is None:
            raise Violation("this site has not signed the list of survivors", code="survivors-not-signed")
        statement = attempt.survivors_statement(self._record.view, survivors.indices)
        for index, signature in survivors.signatures.items():
            if index not in survivors.indices or not is_signed(attempt.sites[index].identity, signature, statement):
                raise Violation(
                    "the list of survivors has a bad signature, or one for another list or model",
                    code="bad-survivors-signature",
                )
        _require_enough(len(survivors.signatures), "signatures on the list of survivors", attempt)

    def _current(self, instruction: Instruction, number: int) -> Attempt:
        """Return the settings of the secure sum that the site is in. Raise if the server's message is for another."""
        record = self._record
        if not record.attempt:
            raise StaleKeys(code="stale-keys")
        attempt = self._decode(instruction, record.request)
        if number != record.attempt or attempt.digest != record.digest:
            raise Violation(
                f"this site's round keys are only for attempt {record.attempt}, in round {record.round}",
                code="wrong-attempt",
            )
        return attempt

    def _decode(self, instruction: Instruction, raw: bytes) -> Attempt:
        threshold = self._thresholds.threshold
        return Attempt.decode(
            raw, scope=self._scope, plan=instruction.plan, round=instruction.round, threshold=threshold
        )

    def _index(self, attempt: Attempt) -> int:
        return [signed.name for signed in attempt.sites].index(self._name)

    def _save(self, record: Record) -> None:
        if record != self._record:
            record.save(self._path)
            self._record = record


def _require_enough(count: int, what: str, attempt: Attempt) -> None:
    if count < attempt.threshold:
        raise Violation(f"{count} {what} are fewer than the threshold of {attempt.threshold}", code="below-threshold")
