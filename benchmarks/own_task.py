"""A task as a user would write it, on the data and the models that the rival simulators get."""

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import umbel
from benchmarks.rivals.models import MODELS


class OwnTask(umbel.Task):
    """A classifier that declares nothing which would make its training faster."""

    model: str = "mlp"

    def build_model(self) -> nn.Module:
        return MODELS[self.model]()

    def load(self, split: str) -> umbel.Data:
        tensors = load_file(str(self.path))
        return umbel.Data(TensorDataset(tensors["pixels"], tensors["labels"]))

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
