"""Choosing the layers of a model that get LoRA adapters."""

from collections.abc import Collection

from torch import nn

from umbel.common.config.schema import LoraConfig
from umbel.common.config.settings import suggest
from umbel.common.errors import UsageError

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
ADAPTABLE = (nn.Linear, *CONVOLUTIONS, nn.Embedding, nn.MultiheadAttention)


def adapted_by_default(module: nn.Module) -> bool:
    """Return whether `module` is a plain linear layer or 2D convolution. Stored runs depend on this exact rule."""
    if type(module) is nn.Conv2d:
        return module.groups == 1
    return type(module) is nn.Linear or type(module).__name__ == "Conv1D"  # GPT-2's linear layer


def choose_layers(model: nn.Module, endings: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the names of the layers that get LoRA adapters, and of adaptable layers that are passed over.

    A name ending selects the plain linear layers and 2D convolutions that it matches. It selects other kinds, such as
    embeddings, only if it matches no plain layer. With no endings, every plain layer is chosen.
    """
    modules = dict(model.named_modules())
    # Attention reads this layer's weight and never calls it. An adapter on the attention covers both.
    uncalled = [module.out_proj for module in modules.values() if isinstance(module, nn.MultiheadAttention)]
    usual = [name for name, module in modules.items() if adapted_by_default(module)]
    others = [
        name
        for name, module in modules.items()
        if name and isinstance(module, ADAPTABLE) and not adapted_by_default(module) and module not in uncalled
    ]
    if not endings:
        others = [name for name in others if not isinstance(modules[name], nn.Embedding)]
        if not any(usual or others):
            raise UsageError(
                "lora.rank: the model holds no linear or convolutional layer to adapt.", code="nothing-to-adapt"
            )
        return (usual, others) if usual else (others, [])
    chosen: dict[str, None] = {}
    for ending in endings:
        matches = _ending_in(usual, ending) or _ending_in(others, ending)
        if not matches and (unsuited := _ending_in(modules, ending)):
            raise UsageError(
                f"lora.targets: {unsuited[0]} is a {type(modules[unsuited[0]]).__name__}, which takes no adapter. "
                "Name a linear, convolutional, embedding or whole attention layer, or list it in lora.train.",
                code="layer-takes-no-adapter",
            )
        chosen |= dict.fromkeys(matches or matching([*usual, *others], [ending], "lora.targets"))
    return list(chosen), [name for ending in endings for name in _ending_in(others, ending) if name not in chosen]


def require_suited(name: str, layer: nn.Module, config: LoraConfig) -> None:
    """Refuse LoRA settings that this kind of layer can't take, such as DoRA on an attention layer."""
    attention = isinstance(layer, nn.MultiheadAttention)
    groups = layer.groups if isinstance(layer, CONVOLUTIONS) else 1
    problems = {
        "lora.adapters above 1": config.adapters > 1 and (attention or isinstance(layer, nn.Embedding) or groups > 1),
        "lora.dora": config.dora and (attention or groups > 1),
        "lora.ranks": config.ranks and groups > 1,
        "lora.dropout": config.dropout and attention,
        f"a rank that its {groups} groups don't divide": (config.rank or 0) % groups,
        "an adapter with keys or values of another width": attention and layer.in_proj_weight is None,
    }
    for problem, applies in problems.items():
        if applies:
            raise UsageError(
                f"{name} is a {type(layer).__name__}, which can't take {problem}. Check lora.targets.",
                code="layer-unsuited-to-lora",
            )


def matching(names: Collection[str], endings: Collection[str], key: str) -> list[str]:
    """Return the dotted names that end in one of `endings`. An ending without a match is an error in setting `key`."""
    found: dict[str, None] = {}
    for ending in endings:
        if not (matches := _ending_in(names, ending)):
            last_parts = {name.rpartition(".")[2] for name in names if name}
            raise UsageError(
                f"{key}: the model has no such part as {ending!r}. {suggest(ending, last_parts)}",
                code="unknown-model-part",
            )
        found |= dict.fromkeys(matches)
    return list(found)


def _ending_in(names: Collection[str], ending: str) -> list[str]:
    return [name for name in names if f".{name}".endswith(f".{ending}")]
