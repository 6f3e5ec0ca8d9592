"""Viewing a convolution as a linear layer on image patches, which gives each example's gradient of its weight."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

Size = int | Sequence[int]


class Convolution(NamedTuple):
    """A call of `F.conv2d` on a batch, with no groups or dilation, and the same padding at both ends."""

    inputs: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: list[int]
    padding: list[int]

    def patches(self, images: Tensor) -> Tensor:
        """Return the patches that the kernel sees, indexed by image, output row and column, row, column and channel."""
        height, width = self.weight.shape[2:]
        rows, columns = self.padding
        padded = nn.functional.pad(images.movedim(1, -1), (0, 0, columns, columns, rows, rows))
        return padded.unfold(1, height, self.stride[0]).unfold(2, width, self.stride[1]).movedim(3, -1)


def plain_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Convolution | None:
    """Parse the arguments of `F.conv2d`, or return None if the call can't be treated as a linear layer on patches."""
    kernel = weight.shape[2:]
    if groups != 1 or _pair(dilation) != [1, 1] or input.ndim != 4:
        return None
    if padding == "same" and not all(side % 2 for side in kernel):
        return None
    if isinstance(padding, str):
        padding = [side // 2 if padding == "same" else 0 for side in kernel]
    return Convolution(input, weight, bias, _pair(stride), _pair(padding))


def _pair(size: Size) -> list[int]:
    return [size, size] if isinstance(size, int) else [size[0], size[-1]]
