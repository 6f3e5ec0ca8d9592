"""Pretrained models, from a folder or from Hugging Face's hub."""

from pathlib import Path
from typing import Any

from umbel.common.config.extras import require
from umbel.common.errors import UsageError


def from_pretrained(kind: str, source: str | Path, *, key: str, extra: str, **options: Any) -> Any:
    """Load `source` with the `transformers` class named `kind`. A local copy is taken without asking the hub."""
    transformers = require("transformers", extra=extra)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    if isinstance(source, Path) and not source.is_dir():
        raise UsageError(
            f"{key}: {source} is not a folder. Point it at one that `save_pretrained` wrote.", code="not-a-folder"
        )
    load = getattr(transformers, kind).from_pretrained
    local: dict[str, Any] = {"local_files_only": True}
    if kind.startswith("AutoModel"):  # which would otherwise ask the hub whether the name is an adapter's
        local["adapter_kwargs"] = dict(local)
    try:
        try:
            return load(source, **local, trust_remote_code=False, **options)
        except OSError:
            return load(source, trust_remote_code=False, **options)
    except Exception as error:  # the hub's client and each format have errors of their own
        reason = (str(error).splitlines() or [repr(error)])[0]
        raise UsageError(
            f"{key}: {source} can't be loaded ({reason}). Check the name, or give a folder.", code="unreadable-file"
        ) from None


def pretrained_model(
    kind: str, source: str | Path, *, key: str, extra: str, dtype: str = "float32", **options: Any
) -> Any:
    """Load a pretrained `transformers` model from safetensors, and refuse it if a weight is missing.

    Only the pooler's weights may be missing. Errors name the setting `key`, or the package `extra` to install.
    """
    model, report = from_pretrained(
        kind, source, key=key, extra=extra, dtype=dtype, use_safetensors=True, output_loading_info=True, **options
    )
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise UsageError(f"{key}: {source} is another kind of model, for it has no {missing[0]}.", code="wrong-model")
    return model


def is_from_transformers(model: object) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def source_of(model: object) -> str | Path:
    """Return the folder or the name on the hub that a `transformers` model was loaded from, or "" if it has none."""
    name = str(getattr(model, "name_or_path", "")) if is_from_transformers(model) else ""
    return Path(name).resolve() if name and Path(name).is_dir() else name


def tokenizer_of(model: Any) -> Any:
    """Return the tokenizer that was published with a `transformers` model of text, or None if there is none."""
    if not (source := source_of(model)) or model.main_input_name != "input_ids":
        return None
    try:
        tokenizer = from_pretrained("AutoTokenizer", source, key="The model's tokenizer", extra="lora")
    except UsageError:
        return None
    # For a folder with no tokenizer, transformers makes one that has only the special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.added_tokens_decoder) + 1 else None
