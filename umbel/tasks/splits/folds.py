"""Assigning a real site's patients to ten fixed folds by a secret. A study's splits can take only whole folds.

A patient's fold follows from the secret and the patient's id alone. So a new patient moves nobody else, and a
coordinator can neither know who is in a fold nor ask for a part of one.
"""

import hashlib
import json
import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from umbel.common.config.schema import SharedConfig
from umbel.common.errors import UsageError
from umbel.common.storage.files import PRIVATE, write_atomic
from umbel.tasks.splits.labels import as_array

FOLDS = 10
MOST_FOLDS = 100  # of a simulation's cross-validation
DEAL_FORMAT = 1
Mask = NDArray[np.bool_]


def draws(key: bytes, names: Any) -> NDArray[np.float64]:
    """Return a pseudo-random number from 0 to 1 for each name, which depends on nothing but that name and the key."""
    distinct, places = np.unique(as_array(names), return_inverse=True)
    hashes = b"".join(
        hashlib.blake2b(str(name).encode(errors="surrogatepass"), key=key, digest_size=8).digest()
        for name in distinct.tolist()
    )
    return (np.frombuffer(hashes, "<u8") >> 11)[places] / 2.0**53


def is_whole_folds(share: float) -> bool:
    """Return whether a share of the patients is a whole number of the ten folds, such as 0.2."""
    return math.isclose(share * FOLDS, round(share * FOLDS), abs_tol=1e-9)


def make_deal(path: Path) -> None:
    """Create the file with the random secret that assigns a data set's patients to folds, unless it exists."""
    if not path.exists():
        _write(path, {"format": DEAL_FORMAT, "secret": secrets.token_hex(32), "row_columns": None})


@dataclass(frozen=True)
class FoldChoice:
    """Which of a site's ten fixed folds of patients a study keeps out of training, given the study's seed.

    The test split counts up from fold `seed % 10`. The folds for `clients.holdout` count down from the one before.
    Each run of a cross-validation begins where the test split of the run before it has ended.
    """

    seed: int

    @classmethod
    def of(cls, config: SharedConfig) -> Self:
        options = config.task.options
        seeds = (options.get("split_seed"), config.clients.seed, config.seed)
        first = next(seed for seed in seeds if isinstance(seed, int))
        fold, folds = options.get("fold"), options.get("folds")
        if isinstance(fold, int) and isinstance(folds, int) and folds > 0:
            first += (fold - 1) * (FOLDS // folds)
        return cls(first)

    def test(self, share: float) -> list[int]:
        """Return the numbers of the folds that make a test split of this share of the patients."""
        return [(self.seed + step) % FOLDS for step in range(round(share * FOLDS))]

    def held_out(self, share: float) -> tuple[list[int], list[int]]:
        """Return the numbers of the validation folds and of the test folds, which together hold `share` of patients."""
        folds = [(self.seed - 1 - step) % FOLDS for step in range(round(share * FOLDS))]
        return folds[: len(folds) // 2], folds[len(folds) // 2 :]


@dataclass(frozen=True)
class Folds:
    """Splits a deployed site's patients into training, validation and test sets, by ten fixed and secret folds.

    The secret is stored at `path`. `choice` says which folds this study keeps out of training.
    """

    path: Path
    choice: FoldChoice

    @classmethod
    def of(cls, config: SharedConfig) -> Self | None:
        """Return the site's secret folds of patients if the settings name their file, or None, as in a simulation."""
        return cls(config.clients.folds_path, FoldChoice.of(config)) if config.clients.folds_path else None

    def tested(self, names: Any, share: float) -> Mask:
        """Return a mask of which of these patients' ids are in a test split that takes `share` of the folds."""
        return np.isin(self._folds_of(names), self.choice.test(share))

    def hold_out(self, names: Any, share: float) -> list[Mask]:
        """Return three masks over these patients' ids, for training, validation and testing.

        Validation and testing together take `share` of the folds.
        """
        folds = self._folds_of(names)
        validation, test = (np.isin(folds, chosen) for chosen in self.choice.held_out(share))
        return [~(validation | test), validation, test]

    def row_columns(self) -> list[str] | None:
        """Return the columns that are hashed to give a row its fold if there are no patient ids, or None if not set."""
        return self._read()["row_columns"]

    def keep_row_columns(self, offered: Sequence[str]) -> None:
        """Store which columns are hashed to give a row its fold, so that allowing more columns later moves no row."""
        _write(self.path, self._read() | {"row_columns": sorted(offered)})

    @property
    def fingerprint(self) -> str:
        """A short hash of the secret that assigns patients to folds. It changes only if they are assigned anew."""
        return hashlib.sha256(self._read()["secret"].encode()).hexdigest()[:16]

    def _folds_of(self, names: Any) -> NDArray[np.int64]:
        return (draws(bytes.fromhex(self._read()["secret"]), names) * FOLDS).astype(np.int64)

    def _read(self) -> dict[str, Any]:
        try:
            deal = json.loads(self.path.read_bytes())
            if deal["format"] > DEAL_FORMAT:
                raise UsageError(f"{self.path} is from a newer Umbel. Upgrade Umbel to open it.", code="newer-format")
            return deal
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"The site's split of its patients into folds, {self.path}, can't be read ({error!r}). Restore it "
                "from a copy: with another split, a model would be tested on patients that it has trained on.",
                code="damaged-file",
            ) from None


def _write(path: Path, deal: dict[str, Any]) -> None:
    write_atomic(path, json.dumps(deal).encode(), mode=PRIVATE)
