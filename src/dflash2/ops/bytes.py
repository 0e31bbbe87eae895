"""Weights rounded to bytes, in the layout of our int8 kernel (csrc/kernels/bytes.h)."""

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 32  # inputs that share a scale
QUANTISED_GROUP_BYTES = GROUP + 8  # of activations

_QUAD = 4
_PANELS_AT_ONCE = 32  # so that a large matrix is never held whole in float32


def packed_shape(outputs: int, inputs: int, panel_width: int) -> tuple[int, int, int]:
    """[panels, groups, bytes]. Each output has a byte for each input of a group, and two for their scale."""
    return -(-outputs // panel_width), -(-inputs // GROUP), panel_width * (GROUP + 2)


def pack_bytes(weight: Tensor, packed: Tensor) -> Tensor:
    """Fill `packed` from [outputs, inputs]."""
    groups, width = packed.shape[1], packed.shape[2] // (GROUP + 2)
    for rows, panels in zip(weight.split(_PANELS_AT_ONCE * width), packed.split(_PANELS_AT_ONCE), strict=True):
        padded = F.pad(rows.float(), (0, groups * GROUP - rows.shape[1], 0, len(panels) * width - len(rows)))
        values = padded.view(len(panels), width, groups, GROUP)
        scales = (values.abs().amax(-1, keepdim=True) / 127).half()
        steps = (values / scales).nan_to_num(0).round().clamp(-127, 127) + 128
        panels[..., : GROUP * width] = steps.unflatten(-1, (-1, _QUAD)).permute(0, 2, 3, 1, 4).flatten(2)
        panels[..., GROUP * width :] = scales[..., 0].mT.contiguous().view(torch.uint8)
    return packed
