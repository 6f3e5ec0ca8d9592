"""Assembling a study's rows: reading each site's table, dropping unusable rows, and choosing the test rows."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from umbel.common.errors import UsageError
from umbel.common.findings import Finding
from umbel.common.seeding import derive_key, numpy_generator
from umbel.data.folders import name_of, some, without_litter
from umbel.data.tables.checks.grid import numeric_columns
from umbel.data.tables.checks.kinds import finding
from umbel.data.tables.checks.labels import at_sites
from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import ENDINGS, Frame, Series, as_categories, find_column, is_numeric, pandas
from umbel.data.tables.row_ids import Hashes, row_ids
from umbel.data.tables.summary import require_few_columns
from umbel.tasks.base import Data
from umbel.tasks.splits.folds import draws
from umbel.tasks.splits.partition import group

logger = logging.getLogger(__name__)

_ABOUT_THE_DATA = re.compile(r"(read.?me|liesmich|code.?book|data.?dictionary)\.\w+", re.IGNORECASE)


@dataclass(frozen=True)
class Rows:
    """A data frame, with each row's site and patient (`providers`) where those are known."""

    frame: Frame
    sites: NDArray[Any] | None
    providers: NDArray[Any] | None
    lacks_provider: str = ""  # the file and number of the first row that names no patient
    ids: Hashes | None = None  # an id for each row, which stays the same when other rows come or go
    findings: Sequence[Finding] = ()  # what was noticed in the files
    marks: NDArray[Any] | None = None  # each row's cell in `task.split_column`
    files: Mapping[str, str] = field(default_factory=dict)  # each site that has a file to itself, with its `site_name`

    def take(self, chosen: NDArray[np.bool_]) -> Self:
        columns = (self.sites, self.providers, self.ids, self.marks)
        sites, providers, ids, marks = (None if each is None else each[chosen] for each in columns)
        return replace(self, frame=self.frame[chosen], sites=sites, providers=providers, ids=ids, marks=marks)

    def data(self, examples: Any, labels: Any = None) -> Data:
        return Data(examples, labels, self.sites, self.providers, self.lacks_provider, ids=self.ids)

    @property
    def patients(self) -> NDArray[Any] | None:
        """The key that decides each row's split: the id of the row's patient, or else the row's own id."""
        return self.ids if self.providers is None else self.providers


class Table(NamedTuple):
    """One file's rows, with the hash of each that decides its train/test split. A split by seed needs no hashes."""

    frame: Frame
    hashes: Hashes | None
    findings: Sequence[Finding] = ()  # what the reader has noticed in the file


def table_files(path: Path) -> list[Path]:
    """Return the tables at `task.path`: the file itself, or each CSV, TSV, Excel or Parquet file in the folder."""
    if not path.is_dir():
        return [path]
    files = [each for each in without_litter(path) if not each.name.startswith("~$")]
    tables = [
        each for each in files if each.name.lower().endswith(ENDINGS) and not _ABOUT_THE_DATA.fullmatch(each.name)
    ]
    if not tables:
        raise UsageError(f"task.path: {path} holds no CSV, TSV, Excel or Parquet file.", code="no-data")
    if others := [each.name for each in files if each not in tables]:
        logger.warning("%d file(s) in %s, such as %s, are no tables, and are left out.", len(others), path, others[0])
    return tables


def gather(
    path: Path,
    read: Callable[[Path], Table],
    *,
    site_column: str | None,
    provider_column: str | None,
    split_column: str | None,
    one_site: bool,
) -> Rows:
    """Read each table at `path` with `read`, and join them, without the site, patient and split columns in the frame.

    In a folder, a table with no site column belongs to a site that is named after the file. With `one_site`, as at a
    real site, file names are not taken for sites.
    """
    frames = []
    hashes = []
    sites = []
    findings: list[Finding] = []
    spellings: dict[str, str] = {}
    files = table_files(path)
    for file in files:
        frame, own_hashes, noticed = read(file)
        require_few_columns(frame.shape[1])
        findings += noticed
        if own_hashes is not None:
            hashes.append(own_hashes)
        frames.append(frame.rename(columns=lambda name: spellings.setdefault(column_key(name), name)))
        site = find_column(frame, site_column) if site_column else None
        if site is None and path.is_dir() and not one_site:
            site = pandas().Series(site_name(file), frame.index)
        sites.append(site)
    named = {column_key(name) for name in (site_column, provider_column, split_column) if name}
    findings += _lacking_columns({site_name(file): each for file, each in zip(files, frames, strict=True)}, named)
    mixed = _mixed_columns(frames)
    for name in mixed:
        texts = [file.name for file, each in zip(files, frames, strict=True) if name in each and _is_text(each[name])]
        findings.append(finding("numbers-and-text", name, f"the text is in {some(texts)}"))
    as_text = [each.assign(**{name: as_categories(each[name]) for name in mixed if name in each}) for each in frames]
    frame = pandas().concat(as_text)
    site = None if sites[0] is None else pandas().concat(sites)
    provider = find_column(frame, provider_column) if provider_column else None
    marks = _as_strings(find_column(frame, split_column)) if split_column else None
    frame = frame.drop(columns=[name for name in frame.columns if column_key(name) in named])
    if site is not None and site_column:
        findings += _respelt_sites(site, site_column)
    ids = row_ids(np.concatenate(hashes), _as_strings(site)) if hashes else None
    rows = Rows(
        frame, _as_strings(site), *_patients(path, provider, site, ids), ids, findings, marks, _own_files(files, sites)
    )
    return rows if site is None else without(rows, site.isna().to_numpy(), path, f"have no {site_column!r}")


