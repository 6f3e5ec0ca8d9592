"""Classifiers from the federated learning literature, sized to the data."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from umbel.common.errors import UsageError
from umbel.common.model.memory import require_room

Name = Literal["mlp", "cnn", "convnet", "lenet5", "lenet5-unpadded", "vgg11", "resnet18", "resnet20", "regnet"]
Shape = tuple[int, int, int]


def build(name: Name, shape: Shape, classes: int, *, hidden: Sequence[int]) -> nn.Module:
    if name == "mlp":
        widths = [math.prod(shape), *hidden, classes]
        require_room(widths, key="task.hidden")
        return nn.Sequential(*_dense(widths))
    builders: dict[str, Callable[[Shape, int], Any]] = {
        "cnn": partial(_plain_cnn, stages=[[16], [32]], hidden=[128]),
        "convnet": partial(_plain_cnn, stages=[[128]] * 3, norm="group"),
        "lenet5": partial(_plain_cnn, stages=[[6], [16]], hidden=[120, 84], kernel=5),
        "lenet5-unpadded": _unpadded_lenet5,
        "vgg11": partial(_plain_cnn, stages=[[64], [128], [256] * 2, [512] * 2, [512] * 2], norm="batch"),
        "resnet18": _resnet18,
        "resnet20": _resnet20,
        "regnet": _regnet,
    }
    model = builders[name](shape, classes)
    return model.to(memory_format=torch.channels_last)  # on a CPU, convolution and pooling take about half as long


def _dense(widths: Sequence[int]) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return layers[:-1]


def _plain_cnn(
    shape: Shape, classes: int, *, stages: list[list[int]], hidden: Sequence[int] = (), kernel: int = 3, norm: str = ""
) -> nn.Module:
    """Build a CNN. Each of `stages` lists its convolutions' widths and ends in 2x2 pooling; dense layers follow."""
    channels, height, width = shape
    layers: list[nn.Module] = []
    for stage in stages:
        for outputs in stage:
            layers.append(nn.Conv2d(channels, outputs, kernel, padding="same"))
            if norm:
                layers.append(nn.BatchNorm2d(outputs) if norm == "batch" else nn.GroupNorm(8, outputs))
            layers.append(nn.ReLU())
            channels = outputs
        layers.insert(-1, nn.MaxPool2d(2, ceil_mode=True))  # before the ReLU: the same result, with less work
        height = -(-height // 2)
        width = -(-width // 2)
    if max(height, width) > 8:  # keeps the first dense layer small for large images
        height = min(height, 8)
        width = min(width, 8)
        layers.append(nn.AdaptiveAvgPool2d((height, width)))
    return nn.Sequential(*layers, *_dense([channels * height * width, *hidden, classes]))


def _unpadded_lenet5(shape: Shape, classes: int) -> nn.Module:
    """Build NIID-Bench's small CNN (Li et al. 2022), which has 44,426 weights for Fashion-MNIST."""
    height, width = (((side - 4) // 2 - 4) // 2 for side in shape[1:])
    if min(height, width) < 1:
        raise UsageError(
            "task.model: lenet5-unpadded needs images of at least 16 by 16. Take lenet5.", code="images-too-small"
        )
    stages = [(nn.Conv2d(*pair, 5), nn.ReLU(), nn.MaxPool2d(2)) for pair in ((shape[0], 6), (6, 16))]
    return nn.Sequential(*itertools.chain(*stages), *_dense([16 * height * width, 120, 84, classes]))


def _resnet18(shape: Shape, classes: int) -> nn.Module:
    from torchvision.models import resnet18

    model = resnet18(num_classes=classes)
    if max(shape[1:]) <= 64:  # ImageNet's stem would shrink a small image to nothing
        model.conv1 = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
    else:
        model.conv1 = nn.Conv2d(shape[0], 64, 7, stride=2, padding=3, bias=False)
    return model


def _resnet20(shape: Shape, classes: int) -> nn.Module:
    from torchvision.models.resnet import BasicBlock

    layers: list[nn.Module] = [nn.Conv2d(shape[0], 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    for inputs, outputs in itertools.pairwise([16] * 4 + [32] * 3 + [64] * 3):
        if inputs == outputs:
            layers.append(BasicBlock(inputs, outputs))
        else:
            shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride=2, bias=False), nn.BatchNorm2d(outputs))
            layers.append(BasicBlock(inputs, outputs, stride=2, downsample=shortcut))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), *_dense([64, classes]))


def _regnet(shape: Shape, classes: int) -> nn.Module:
    from torchvision.models import regnet_x_400mf

    model = regnet_x_400mf(num_classes=classes)
    model.stem[0] = nn.Conv2d(shape[0], 32, 3, stride=1 if max(shape[1:]) <= 64 else 2, padding=1, bias=False)
    return model
