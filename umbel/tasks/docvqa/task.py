"""The `docvqa` task: answering questions about scanned documents (PFL-DocVQA, Tito et al. 2024)."""

import random
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from umbel.common.errors import UsageError
from umbel.common.model.nested import to_device
from umbel.common.storage.files import write_atomic
from umbel.data.folders import Remarks, contents
from umbel.data.tables.lines import write_json_lines
from umbel.metrics.scores import scores_of, token_losses
from umbel.metrics.terms import Array, mean_terms
from umbel.tasks.base import Data, Split, Task
from umbel.tasks.docvqa.generated import generated_records
from umbel.tasks.docvqa.questions import IGNORED, Encoder, Question, Unit
from umbel.tasks.docvqa.records import STOPPING, Record, check_providers, find_records, read_records
from umbel.tasks.docvqa.scores import anls, exact_match
from umbel.tasks.docvqa.vt5 import INPUTS_FILE, VT5
from umbel.tasks.pretrained import from_pretrained, pretrained_model

SETTINGS_FILE = "task.json"
_TOKENS_AT_ONCE = 4096  # in evaluation


class DocVqaTask(Task):
    """Answer questions about pages, from their OCR words."""

    name: ClassVar[str] = "docvqa"
    headline: ClassVar[str] = "anls"
    site_keys: ClassVar[frozenset[str]] = frozenset({"boxes"})
    pretrained_keys: ClassVar[frozenset[str]] = frozenset({"pretrained", "vision"})
    keys_covered_by_leak: ClassVar[frozenset[str]] = frozenset({"accept"})  # which is filled in, but not from the data

    pretrained: str = Field("google-t5/t5-base", description="A T5 on Hugging Face's hub.")
    pretrained_path: Path | None = Field(None, description="A folder with that model, in place of the hub.")
    vision: str | None = Field(None, description="A ViT, DiT or DINOv2 for 224 pixels. Unset: no image input.")
    vision_path: Path | None = Field(None, description="A folder with the image encoder, in place of the hub.")
    patches: int = Field(
        4, ge=1, le=32, description="The page's features are averaged over this many rows and columns."
    )
    layout: bool = Field(True, description="Add each word's box to its tokens.")
    boxes: Unit | None = Field(None, description="The boxes' unit. Unset: found, where only one fits.")
    tokens: int = Field(512, ge=8, le=8192, description="Of the question and the page together. The rest is cut.")
    answer_tokens: int = Field(64, ge=2, le=1024, description="The longest answer.")
    lowercase: bool = Field(True, description="Read and answer in lower case, which T5 spells in far fewer tokens.")
    dropout: float = Field(0.1, ge=0, lt=1, description="T5's dropout.")
    cache_path: Path | None = Field(None, description="Where pages' features are kept. Unset: the temporary folder.")
    accept: tuple[str, ...] | None = Field(None, description="The codes of the findings that you have judged harmless.")

    @classmethod
    def loading_keys(cls, options: Mapping[str, Any]) -> tuple[str, ...]:
        return ("layout", *(key for key in ("vision", "accept") if options.get(key)))

    @classmethod
    def takes_accept(cls, options: Mapping[str, Any]) -> bool:
        return True

    def for_new_run(self) -> Self:
        return self.model_copy(update={"accept": self.accept or ()})

    def build_model(self) -> nn.Module:
        source = self.pretrained_path or self.pretrained
        vision = None
        pixels = None
        where = {"key": "task.pretrained", "extra": self.name}
        t5 = pretrained_model("T5ForConditionalGeneration", source, **where, dropout_rate=self.dropout)
        if image_encoder := self.vision_path or self.vision:
            vision = pretrained_model("AutoModel", image_encoder, key="task.vision", extra=self.name)
            pixels = from_pretrained("AutoImageProcessor", image_encoder, key="task.vision", extra=self.name)
            if hasattr(vision, "pooler"):
                vision.pooler = None  # unused, and random where the checkpoint has none
        model = VT5(t5, layout=self.layout, vision=vision, pixels=pixels, patches=self.patches)
        if Path(source, INPUTS_FILE).exists():
            model.load_inputs(Path(source))
        return model

    def lora_targets(self, model: nn.Module) -> list[str]:
        return ["q", "v"]

    def beside_lora(self, model: nn.Module) -> list[str]:
        return ["inputs"]

    def load(self, split: Split) -> Data | None:
        if self.path is None:
            raise UsageError(
                "The docvqa task needs task.path. Set it to the folder with train.jsonl and test.jsonl.",
                code="missing-key",
            )
        remarks = Remarks()
        if not (records := list(find_records(self.path, split, remarks))):
            remarks.warn()
            return None
        if unanswered := next((record for record in records if not record.answers), None):
            raise UsageError(
                f"{unanswered.where}: it has no answers. Add one, or remove the question.", code="no-answers"
            )
        if split == "test":
            check_providers(records, find_records(self.path, "train", Remarks()), remarks)
        sites = [record.site for record in records]
        if any(sites):
            for record in records:
                if not record.site:
                    remarks.add("question(s) name no site, so the others' sites are not used", record.where)
        remarks.settle(STOPPING, self.accept)
        questions = self._encoder.questions(records)
        # The loss is a mean over the answers' tokens, and training draws one of a question's answers at random.
        tokens = [round(statistics.mean(map(len, question.targets))) for question in questions]
        return Data(
            questions,
            weights=tokens if self.conventions > 1 else None,
            sites=sites if all(sites) else None,
            providers=[record.provider or f"page {record.image or record.where}" for record in records],
            lacks_provider=next((record.where for record in records if not record.provider), ""),
        )

    def made_up_examples(self) -> list[Question] | None:
        """Return one dummy question of the greatest length, on which a site times its worst case for training.

        Return None if there is an image encoder, since no setting limits how long a page takes to decode.
        """
        if self.vision or self.vision_path:
            return None
        page = np.ones((self.tokens, 5), np.int32)
        answer = np.ones(self.answer_tokens, np.int32)
        return [Question("", ("",), page[:1, 0], page, [answer], None)]

    def generated_examples(self, count: int) -> list[Question]:
        """Return questions about invented receipts, which have words and boxes and no image."""
        if self.vision or self.vision_path:
            raise UsageError(
                "The receipts of a warm start have no images. Unset task.vision, or drop [warm_start].",
                code="warm-start-without-images",
            )
        records = generated_records(count, seed=random.getrandbits(64))
        return replace(self._encoder, unit="fraction").questions(list(records))

    def batch(self, examples: list[Question], indices: Tensor, *, training: bool) -> Any:
        questions = [examples[index] for index in indices.tolist()]
        if not training:
            return questions  # `evaluate` takes a few at a time
        return self._encoder.batch(questions, training=True)

    def loss(self, model: nn.Module, batch: dict[str, Any]) -> Tensor:
        return cross_entropy(self.logits(model, batch).float(), batch["labels"][batch["labels"] != IGNORED])

    def logits(self, model: nn.Module, batch: dict[str, Any]) -> Tensor:
        return model(*_inputs(model, batch), batch["labels"])[batch["labels"] != IGNORED]

    def head(self, model: nn.Module) -> list[str]:
        return ["t5.decoder"]

    def evaluate(self, model: Any, batches: Iterable[tuple[Any, int]]) -> dict[str, float]:
        """Return the mean loss over the answers' tokens, and the mean ANLS and exact match over the questions."""
        questions = [question for part, _ in batches for question in part]
        columns = {"mean/loss": np.concatenate(list(self._losses(model, questions)))}
        guesses = [guess for guess, _ in self._answers(model, questions)]
        for score in (anls, exact_match):
            values = [score(guess, each.answers) for guess, each in zip(guesses, questions, strict=True)]
            columns[f"mean/{score.__name__}"] = mean_terms(values)
        return scores_of(columns)

    def answer(self, model: nn.Module, records: Sequence[Record]) -> list[tuple[str, float]]:
        """Return the model's answer to each record's question, with the model's probability of that answer."""
        return list(self._answers(model, self._encoder.questions(records)))

    def predict(self, model: nn.Module, source: Path, out: Path) -> Iterator[Path]:
        if not (records := list(read_records(source, Remarks()))):
            raise UsageError(f"{source} holds no questions.", code="no-data")
        lines = [
            ({"question_id": record.id} if record.id else {})
            | {"question": record.question, "answer": answer, "confidence": round(confidence, 4)}
            for record, (answer, confidence) in zip(records, self.answer(model, records), strict=True)
        ]
        yield write_json_lines(out / "answers.jsonl", lines)

    def export(self, model: Any, folder: Path) -> None:
        model.save(folder)
        self._encoder.tokenizer.save_pretrained(folder)
        write_atomic(folder / SETTINGS_FILE, self.model_dump_json(exclude=set(self.own_keys()), indent=2).encode())

    def layout_advice(self) -> str:
        is_folder = self.path is not None and self.path.is_dir()
        return f"Questions go in train.jsonl and test.jsonl. {contents(self.path)}" if self.path and is_folder else ""

    def _losses(self, model: nn.Module, questions: list[Question]) -> Iterator[Array]:
        """Yield, for a few questions at a time, each answer's summed loss and its number of tokens."""
        has_own_loss = type(self).loss is not DocVqaTask.loss  # a subclass's mean is taken for one question at a time
        for batch in self._parts(model, questions, singly=has_own_loss):
            learned = batch["labels"] != IGNORED
            if has_own_loss:
                count = int(learned.sum())
                yield mean_terms([float(self.loss(model, batch)) * count], count)
            else:
                yield token_losses(self.logits(model, batch), batch["labels"][learned], learned)

    def _answers(self, model: Any, questions: list[Question]) -> Iterator[tuple[str, float]]:
        for batch in self._parts(model, questions):
            tokens, chances = model.answer(model.embed(*_inputs(model, batch)), most=self.answer_tokens)
            texts = self._encoder.tokenizer.batch_decode(
                tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            yield from zip(texts, chances.tolist(), strict=True)

    def _parts(self, model: nn.Module, questions: list[Question], *, singly: bool = False) -> Iterator[dict[str, Any]]:
        """Yield the questions in evaluation batches that are small enough for the memory, on the model's device."""
        step = 1 if singly else max(1, _TOKENS_AT_ONCE // self.tokens)
        device = next(model.parameters()).device
        for first in range(0, len(questions), step):
            yield to_device(self._encoder.batch(questions[first : first + step], training=False), device)

    @cached_property
    def _encoder(self) -> Encoder:
        source = self.pretrained_path or self.pretrained
        return Encoder(
            tokenizer=from_pretrained("AutoTokenizer", source, key="task.pretrained", extra=self.name),
            tokens=self.tokens,
            answer_tokens=self.answer_tokens,
            lowercase=self.lowercase,
            layout=self.layout,
            pictures=bool(self.vision or self.vision_path),
            unit=self.boxes,
            cache=self.cache_path,
        )


def _inputs(model: Any, batch: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return a batch's tokens, bounding boxes and attention mask, and its pages' image features if there are any."""
    pages = [question.picture for question in batch["questions"] if question.picture]
    features = model.features(pages) if pages else None
    return batch["tokens"], batch["boxes"], batch["mask"], features
