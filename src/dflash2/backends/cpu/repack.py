"""Matrices as panels of outputs, in the order in which our kernels read them (csrc/kernels.h)."""

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 32  # inputs that share a scale
QUANTISED_GROUP_BYTES = GROUP + 8  # of activations

_QUAD = 4
_PANELS_AT_ONCE = 32  # so that a large matrix is never held whole in float32


def byte_shape(outputs: int, inputs: int, panel_width: int) -> tuple[int, int, int]:
    """[panels, groups, bytes]. Each output has a byte for each input of a group, and two for their scale."""
    return -(-outputs // panel_width), -(-inputs // GROUP), panel_width * (GROUP + 2)


def pack(weight: Tensor, panels: Tensor) -> Tensor:
    """Fill `panels` from [outputs, inputs]. They are [panels, inputs, panel width], or bytes of `byte_shape`."""
    if panels.dtype == torch.uint8:
        return _pack_bytes(weight, panels)
    _, inputs, width = panels.shape
    whole, rest = divmod(len(weight), width)
    panels[:whole] = weight[: whole * width].reshape(whole, width, inputs).mT
    panels[whole:, :, :rest] = weight[whole * width :].T
    return panels


def _pack_bytes(weight: Tensor, packed: Tensor) -> Tensor:
    groups, width = packed.shape[1], packed.shape[2] // (GROUP + 2)
    for rows, panels in zip(weight.split(_PANELS_AT_ONCE * width), packed.split(_PANELS_AT_ONCE), strict=True):
        padded = F.pad(rows.float(), (0, groups * GROUP - rows.shape[1], 0, len(panels) * width - len(rows)))
        values = padded.view(len(panels), width, groups, GROUP)
        scales = (values.abs().amax(-1, keepdim=True) / 127).half()
        steps = (values / scales).nan_to_num(0).round().clamp(-127, 127) + 128
        panels[..., : GROUP * width] = steps.unflatten(-1, (-1, _QUAD)).permute(0, 2, 3, 1, 4).flatten(2)
        panels[..., GROUP * width :] = scales[..., 0].mT.contiguous().view(torch.uint8)
    return packed
