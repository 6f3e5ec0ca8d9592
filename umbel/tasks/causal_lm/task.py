"""The `causal-lm` task: fine-tuning a pretrained language model to predict the next token."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from umbel.common.errors import UsageError
from umbel.common.seeding import derive_seed, seeded_globals
from umbel.data.tables.lines import write_json_lines
from umbel.data.texts import Text, read_texts, text_lines
from umbel.metrics.scores import scores_of, token_losses
from umbel.metrics.terms import mean_terms
from umbel.tasks import lora
from umbel.tasks.base import Data, Split, Task
from umbel.tasks.causal_lm.windows import IGNORED, Encoder, Tokens, windows
from umbel.tasks.pretrained import from_pretrained, pretrained_model

logger = logging.getLogger(__name__)

_LOGITS_AT_ONCE = 1 << 25

Batch = tuple[Tensor, Tensor]  # the inputs and the targets


class CausalLmTask(Task):
    """Fine-tune any `AutoModelForCausalLM`. An example is a window of one author's tokens."""

    name: ClassVar[str] = "causal-lm"
    headline: ClassVar[str] = "perplexity"
    site_keys: ClassVar[frozenset[str]] = frozenset(
        {"user_column", "text_column", "prompt_column", "providers", "checkpointing", "new_tokens", "temperature"}
        | {"encoding", "sheet"}
    )
    machine_keys: ClassVar[frozenset[str]] = frozenset({"checkpointing", "new_tokens", "temperature"})
    pretrained_keys: ClassVar[frozenset[str]] = frozenset({"pretrained"})
    split_keys: ClassVar[frozenset[str]] = frozenset({"test_share"})
    slow_loading_keys: ClassVar[frozenset[str]] = frozenset({"tokens", "separator"})
    float32_adapters: ClassVar[bool] = True

    pretrained: str = Field("distilbert/distilgpt2", description="A causal language model on Hugging Face's hub.")
    pretrained_path: Path | None = Field(None, description="A folder with that model, in place of the hub.")
    dtype: Literal["float32", "bfloat16"] = Field(
        "float32", description="How the model's own weights are held. Adapters are always float32."
    )
    checkpointing: bool = Field(False, description="Save memory by computing each layer again for its gradient.")
    user_column: str = Field("user", description='The column that names the author, or `""` if there is none.')
    text_column: str = Field("text", min_length=1, description="The column with the text, or with the response.")
    prompt_column: str | None = Field(None, description="The column with a prompt, which is read and not learned.")
    encoding: str | None = Field(None, description="A text file's encoding, such as `cp1251`. Unset: found.")
    sheet: str | None = Field(None, description="A workbook's sheet. Unset: the one that has the columns.")
    separator: str = Field("\n", max_length=200, description="What stands between a prompt and its response.")
    providers: Literal["users", "none"] = Field(
        "users", description="Whether each author is a provider, whom no partition or holdout splits."
    )
    tokens: int = Field(128, ge=1, le=1 << 20, description="The most tokens in an example.")
    pack: bool = Field(False, description="Join an author's texts into full examples, in place of padding each.")
    test_share: float | None = Field(None, ge=0, lt=1, description="Share of the texts that are the test split.")
    new_tokens: int = Field(50, ge=1, le=1 << 20, description="`umbel predict`: the most tokens that it writes.")
    temperature: float = Field(0.0, ge=0, description="`umbel predict`: above 0 it samples its tokens.")

    @classmethod
    def loading_keys(cls, options: Mapping[str, Any]) -> tuple[str, ...]:
        return ("test_share",) if options.get("test_share") is not None else ()

    def build_model(self) -> nn.Module:
        if self.tokens > self._positions:
            raise UsageError(
                f"task.tokens = {self.tokens}, and the model reads at most {self._positions}. Lower it.",
                code="too-many-tokens",
            )
        model = pretrained_model("AutoModelForCausalLM", self._source, **self._loading_hints, dtype=self.dtype)
        if _sees_ahead(model):
            raise UsageError(
                f"task.pretrained: {self._source} sees the tokens that it should predict, as BERT does.",
                code="not-causal",
            )
        if self.checkpointing:
            if not model.supports_gradient_checkpointing:
                raise UsageError(
                    f"{type(model).__name__} has no gradient checkpointing. Set task.checkpointing=false.",
                    code="no-checkpointing",
                )
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    def load(self, split: Split) -> Data | None:
        encoded: dict[str, list[Tokens]] = defaultdict(list)
        for text in self._texts():
            if self._is_for_test(text) == (split == "test"):
                encoded[text.user].append(self._encoder.encode(text))
        examples: list[Tokens] = []
        users: list[str] = []
        for user, texts in sorted(encoded.items()):
            for stream in [self._encoder.pack(texts)] if self.pack else texts:
                examples += windows(stream, self.tokens)
            users += [user] * (len(examples) - len(users))
        if not examples:
            return None
        long = sum(len(text.inputs) > self.tokens for texts in encoded.values() for text in texts)
        if long and self.prompt_column:
            _warn_once(f"{long} {split} responses see only a part of their prompts. Raise task.tokens.")
        authors = users if all(users) else None
        return Data(examples, sites=authors, providers=authors if self.providers == "users" else None)

    def made_up_examples(self) -> list[Tokens]:
        ids = np.arange(self.tokens, dtype=np.int32) % self._vocabulary_size
        return [Tokens(ids, ids)]

    def batch(self, examples: Any, indices: Tensor, *, training: bool) -> Batch:
        """Return the examples' inputs and targets, padded on the right. A causal model needs no mask for that."""
        inputs, targets = zip(*(map(torch.from_numpy, examples[index]) for index in indices.tolist()), strict=True)
        return (
            pad_sequence(list(inputs), batch_first=True, padding_value=self._encoder.end).long(),
            pad_sequence(list(targets), batch_first=True, padding_value=IGNORED).long(),
        )

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        inputs, targets = batch
        return _all_logits(model, inputs)[targets != IGNORED]

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        inputs, targets = batch
        return cross_entropy(_all_logits(model, inputs).flatten(0, 1), targets.flatten())

    def evaluate(self, model: nn.Module, batches: Iterable[tuple[Any, int]]) -> dict[str, float]:
        """Return the mean loss over all the predicted tokens, which leave out prompts, and the perplexity."""
        rows = max(1, _LOGITS_AT_ONCE // (self.tokens * self._vocabulary_size))
        has_own_loss = type(self).loss is not CausalLmTask.loss  # a subclass's mean is taken for one example at a time
        losses = []
        for batch, _ in batches:
            for inputs, targets in zip(*(each.split(1 if has_own_loss else rows) for each in batch), strict=True):
                learned = targets != IGNORED
                width = int(learned.nonzero()[:, 1].max()) + 1
                part = (inputs[:, :width], targets[:, :width])
                if has_own_loss:
                    count = int(learned.sum())
                    losses.append(mean_terms([float(self.loss(model, part)) * count], count))
                else:
                    losses.append(token_losses(self.logits(model, part), targets[learned], learned))
        loss = np.concatenate(losses)
        return scores_of({"mean/loss": loss, "exp_mean/perplexity": loss})

    def lora_targets(self, model: Any) -> list[str]:
        """Return the layers that get LoRA adapters: all linear ones but the output layer, which is often tied.

        Two layers of a state-space block, such as Mamba's, get none either. The block reads their weights without
        calling them, so an adapter would have no effect.
        """
        left = [model.get_output_embeddings()]
        for mixer in filter(lambda module: hasattr(module, "A_log"), model.modules()):
            left += [getattr(mixer, name, None) for name in ("out_proj", "dt_proj")]
        return [name for name, layer in model.named_modules() if lora.adapted_by_default(layer) and layer not in left]

    def predict(self, model: Any, source: Path, out: Path) -> Iterator[Path]:
        if not (prompts := list(text_lines(source, self.encoding))):
            raise UsageError(f"{source} holds no prompt. Write one on each line.", code="no-data")
        lines = [{"prompt": prompt, "text": self._continued(model, prompt, at)} for at, prompt in enumerate(prompts, 1)]
        yield write_json_lines(out / "texts.jsonl", lines)

    def export(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder)
        self._encoder.tokenizer.save_pretrained(folder)

    def published_base(self) -> str:
        return str(self._source)

    def _continued(self, model: Any, prompt: str, number: int) -> str:
        """Return the text that the model writes after a prompt. The prompt's `number` seeds any sampling."""
        encoder = self._encoder
        opening = torch.tensor([encoder.opening(prompt, answered=bool(self.prompt_column))], device=model.device)
        room = self._positions - opening.shape[1]
        if room < 1:
            raise UsageError(
                f"Prompt {number} fills all the {self._positions} tokens that the model reads. Shorten it.",
                code="prompt-too-long",
            )
        with seeded_globals("generate", number, device=model.device):
            tokens = model.generate(
                opening,
                attention_mask=torch.ones_like(opening),
                max_new_tokens=min(self.new_tokens, room),
                eos_token_id=encoder.end,
                pad_token_id=encoder.end,
                **({"do_sample": True, "temperature": self.temperature} if self.temperature else {"do_sample": False}),
            )
        return encoder.tokenizer.decode(tokens[0, opening.shape[1] :], skip_special_tokens=True)

    def _texts(self) -> list[Text]:
        if self.path is None:
            raise UsageError("The causal-lm task needs task.path. Point it at your texts.", code="missing-key")
        columns = {"user_column": self.user_column, "text_column": self.text_column}
        texts = list(
            read_texts(self.path, **columns, prompt_column=self.prompt_column, encoding=self.encoding, sheet=self.sheet)
        )
        if not (kept := [text for text in texts if text.text.strip()]):
            raise UsageError(f"{self.path} holds no text.", code="no-data")
        if len(kept) < len(texts):
            _warn_once(
                f"{len(texts) - len(kept)} of the {len(texts)} texts in {self.path} are empty, and are left out."
            )
        return kept

    def _is_for_test(self, text: Text) -> bool:
        """Return whether a text is in the test split.

        A hash of the text decides, so that copies share a split and no author's data affects another's split.
        """
        return derive_seed("test", text.prompt, text.text) / 2**63 < (self.test_share or 0)

    @property
    def _source(self) -> str | Path:
        return self.pretrained_path or self.pretrained

    @property
    def _loading_hints(self) -> dict[str, Any]:
        """The task key and the package extra that an error should name if the pretrained model can't be loaded."""
        return {"key": "task.pretrained_path" if self.pretrained_path else "task.pretrained", "extra": self.name}

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(from_pretrained("AutoTokenizer", self._source, **self._loading_hints), self.separator)

    @cached_property
    def _architecture(self) -> Any:
        return from_pretrained("AutoConfig", self._source, **self._loading_hints).get_text_config()

    @property
    def _positions(self) -> int:
        """The most tokens that the model reads at once, or a huge number for an architecture that has no limit."""
        most = getattr(self._architecture, "max_position_embeddings", None) or 0
        return most if most > 0 else 1 << 30

    @property
    def _vocabulary_size(self) -> int:
        return self._architecture.vocab_size


def _all_logits(model: nn.Module, inputs: Tensor) -> Tensor:
    return model(input_ids=inputs, use_cache=False).logits.float()


@torch.no_grad()
def _sees_ahead(model: nn.Module) -> bool:
    """Return whether a model's logits for a token depend on the next token, as BERT's do. It then isn't causal."""
    one, other = (_all_logits(model.eval(), torch.tensor([[1, second]]))[0, 0] for second in (2, 3))
    rounding = max(1e-4, 2 * torch.finfo(next(model.parameters()).dtype).eps)
    return bool((one - other).norm() > rounding * one.norm())


_warn_once = cache(logger.warning)
