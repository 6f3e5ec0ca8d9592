"""Tokenising document questions and their pages' word boxes once, and padding them into batches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from umbel.common.errors import UsageError
from umbel.common.storage.spill import SpilledArray, SpillFile
from umbel.data.folders import Remarks
from umbel.data.images import image_size
from umbel.tasks.docvqa.records import Record

Unit = Literal["fraction", "thousandths", "pixels"]
GRID = 1000
IGNORED = -100
_TURNED_WORDS = 0.1  # a page is refused if this share of its boxes end before they start
_SLACK = 1.1  # OCR's boxes overhang the page a little


@dataclass(eq=False)
class PageImage:
    """A page's image file, with a disk cache of the features that the frozen image encoder computes from it."""

    path: Path
    spill: SpillFile
    features: SpilledArray | None = None  # None until they are first needed


@dataclass(frozen=True)
class Question:
    """A question, its page and its right answers, encoded for the model."""

    text: str
    answers: tuple[str, ...]
    prompt: NDArray[np.int32]
    page: NDArray[np.int32]  # a token and its word's box in each row; the questions about a page share it
    targets: list[NDArray[np.int32]]
    picture: PageImage | None


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """Turns records into tokenised questions, and questions into padded batches."""

    tokenizer: Any
    tokens: int
    answer_tokens: int
    lowercase: bool
    layout: bool
    pictures: bool
    unit: Unit | None
    cache: Path | None

    def questions(self, records: Sequence[Record]) -> list[Question]:
        spill = SpillFile(self.cache)
        questions = []
        if self.layout:
            _check_corners(records)
        unit = self.unit or (_find_unit(records) if self.layout else "fraction")
        pages: dict[object, NDArray[np.int32]] = {}
        pictures: dict[Path, PageImage] = {}
        for record in records:
            if (key := (record.image, record.words, np.asarray(record.boxes, float).tobytes())) not in pages:
                pages[key] = self._page(record, unit)
            if self.pictures and record.image not in pictures:
                _page_size(record)  # raises if the image is missing or unreadable
                assert record.image
                pictures[record.image] = PageImage(record.image, spill)
            prompt = self._ids(f"question: {record.question} context:")[: self.tokens - 1]
            targets = [self._ids(answer)[: self.answer_tokens - 1] for answer in record.answers]
            targets = [np.append(target, np.int32(self.tokenizer.eos_token_id)) for target in targets]
            picture = pictures.get(record.image) if record.image else None
            questions.append(Question(record.question, record.answers, prompt, pages[key], targets, picture))
        return questions

    def batch(self, questions: Sequence[Question], *, training: bool) -> dict[str, Any]:
        """Pad questions into a batch of tensors. A page that doesn't fit in `tokens` is truncated.

        In training, the label is one of the question's right answers, drawn at random. Otherwise it is the first.
        """
        end = np.array([[self.tokenizer.eos_token_id, 0, 0, 0, 0]])
        rows = []
        labels = []
        for question in questions:
            prompt = np.pad(question.prompt[:, None], ((0, 0), (0, 4)))
            rows.append(torch.from_numpy(np.concatenate([prompt, question.page[: self.tokens - 1 - len(prompt)], end])))
            if question.targets:
                pick = int(torch.randint(len(question.targets), ())) if training else 0
                labels.append(torch.from_numpy(question.targets[pick]).long())
        padded = _padded(rows, self.tokenizer.pad_token_id)
        return {
            "tokens": padded[..., 0],
            "boxes": padded[..., 1:],
            "mask": _padded([torch.ones(len(row), dtype=torch.long) for row in rows], 0),
            "labels": _padded(labels, IGNORED) if len(labels) == len(rows) else None,
            "questions": list(questions),
        }

    def _ids(self, text: str) -> NDArray[np.int32]:
        text = text.lower() if self.lowercase else text
        return np.array(self.tokenizer(text, add_special_tokens=False).input_ids, np.int32)

    def _page(self, record: Record, unit: Unit) -> NDArray[np.int32]:
        if not (words := [word.lower() if self.lowercase else word for word in record.words[: self.tokens]]):
            return np.zeros((0, 5), np.int32)
        boxes = _on_grid(record, unit) if self.layout else np.zeros((len(words), 4))
        encoded = self.tokenizer(words, is_split_into_words=True, add_special_tokens=False)
        return np.column_stack([encoded.input_ids, boxes[encoded.word_ids()]])[: self.tokens].astype(np.int32)


