"""Answering questions with a model that `umbel export` wrote, with no run folder."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from umbel.common.config.extras import require
from umbel.common.config.settings import parse
from umbel.common.errors import UsageError
from umbel.tasks.docvqa.questions import Unit
from umbel.tasks.docvqa.records import parse_record
from umbel.tasks.docvqa.task import SETTINGS_FILE, DocVqaTask

Answerer = Callable[[Iterable[Mapping[str, Any]]], list[tuple[str, float]]]


def load(folder: str | os.PathLike[str], *, boxes: Unit | None = None, device: str = "cpu") -> Answerer:
    """Load an exported docvqa model, and return a function that answers questions with it.

    The function takes mappings with the same fields as the lines of a data file. It returns an (answer, confidence)
    pair for each.

    Args:
        folder: The folder that `umbel export` wrote.
        boxes: The unit of the word boxes: "fraction", "thousandths" or "pixels". None infers it at each call.
        device: The PyTorch device to run on.
    """
    root = Path(folder).resolve()
    base = root / "base" if (root / "adapter").is_dir() else root
    if not (base / SETTINGS_FILE).is_file():
        raise UsageError(f"{folder} holds no exported docvqa model. Write one with `umbel export`.", code="wrong-model")
    own = {"pretrained_path": base, "vision_path": base / "vision" if (base / "vision").is_dir() else None}
    task = parse(DocVqaTask, {**json.loads((base / SETTINGS_FILE).read_bytes()), **own, "boxes": boxes}, section="task")
    model = task.build_model()
    if base != root:
        model = require("peft", extra="docvqa").PeftModel.from_pretrained(model, root / "adapter").merge_and_unload()
    model.to(device).eval()

    @torch.no_grad()
    def answer(questions: Iterable[Mapping[str, Any]]) -> list[tuple[str, float]]:
        records = [parse_record(fields, f"Question {n}", Path.cwd()) for n, fields in enumerate(questions, 1)]
        return task.answer(model, records)

    return answer
