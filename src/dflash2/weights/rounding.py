"""Quantising float weights at load, by rounding each to the nearest level."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.weights.formats import Format
from dflash2.weights.matrix import QuantisedMatrix, QuantisedRows


def quantise(weight: Tensor, format: Format) -> QuantisedMatrix:
    """[outputs, inputs] in a `symmetric` or `affine` format. Rows are rounded as they are read."""
    if format.table or format.group_size or format.offsets == "zero points":
        raise ValueError(f"Weights can be read as {format.kernel}, but not rounded to it")
    outputs, inputs = weight.shape
    return QuantisedMatrix(format, (outputs, inputs), lambda start, stop: _round(weight[start:stop], format))


def _round(rows: Tensor, format: Format) -> QuantisedRows:
    inputs = rows.shape[1]
    blocks = F.pad(rows.float(), (0, -inputs % format.block_size)).unflatten(1, (-1, format.block_size))
    if format.offsets:
        lowest = 0
        highest = 2**format.bits - 1
        offsets = blocks.amin(-1).to(format.scale_dtype)
        blocks = blocks - offsets[..., None]
    else:
        lowest = 1 - format.zero
        highest = format.zero - 1
        offsets = None
    scales = (blocks.abs().amax(-1) / highest).to(format.scale_dtype)
    levels = (blocks / scales[..., None]).nan_to_num(0).round().clamp(lowest, highest)
    return QuantisedRows((levels + format.zero).to(torch.uint8).flatten(1)[:, :inputs], scales, offsets)
