"""Turning off what Flower, Ray and Hugging Face do unasked: telemetry, update checks and downloads of code."""

import gc
import os
import sys

OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "USE_HUB_KERNELS": "NO",  # on a GPU, transformers would download compiled code and run it
}
# These modules read their variable once, when they are imported.
_READ_ON_IMPORT: dict[str, dict[str, object]] = {
    "datasets.config": {"HF_UPDATE_DOWNLOAD_COUNTS": False},
    "flwr.supercore.telemetry": {"FLWR_TELEMETRY_ENABLED": "0"},
    "huggingface_hub.constants": {"HF_HUB_DISABLE_TELEMETRY": True},
}


def stay_offline() -> None:
    """Stop the libraries' unasked connections, in this process and its children, whichever was imported first."""
    os.environ.update(OFFLINE)
    for name, constants in _READ_ON_IMPORT.items():
        if module := sys.modules.get(name):
            vars(module).update(constants)
    if modeling := sys.modules.get("transformers.modeling_utils"):
        _turn_off_hub_kernels(modeling.PreTrainedModel)


def _turn_off_hub_kernels(model_class: type) -> None:
    """Keep the `transformers` models that are loaded already from asking the Hub for kernels.

    Such a model would ask at its next `train()` or `eval()`, and raise an error on finding `USE_HUB_KERNELS=NO`. The
    public setter of `use_kernels` raises the same error.
    """
    for each in gc.get_objects():
        if issubclass(type(each), model_class):
            each._use_kernels = False
