"""Pad a drafter with zeros to the sizes that an engine needs. It computes what it did before."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from dflash2.speculation.drafter.config import DrafterConfig

_GPUS = 8  # sizes that divide over so many also divide over 2 and 4
_OUTPUTS = ("o_proj.", "down_proj.", "fc.")  # their rows are channels of the residual stream
_UNCHANGED = ("q_norm.", "k_norm.", "_codebook", "predecessor_projection.", "successor_projection.")


class Padded(NamedTuple):
    settings: dict[str, Any]  # the keys of config.json that change
    tensors: dict[str, Tensor]


def widened(config: DrafterConfig, tensors: Mapping[str, Tensor]) -> Padded:
    """With a residual stream as wide as the target's. The zeros lower its RMS, which the norms' weights make up for."""
    narrow, wide = config.backbone.hidden_size, config.target_width
    shrink = math.sqrt(narrow / wide)

    def widen(name: str, tensor: Tensor) -> Tensor:
        if any(part in name for part in _UNCHANGED):
            return tensor
        if any(part in name for part in _OUTPUTS):
            return pad(tensor, 0, wide)
        if name.endswith(".bias"):
            return tensor
        if name.endswith("norm.weight"):
            return pad(tensor.float() * shrink, 0, wide)
        if name.endswith("kernel_projection.weight"):  # it has rows for each group of channels
            assert config.convolution
            size = config.convolution.group_size
            tensor = pad(tensor.unflatten(0, (-1, narrow // size)), 1, wide // size).flatten(0, 1)
        return pad(tensor, -1, wide)

    settings = {"hidden_size": wide, "rms_norm_eps": config.backbone.final_norm.eps * shrink**2}
    return Padded(settings, {name: widen(name, tensor) for name, tensor in tensors.items()})


def can_widen(config: DrafterConfig) -> bool:
    group_size = config.convolution.group_size if config.convolution else 1
    return config.target_width >= config.backbone.hidden_size and config.target_width % group_size == 0


def divisible(config: DrafterConfig, tensors: Mapping[str, Tensor]) -> Padded:
    """With heads and an MLP that tensor parallelism can split. A toy with fewer heads than GPUs stays as it is."""
    attention = config.attention
    if attention.num_heads < _GPUS:
        return Padded({}, dict(tensors))
    kv_heads, group = attention.num_kv_heads, attention.num_heads // attention.num_kv_heads
    _, new_kv, new_group = min(
        (more_kv * more_group, more_kv, more_group)
        for more_kv, more_group in product(range(kv_heads, kv_heads + _GPUS), range(group, group + _GPUS))
        if more_kv * more_group % _GPUS == 0 and (more_kv % _GPUS == 0 or _GPUS % more_kv == 0)
    )
    mlp_size = _GPUS * math.ceil(config.mlp_size / _GPUS)

    def with_heads(tensor: Tensor, axis: int, old_group: int, group: int) -> Tensor:
        by_head = tensor.unflatten(axis, (kv_heads, old_group, -1))
        return pad(pad(by_head, axis, new_kv), axis + 1, group).flatten(axis, axis + 2)

    def split(name: str, tensor: Tensor) -> Tensor:
        if ".q_proj." in name or name.endswith(".o_proj.weight"):
            return with_heads(tensor, int(".o_proj." in name), group, new_group)
        if ".k_proj." in name or ".v_proj." in name:
            return with_heads(tensor, 0, 1, 1)
        return pad(tensor, int(".down_proj." in name), mlp_size) if ".mlp." in name else tensor

    settings = {"num_attention_heads": new_kv * new_group, "num_key_value_heads": new_kv, "intermediate_size": mlp_size}
    return Padded(settings, {name: split(name, tensor) for name, tensor in tensors.items()})


def pad(tensor: Tensor, axis: int, size: int) -> Tensor:
    later_axes = tensor.ndim - 1 - axis % tensor.ndim
    return F.pad(tensor, (0, 0) * later_axes + (0, size - tensor.shape[axis])) if size != tensor.shape[axis] else tensor