def without(rows: Rows, unusable: NDArray[np.bool_], path: Path, reason: str) -> Rows:
    """Drop the `unusable` rows, with a warning that counts them and gives the `reason`, such as "have no outcome"."""
    if not unusable.any():
        return rows
    first = rows.frame.index[unusable][0]
    logger.warning(
        "%s: %d row(s) %s, and are left out. The first is row %d.",
        path,
        unusable.sum(),
        reason,
        first,
        extra={"code": "rows-left-out"},
    )
    return rows.take(~unusable)


def drawn_test_rows(rows: Rows, share: float, seed: int) -> NDArray[np.bool_]:
    """Return a mask of the test rows. Each patient is drawn independently, so adding one never moves another."""
    return draws(derive_key(seed, "test rows"), rows.patients) < share


def stratified_test_rows(rows: Rows, strata: Series | None, share: float, seed: int) -> NDArray[np.bool_]:
    """Return a mask of the test rows: those of a random `share` of each site's patients, stratified by `strata`."""
    count = len(rows.frame)
    patients = np.arange(count) if rows.providers is None else pandas().factorize(rows.providers)[0]
    firsts = np.unique(patients, return_index=True)[1]
    sites = np.zeros(count, int) if rows.sites is None else pandas().factorize(rows.sites)[0]
    layers = np.zeros(count, int) if strata is None else pandas().factorize(strata, sort=True)[0]
    tested = np.zeros(len(firsts), bool)
    for members in group(sites[firsts], 0):
        shuffled = numpy_generator(seed, "test rows").permutation(members)
        ordered = shuffled[layers[firsts[shuffled]].argsort(kind="stable")]
        tested[ordered] = np.diff(np.floor(np.arange(len(ordered) + 1) * share + 0.5)) > 0
    return tested[patients]


def test_rows_by_content(rows: Rows, share: float, seed: int) -> NDArray[np.bool_]:
    """Return a mask of the test rows, each chosen with chance `share` by a seeded hash of its patient's id.

    Without patient ids the whole row is hashed, so identical rows share a split.
    """
    units = rows.frame if rows.providers is None else pandas().Series(rows.providers)
    hashes = pandas().util.hash_pandas_object(units, index=False).to_numpy()
    salt = np.frombuffer(derive_key(seed, "test rows")[:8], np.uint64)
    return pandas().util.hash_array(hashes ^ salt) / 2.0**64 < share


def site_name(file: Path) -> str:
    """Return a file's name without its ending, which names its site unless a column does."""
    return name_of(file).removesuffix(".gz").rpartition(".")[0]


def _own_files(files: Sequence[Path], sites: Sequence[Series | None]) -> dict[str, str]:
    """Return the `site_name` of each site's file, for the sites that have exactly one and share it with no other."""
    held: list[list[str]] = [[] if each is None else each.dropna().unique().tolist() for each in sites]
    counts = Counter(site for own in held for site in own)
    return {
        own[0]: site_name(file) for file, own in zip(files, held, strict=True) if len(own) == 1 and counts[own[0]] == 1
    }


def _lacking_columns(frames: Mapping[str, Frame], skipped: Collection[str]) -> Iterator[Finding]:
    """Yield a finding for each column, apart from the `skipped` ones, that only some of the files have."""
    present = {site: set(frame.columns) for site, frame in frames.items()}
    for name in sorted(set.union(*present.values()) - set.intersection(*present.values())):
        if column_key(name) not in skipped:
            yield at_sites(finding("missing-column", name), [site for site, own in present.items() if name not in own])


def _respelt_sites(sites: Series, column: str) -> Iterator[Finding]:
    """Yield a finding if two sites' names differ only in case or spacing, which would split one site into two."""
    usual: dict[str, str] = {}
    for name in sites.dropna().unique():
        if (first := usual.setdefault("".join(name.casefold().split()), name)) != name:
            found = finding("other-spelling", column, f"{name!r} and {first!r} would be two sites")
            yield replace(found, remedy="Give each site one name in the table.")
            return


def _mixed_columns(frames: Sequence[Frame]) -> list[str]:
    """Return the columns that hold numbers in some files and text in others."""
    if len(frames) < 2:
        return []
    numbers: set[str] = set()
    texts: set[str] = set()
    for frame in frames:
        filled = frame.notna().any().to_numpy()
        numbers.update(frame.columns[filled & numeric_columns(frame)])
        texts.update(frame.columns[filled & ~numeric_columns(frame)])
    return sorted(numbers & texts)


def _is_text(column: Series) -> bool:
    return not is_numeric(column) and bool(column.notna().any())


def _as_strings(column: Series | None) -> NDArray[Any] | None:
    return None if column is None else column.fillna("").to_numpy(str)


def _patients(
    path: Path, provider: Series | None, site: Series | None, ids: Hashes | None
) -> tuple[NDArray[Any] | None, str]:
    """Return each row's patient id, and for error messages the file and number of the first row without one, or "".

    A row with no patient counts as a patient of its own. With several sites, ids start with the site's name, since two
    sites may both have a patient 1.
    """
    if provider is None:
        return None, ""
    unknown = provider.isna().to_numpy()
    names = provider.fillna("").to_numpy(str)
    if unknown.any():
        own = np.arange(len(provider)) if ids is None else ids
        names = np.where(unknown, np.char.add("row ", own.astype(str)), names)
    if site is not None and site.nunique() > 1:
        names = np.char.add(np.char.add(site.fillna("").to_numpy(str), "/"), names)
    return names, f"{path}, row {provider.index[unknown][0]}" if unknown.any() else ""
