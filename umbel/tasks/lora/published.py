"""Finding out whether a published model can be the base of an exported adapter, and what the adapter must then hold."""

import copy
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from umbel.common.errors import UsageError
from umbel.tasks.lora.adapters import adapted_layers, is_adapter
from umbel.tasks.pretrained import from_pretrained, source_of

# peft looks in a classifier's adapter for the modules whose names end in these.
_HEADS = ("classifier", "score")
_CLASSIFIERS = {"ForSequenceClassification": "SEQ_CLS", "ForTokenClassification": "TOKEN_CLS"}
# Whoever loads an adapter sets these, as for any adapter from peft, or they change no prediction.
_FREE_SETTINGS = ("label", "drop", "problem_type", "token_id", "dtype", "use_cache", "architectures", "_name_or_path")


class Base(NamedTuple):
    """The model that an exported adapter is loaded onto.

    Attributes:
        source: Its name on the hub, or its folder.
        replaced: The modules that the adapter holds whole, which peft calls `modules_to_save`.
        task_type: peft's name for the kind of classifier, if the adapter holds its head.
    """

    source: str
    replaced: Collection[str] = ()
    task_type: str | None = None


def base_of(model: Any, *, otherwise: Path) -> Base:
    """Return the published model that `model` was loaded from, if an adapter on it can give exactly `model`.

    That isn't so if the task has changed frozen weights or settings, or if peft can't replace a module that trained.
    The base is then the export's own copy, in the folder `otherwise`.
    """
    source = source_of(model)
    if not source or not type(model).__module__.startswith("transformers."):
        return Base(str(otherwise))
    trained = {
        name.rpartition(".")[0]
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter.requires_grad and not is_adapter(name)
    }
    task_type = next((kind for ending, kind in _CLASSIFIERS.items() if type(model).__name__.endswith(ending)), None)
    replaced = _replaceable(model, [*trained, *_HEADS]) if task_type else None
    if replaced is None:
        task_type, replaced = None, _replaceable(model, trained)
    if replaced is not None and _is_unchanged(model, source, replaced):
        return Base(str(source), replaced, task_type)
    return Base(str(otherwise), replaced, task_type) if replaced and task_type else Base(str(otherwise))


def _replaceable(model: nn.Module, endings: Collection[str]) -> list[str] | None:
    """Return the outermost modules whose names end in one of `endings`, or None if peft can't replace them all."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False) if name.endswith(tuple(endings))]
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    for name in names:
        module = model.get_submodule(name)
        is_tied = any(uses[id(parameter)] > 1 for parameter in module.parameters())
        is_container = isinstance(module, nn.ModuleDict | nn.ModuleList | nn.ParameterDict | nn.ParameterList)
        if not name or ".base_layer" in name or adapted_layers(module) or is_tied or is_container:
            return None
    return [name for name in names if not _is_within(name, names)]


def _is_unchanged(model: Any, source: str | Path, replaced: Collection[str]) -> bool:
    """Return whether the model has the published settings, and the published weights outside the `replaced` modules."""
    where = {"key": "The base model", "extra": "lora"}
    try:
        settings = from_pretrained("AutoConfig", source, **where).to_dict()
        changed = [key for key, value in model.config.to_dict().items() if settings.get(key) != value]
        if not all(any(part in key for part in _FREE_SETTINGS) for key in changed):
            return False
        options = {"config": copy.deepcopy(model.config), "ignore_mismatched_sizes": True, "dtype": "auto"}
        published = from_pretrained(type(model).__name__, source, **where, **options).state_dict()
    except UsageError:
        return False
    own = {name.replace(".base_layer", ""): each for name, each in model.state_dict().items() if not is_adapter(name)}
    return own.keys() == published.keys() and all(
        _is_within(name, replaced) or torch.equal(tensor, published[name].to(tensor.dtype))
        for name, tensor in own.items()
    )


def _is_within(name: str, modules: Collection[str]) -> bool:
    return name.startswith(tuple(f"{module}." for module in modules))
