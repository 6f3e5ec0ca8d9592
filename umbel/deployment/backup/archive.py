"""The backup file: a zip archive of plain files, with a manifest that lists each one's SHA-256."""

import hashlib
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Annotated, Self

from pydantic import AfterValidator, AwareDatetime, BaseModel, ValidationError

from umbel.common.errors import RunError, UsageError
from umbel.common.storage.files import PRIVATE, TEMPORARY_SUFFIX, make_folder, make_private_folder, replace_synced

BACKUP_FORMAT = 1
_MANIFEST_NAME = "manifest.json"
_MOST_MANIFEST_BYTES = 1 << 26
_CHUNK_BYTES = 1 << 20


def _inside(name: str) -> str:
    if "\0" in name or {"", ".", ".."} & set(name.split("/")):
        raise ValueError("the path leads out of the coordinator's folder")
    return name


RelativePath = Annotated[str, AfterValidator(_inside)]


class StoredRun(BaseModel):
    """A run folder in a backup.

    Attributes:
        folder: Its place in the backup, and so in the restored coordinator's folder.
        origin: Its path when the backup was made.
        rounds: The rounds that it was set to play.
    """

    folder: RelativePath
    origin: str
    rounds: int


class QueuedJob(BaseModel):
    """An entry of the queue, for the run whose place in the backup is `folder`."""

    folder: RelativePath
    job: str
    own_ledger: bool


class _Versioned(BaseModel):
    format: int


class Manifest(_Versioned):
    """What a backup holds.

    Attributes:
        umbel: The version of Umbel that made the backup.
        created: When its files were in the state that it holds.
        serving: Whether `umbel serve` was running then.
        files: Each file's SHA-256, by its path in the restored coordinator's folder.
    """

    umbel: str
    created: AwareDatetime
    serving: bool
    runs: list[StoredRun]
    queue: list[QueuedJob]
    files: dict[RelativePath, str]


class ArchiveWriter:
    """Adds files to a new backup. `digests` has what the manifest needs of those added so far."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.digests: dict[str, str] = {}

    @classmethod
    @contextmanager
    def create(cls, path: Path) -> Iterator[Self]:
        """Yield a writer. The file, which only its owner can read, appears at `path` once the block has ended well."""
        if os.path.lexists(path):
            raise UsageError(f"{path} exists, and a backup overwrites nothing. Choose a new name.", code="file-exists")
        make_folder(path.parent)
        staged = path.with_name(f".{path.name}.{os.getpid()}{TEMPORARY_SUFFIX}")
        try:
            with _new_private_file(staged) as file, zipfile.ZipFile(file, "w") as archive:
                yield cls(archive)
            path.touch(PRIVATE, exist_ok=False)  # fails if another program has taken the name meanwhile
            replace_synced(staged, path)
        finally:
            staged.unlink(missing_ok=True)

    def add(self, name: str, source: IO[bytes], size: int) -> None:
        """Store the first `size` bytes of `source` under `name`. A log may grow past that while it is read."""
        with self._archive.open(name, "w", force_zip64=True) as member:
            copied, self.digests[name] = _copy(source, member, size)
        if copied < size:
            raise RunError(f"A restart cut {source.name} while it was read. Try again.", code="backup-unsteady")

    def finish(self, manifest: Manifest) -> None:
        self._archive.writestr(_MANIFEST_NAME, manifest.model_dump_json(indent=2))


class ArchiveReader:
    """Reads a backup without trusting it: only the manifest's files are written, and only as plain files."""

    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self._path = path
        self._archive = archive
        with _as_damage(path):
            # Umbel compresses nothing, so no member can unpack to more than the size of the backup.
            members = archive.infolist()
            if any(each.compress_type != zipfile.ZIP_STORED or each.flag_bits & 1 for each in members):
                raise ValueError("it has compressed or encrypted members")
            if sum(each.file_size for each in members) > path.stat().st_size:
                raise ValueError("its members are larger than the file")
            with archive.open(_MANIFEST_NAME) as member:
                raw = member.read(_MOST_MANIFEST_BYTES)
            if _Versioned.model_validate_json(raw).format > BACKUP_FORMAT:
                raise UsageError(f"{path} is from a newer Umbel. Upgrade Umbel to open it.", code="newer-format")
            self.manifest = manifest = Manifest.model_validate_json(raw)
            folders = {run.folder for run in manifest.runs}
            needed = {"coordinator.toml", *(f"{folder}/config.toml" for folder in folders)}
            if not (needed <= manifest.files.keys() and {job.folder for job in manifest.queue} <= folders):
                raise ValueError("its manifest lacks a file or a run")

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator[Self]:
        if not path.is_file():
            raise UsageError(f"{path} is not a file. Name one that `umbel backup` wrote.", code="no-backup")
        with _as_damage(path):
            archive = zipfile.ZipFile(path)
        with archive:
            yield cls(path, archive)

    def unpack(self, folder: Path) -> None:
        """Write every file into the new, empty `folder`, closed to other accounts. Raise if a checksum is wrong."""
        for name, expected in self.manifest.files.items():
            for parent in reversed(Path(name).parents):
                make_private_folder(folder / parent)
            with _as_damage(self._path), self._archive.open(name) as member, _new_private_file(folder / name) as file:
                if _copy(member, file, self._archive.getinfo(name).file_size)[1] != expected:
                    raise ValueError(f"the checksum of {name!r} is wrong")


@contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, EOFError, KeyError, NotImplementedError, ValueError) as error:
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise UsageError(
            f"{path} is damaged, or is not a backup of Umbel's ({reason}). Take another copy, or an older backup.",
            code="damaged-backup",
        ) from None


@contextmanager
def _new_private_file(path: Path) -> Iterator[IO[bytes]]:
    """Create a file that only its owner can read, and sync it to the disk after the block."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, PRIVATE)) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _copy(source: IO[bytes], target: IO[bytes], size: int) -> tuple[int, str]:
    """Copy up to `size` bytes, and return how many there were and their SHA-256."""
    checksum = hashlib.sha256()
    copied = 0
    while chunk := source.read(min(_CHUNK_BYTES, size - copied)):
        checksum.update(chunk)
        target.write(chunk)
        copied += len(chunk)
    return copied, checksum.hexdigest()