def _padded(rows: list[Tensor], value: int) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=value)


def _on_grid(record: Record, unit: Unit) -> NDArray[Any]:
    if record.boxes is None:
        raise UsageError(f"{record.where}: it has no boxes. Add them, or set task.layout=false.", code="no-boxes")
    shares = record.boxes / (np.tile(_page_size(record), 2) if unit == "pixels" else 1 if unit == "fraction" else GRID)
    if shares.max() > 2:
        raise UsageError(
            f"{record.where}: its boxes are far off the page if they are in {unit}. Change task.boxes.",
            code="boxes-off-page",
        )
    if shares.min() < -1:
        raise UsageError(
            f"{record.where}: its boxes are far off the page, at negative places. Give x0, y0, x1, y1.",
            code="boxes-off-page",
        )
    return (GRID * shares).round().clip(0, GRID)


def _check_corners(records: Iterable[Record]) -> None:
    """Refuse a page whose boxes seem to be (left, top, width, height), because many of them end before they start.

    A few such boxes only get a warning, since OCR gives them for rotated words.
    """
    remarks = Remarks()
    for record in records:
        if record.boxes is not None and (backwards := (record.boxes[:, 2:] < record.boxes[:, :2]).any(1)).any():
            if backwards.mean() >= _TURNED_WORDS:
                raise UsageError(
                    f"{record.where}: {backwards.sum()} of its {len(record.boxes)} boxes end before they start, "
                    "as left, top, width, height would. Give each box as x0, y0, x1, y1.",
                    code="boxes-reversed",
                )
            remarks.add("question(s) have a few boxes that end before they start", record.where)
    remarks.warn()


def _find_unit(records: Iterable[Record]) -> Unit:
    """Infer whether boxes are in fractions, thousandths or pixels of a page. Raise `UsageError` if it is unclear."""
    extents = [(record, record.boxes.max(0)) for record in records if record.boxes is not None and len(record.boxes)]
    if not (large := [(record, extent) for record, extent in extents if extent.max() > 2]):
        return "fraction"
    advice = "Set task.boxes to fraction, thousandths or pixels. Convert any other unit."
    if len(large) < len(extents):
        raise UsageError(
            f"{large[0][0].where}: its boxes are not in 0-1, as other pages' are. Use one unit. {advice}",
            code="box-unit-unclear",
        )
    past_grid = [record for record, extent in large if extent.max() > _SLACK * GRID]
    with_images = [(record, extent) for record, extent in large if record.image and record.image.exists()]
    past_image = [record for record, extent in with_images if (extent > _SLACK * np.tile(_page_size(record), 2)).any()]
    if bool(past_grid) == bool(past_image):  # one page must never decide how the others are read
        where = (past_grid or [large[0][0]])[0].where
        raise UsageError(
            f"{where}: it is not clear whether the boxes are in pixels or in 0-1000. {advice}", code="box-unit-unclear"
        )
    return "pixels" if past_grid else "thousandths"


def _page_size(record: Record) -> tuple[int, int]:
    if record.image is None or not record.image.is_file():
        raise UsageError(
            f"{record.where}: its image is missing ({record.image or 'it names none'}).", code="missing-image"
        )
    try:
        return image_size(record.image)
    except UsageError as error:
        raise UsageError(f"{record.where}: {error}", code=error.code) from None
