"""The hooks with which a task describes its model to personalisation, LoRA and the synthetic codecs."""

from collections.abc import Collection
from typing import Any, ClassVar

from torch import Tensor, nn

from umbel.common.codecs import SyntheticShape
from umbel.common.config.catalog import Plugin


class ModelHooks(Plugin):
    """Names the parts of a task's model that some methods treat specially, and describes its inputs and outputs.

    Attributes:
        continuous_inputs: Whether the model is a classifier of continuous inputs, as the codecs `3sfc` and `fedsynth`
            need. The task must then write `synthetic_shape`.
        float32_adapters: Whether LoRA adapters are float32 on a model of any dtype, even under `conventions = 1`.
            Under later conventions nothing that trains is held in half precision.
    """

    continuous_inputs: ClassVar[bool] = False
    float32_adapters: ClassVar[bool] = False

    def site_only(self, model: nn.Module) -> Collection[str]:
        """Return the names in the model's `state_dict` that each site trains for itself and never sends.

        Args:
            model: The model as it will train, with any LoRA adapters.
        """
        return ()

    def without_weight_decay(self, model: nn.Module) -> Collection[str]:
        """Return the names of the biases that `train.weight_decay` leaves alone, such as a regression's intercept.

        Args:
            model: The model as it will train, with any LoRA adapters.
        """
        return ()

    def keeps_batchnorm_statistics(self) -> bool:
        """Return whether BatchNorm trains with the statistics that the model was built with, except under FedBN."""
        return False

    def head(self, model: nn.Module) -> Collection[str]:
        """Return the names of the output modules, which `fedper`, `fedrep` and freeze-base adaptation personalise.

        By default that is the last module with a trainable parameter.

        Args:
            model: The model as it will train, with any LoRA adapters.
        """
        names = [name.rpartition(".")[0] for name, parameter in model.named_parameters() if parameter.requires_grad]
        return [names[-1].partition(".lora_")[0]]

    def logits(self, model: nn.Module, batch: Any) -> Tensor:
        """Return a row of class scores for each prediction in a batch. Distillation in `umbel adapt` needs them.

        Args:
            model: The model to run.
            batch: A training batch, on the model's device.
        """
        raise NotImplementedError

    def has_logits(self) -> bool:
        """Return whether the task implements `logits`, and so can be adapted by distillation."""
        return type(self).logits is not ModelHooks.logits

    def lora_targets(self, model: nn.Module) -> Collection[str]:
        """Return the name endings of the layers that get LoRA adapters unless `lora.targets` is set. Empty means all.

        Args:
            model: What `build_model` returned.
        """
        return ()

    def beside_lora(self, model: nn.Module) -> Collection[str]:
        """Return the modules and parameters that train in full beside the LoRA adapters, unless `lora.train` is set.

        Args:
            model: What `build_model` returned.
        """
        return ()

    def synthetic_shape(self) -> SyntheticShape | None:
        """Return the shape of one input and the number of classes, for codecs that send an update as made-up data."""
        return None
