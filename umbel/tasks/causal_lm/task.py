"""The `causal-lm` task: fine-tuning a pretrained language model to predict the next token."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from umbel.common.errors import UsageError
from umbel.data.tables.lines import write_json_lines
from umbel.metrics.scores import scores_of, token_losses
from umbel.metrics.terms import mean_terms
from umbel.tasks import lora
from umbel.tasks.causal_lm.conversations import (
    USUAL_COLUMN,
    Conversation,
    read_requests,
)
from umbel.tasks.causal_lm.data import Batch, CausalLmData
from umbel.tasks.causal_lm.generation import continuation
from umbel.tasks.causal_lm.windows import IGNORED
from umbel.tasks.pretrained import pretrained_model

_LOGITS_AT_ONCE = 1 << 25


class CausalLmTask(CausalLmData):
    """Fine-tune any `AutoModelForCausalLM`. An example is a conversation, or a window of one author's tokens."""

    name: ClassVar[str] = "causal-lm"
    headline: ClassVar[str] = "perplexity"
    float32_adapters: ClassVar[bool] = True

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
        column = self.messages_column or USUAL_COLUMN
        if not (requests := read_requests(source, messages_column=column, encoding=self.encoding)):
            raise UsageError(f"{source} holds no prompt. Write one on each line.", code="no-data")
        lines = [self._answer(model, request, number) for number, request in enumerate(requests, 1)]
        yield write_json_lines(out / "texts.jsonl", lines)

    def export(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder)
        self.export_tokenizer(model, folder)

    def export_tokenizer(self, model: nn.Module, folder: Path) -> None:
        self._load_tokenizer().save_pretrained(folder)

    def published_base(self) -> str:
        return str(self._source)

    def _answer(self, model: Any, request: str | Conversation, number: int) -> dict[str, Any]:
        """Return a line of `umbel predict`: the request, and what the model writes. `number` seeds any sampling."""
        line: dict[str, Any]
        if isinstance(request, Conversation):
            line, opening = {"messages": request.messages}, self._template.prompt(request)
        else:
            line, opening = {"prompt": request}, self._encoder.opening(request, answered=self._learns_answers)
        if not opening:
            raise UsageError(f"Prompt {number} is empty, and the model has no start token. Remove it.", code="no-data")
        if len(opening) >= self._positions:
            raise UsageError(
                f"Prompt {number} fills all the {self._positions} tokens that the model reads. Shorten it.",
                code="prompt-too-long",
            )
        self._require_embeddings(opening)
        most = min(self.new_tokens, self._positions - len(opening))
        text = continuation(
            model, self._encoder.tokenizer, opening, most=most, temperature=self.temperature, seed=number
        )
        return line | {"text": text}


def _all_logits(model: nn.Module, inputs: Tensor) -> Tensor:
    return model(input_ids=inputs, use_cache=False).logits.float()


@torch.no_grad()
def _sees_ahead(model: nn.Module) -> bool:
    """Return whether a model's logits for a token depend on the next token, as BERT's do. It then isn't causal."""
    one, other = (_all_logits(model.eval(), torch.tensor([[1, second]]))[0, 0] for second in (2, 3))
    rounding = max(1e-4, 2 * torch.finfo(next(model.parameters()).dtype).eps)
    return bool((one - other).norm() > rounding * one.norm())
