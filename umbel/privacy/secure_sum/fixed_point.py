"""Turning any query's named tensors into the integers of a secure sum, and the total back into tensors.

A real number under 2**96 (8e28) becomes three 64-bit integers, which hold it to within 2**-63 (1e-19). So a query needs
no scaling, even when it adds squares of counts in raw units. The integers add up exactly, and their total is rounded to
float64. A tensor of integers is added as it is, modulo 2**64.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from umbel.common.round import Integers, Summands
from umbel.privacy.secure_sum.masks import Block, Int64, Residues

LARGEST = 2.0**96  # below this, the integers of `MAX_SITES` sites add up without wrapping
_UNITS = (2.0**42, 2.0**-10, 2.0**-62)  # what 1 stands for in each of a real number's integers
_BASE = 2**52  # the ratio of each unit to the next


def blocks_for(summands: Summands) -> list[Block]:
    """Return how many integers, of how many bits, encode each named tensor in a secure sum."""
    blocks = []
    for each in summands.values():
        if isinstance(each, Integers):
            blocks.append(Block(len(each.values), each.bits))
        elif each.is_floating_point():
            blocks.append(Block(len(_UNITS) * each.numel() + 1, 64))
        else:
            blocks.append(Block(each.numel(), 64))
    return blocks


def to_residues(summands: Summands) -> Residues:
    """Return one site's input to the secure sum, before it is masked."""
    integers = [each.values if isinstance(each, Integers) else _integers(each) for each in summands.values()]
    return Residues(blocks_for(summands), [each.numpy() for each in integers])


def from_totals(summands: Summands, totals: Sequence[Int64]) -> dict[str, Tensor]:
    """Decode a secure sum's integer totals into tensors named and shaped like `summands`, with reals in float64.

    A tensor of real numbers is all NaN if some site had an entry in it that was not finite or was too large.
    """
    tensors = {}
    for (name, like), array in zip(summands.items(), totals, strict=True):
        total = torch.from_numpy(array)
        if isinstance(like, Integers):
            tensors[name] = total
        elif not like.is_floating_point():
            tensors[name] = total.view(like.shape)
        elif total[-1]:
            tensors[name] = torch.full(like.shape, math.nan, dtype=torch.float64)
        else:
            tensors[name] = _real_numbers(total[:-1].view(len(_UNITS), -1)).view(like.shape)
    return tensors


def _real_numbers(integers: Tensor) -> Tensor:
    """Decode fixed-point sums to float64. `integers` has three rows: each number's high, middle and low part."""
    rows = list(integers)
    for row in (2, 1):  # carry first, or rounding a large row to float64 would lose what is left after rows cancel
        carry = (rows[row] + _BASE // 2) // _BASE
        rows[row] = rows[row] - carry * _BASE
        rows[row - 1] = rows[row - 1] + carry
    high, middle, low = (row.double() * unit for row, unit in zip(rows, _UNITS, strict=True))
    return high + (middle + low)


def _integers(tensor: Tensor) -> Tensor:
    """Encode a tensor as integers for a secure sum: three for each real number, and then one out-of-range flag.

    A tensor of integers is only flattened.
    """
    rest = tensor.detach().reshape(-1).cpu()
    if not rest.is_floating_point():
        return rest
    fits = bool((rest.double().abs() < LARGEST).all())
    rest = rest.double() if fits else torch.zeros(len(rest), dtype=torch.float64)
    pieces = []
    for unit in _UNITS:
        piece = (rest / unit).round()
        rest = rest - piece * unit
        pieces.append(piece.long())
    return torch.cat([*pieces, torch.tensor([int(not fits)])])
