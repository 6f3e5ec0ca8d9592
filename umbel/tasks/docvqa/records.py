"""Reading questions about scanned pages, from JSON Lines or from the .npy files of the PFL-DocVQA data set."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.common.errors import UsageError
from umbel.common.storage.unpickle import load_npy
from umbel.data.folders import Remarks, name_of, part_named, visible
from umbel.data.tables.lines import identifier, is_null, read_json_lines, read_lines
from umbel.tasks.base import Split

STOPPING = ("numeric-answer", "answers-as-one-text")  # the findings that stop a new run, since an answer could be wrong
_QUOTED_LIST = re.compile(r"""\[['"].*['"]\]""")
_TABLE = re.compile(r"(.*)\.jsonl(\.gz)?")
_CLIENT_FILE = re.compile(r"imdb_train_client_(\d+)\.npy")


@dataclass(frozen=True)
class Record:
    """One question about a page, as it was read from a data file."""

    where: str  # the file and the line
    question: str
    answers: tuple[str, ...]
    words: tuple[str, ...]
    boxes: NDArray[np.float32] | None  # x0, y0, x1, y1 for each word, in the file's own unit
    image: Path | None = None
    provider: str | None = None
    site: str | None = None
    id: str | None = None


def find_records(root: Path, split: Split, remarks: Remarks) -> Iterator[Record]:
    """Yield the questions of one split of the data set at `root`, which is a folder or a single file.

    A single file is all training data. It has no test split, so `umbel evaluate` scores the whole file.
    """
    if not root.exists():
        raise UsageError(
            f"task.path: {root} doesn't exist. Point it at the folder with train.jsonl and test.jsonl.",
            code="no-such-file",
        )
    if root.is_file():
        if split == "train":
            yield from read_records(root, remarks)
        return
    files = visible(root)
    tables = {path: name[1] for path in files if (name := _TABLE.fullmatch(path.name.lower()))}
    chosen = {
        "train": _files_of_split(tables, "train") + [path for path in files if _CLIENT_FILE.fullmatch(path.name)],
        "test": _files_of_split(tables, "test") + [path for path in files if path.name.lower() == "imdb_val.npy"],
    }
    chosen["test"] = chosen["test"] or _files_of_split(tables, "val")
    for path in files:
        seems_data = path in tables or (path.is_file() and part_named(path.name.partition(".")[0]))
        if split == "train" and seems_data and path not in chosen["train"] + chosen["test"]:
            remarks.add("file(s) are neither train.jsonl nor test.jsonl, and are left out", path, "unused-files")
    for path in sorted(chosen[split], key=name_of):
        yield from read_records(path, remarks)


def _files_of_split(tables: Mapping[Path, str], part: str) -> list[Path]:
    """Return the files named exactly after a split, such as train.jsonl, or else those with a synonym like training."""
    exact = [path for path, stem in tables.items() if stem == part]
    return exact or [path for path, stem in tables.items() if part_named(stem) == part]


def read_records(path: Path, remarks: Remarks) -> Iterator[Record]:
    if path.suffix == ".npy":
        yield from _read_pfl_docvqa(path)
        return
    for where, fields in read_json_lines(path):
        answers = fields.get("answers")
        listed = answers if isinstance(answers, list) else [answers]
        if any(isinstance(each, float) and not is_null(each) for each in listed):
            remarks.add("answer(s) are numbers, so 8.90 would be read as 8.9", where, "numeric-answer", "Quote them.")
        if any(isinstance(each, str) and _QUOTED_LIST.fullmatch(each) for each in listed):
            remarks.add("list(s) of answers are one text", where, "answers-as-one-text", "Write them as JSON lists.")
        yield parse_record(fields, where, path.parent)


def parse_record(fields: Mapping[str, Any], where: str, folder: Path) -> Record:
    """Check one question's `fields` and return its record. Errors cite `where`, and image paths start at `folder`."""

    def text(value: Any, key: str) -> str:
        is_text = isinstance(value, str | int | float | np.integer) and not isinstance(value, bool)
        if not is_text or (is_null(value) and key != "words"):
            raise UsageError(f"{where}: {key!r} is missing, or holds something that is not text.", code="missing-field")
        return str(value).encode(errors="replace").decode()

    def texts(value: Any, key: str) -> tuple[str, ...]:
        return tuple(text(each, key) for each in (value if isinstance(value, list | tuple | np.ndarray) else [value]))

    def optional(key: str) -> str | None:
        return None if is_null(fields.get(key)) else text(fields[key], key).strip() or None

    def name(key: str) -> str | None:
        return identifier(fields[key]) if optional(key) else None

    if isinstance(fields.get("words"), str):
        raise UsageError(f"{where}: 'words' must be a list, with one entry for each word.", code="bad-record")
    words = texts(fields.get("words"), "words")
    image = optional("image")
    answers = fields.get("answers")
    if image and not (folder / image).exists():
        image = image.replace("\\", "/")  # as Windows writes it
    if image and not (folder / image).exists() and (folder / "images").is_dir() and "/" not in image:
        image = f"images/{image}"
    return Record(
        where=where,
        question=text(fields.get("question"), "question"),
        answers=() if is_null(answers) else texts(answers, "answers"),
        words=words,
        boxes=_boxes(fields.get("boxes"), len(words), where),
        image=folder / image if image else None,
        provider=name("provider"),
        site=name("site"),
        id=name("question_id"),
    )


def _boxes(value: Any, words: int, where: str) -> NDArray[np.float32] | None:
    if value is None and words:
        return None
    try:
        boxes = np.array([] if value is None else value, np.float32)
        boxes = boxes.reshape(len(boxes), 4)
        if not np.isfinite(boxes).all():
            raise ValueError
    except (ValueError, TypeError):
        raise UsageError(f"{where}: each box must be four numbers: x0, y0, x1, y1.", code="malformed-box") from None
    if len(boxes) != words:
        raise UsageError(
            f"{where}: it has {words} words and {len(boxes)} boxes. Give one box for each word.", code="box-count"
        )
    return boxes


def _read_pfl_docvqa(path: Path) -> Iterator[Record]:
    entries = load_npy(path)
    client = _CLIENT_FILE.fullmatch(path.name)
    site = f"client_{client[1]}" if client else None
    providers = _providers(path.with_name("data_points.json"), site) if site else {}
    for index, entry in list(enumerate(entries))[1:]:  # the first is a header, which the providers' indices count
        if not isinstance(entry, dict):
            raise UsageError(f"{path}, entry {index}: it is not a record of PFL-DocVQA.", code="bad-record")
        fields = {
            **entry,
            "words": entry.get("ocr_tokens"),
            "boxes": entry.get("ocr_normalized_boxes"),
            "image": f"images/{entry['image_name']}.jpg" if "image_name" in entry else None,
            "provider": providers.get(index),
            "site": site,
        }
        yield parse_record(fields, f"{path}, entry {index}", path.parent)


def _providers(path: Path, site: str) -> dict[int, str]:
    if not path.exists():
        return {}
    try:
        own = json.loads("".join(read_lines(path, limit=1 << 28))).get(site, {})
        return {int(index): provider for provider, indices in own.items() for index in indices}
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{path} must map each client to its providers' lists of indices ({error}).", code="bad-record"
        ) from None


def check_providers(tested: Iterable[Record], trained_on: Iterable[Record], remarks: Remarks) -> None:
    """Note the providers of documents that have both test and training questions."""
    shared = {record.provider for record in tested} & {record.provider for record in trained_on}
    for provider in sorted(filter(None, shared)):
        remarks.add("provider(s) are in both splits, which flatters the scores", provider, "provider-in-both-splits")
