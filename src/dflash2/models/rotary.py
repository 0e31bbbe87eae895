"""Rotary position embedding, with Llama 3 and YaRN scaling."""

import math

import torch
from torch import Tensor

from dflash2.backends.base import Ops
from dflash2.config.model import Llama3Scaling, ModelConfig, YarnScaling


class Rotary:
    def __init__(self, ops: Ops, config: ModelConfig) -> None:
        theta, scaling = config.rotary.theta, config.rotary.scaling
        turned = int(config.head_dim * config.rotary.share)
        frequencies = 1 / theta ** (torch.arange(0, turned, 2) / turned)
        # Both scalings slow the long waves by their factor, leave the short ones, and blend between.
        if scaling is not None:
            if isinstance(scaling, Llama3Scaling):
                slowed = _llama3_share(scaling, frequencies)
            else:
                slowed = _yarn_share(scaling, theta, len(frequencies))
            frequencies = torch.lerp(frequencies, frequencies / scaling.factor, slowed.clamp(0, 1))
        self._ops = ops
        self._frequencies = frequencies.to(ops.device)
        self._scale = scaling.attention_factor if isinstance(scaling, YarnScaling) else 1.0

    def __call__(self, positions: Tensor) -> Tensor:
        return self._ops.rotation(positions, self._frequencies, self._scale)


def _llama3_share(scaling: Llama3Scaling, frequencies: Tensor) -> Tensor:
    """The blend is linear in the turns that a wave makes over the original context."""
    turns = frequencies * scaling.original_positions / math.tau
    return (scaling.high_freq_factor - turns) / (scaling.high_freq_factor - scaling.low_freq_factor)


def _yarn_share(scaling: YarnScaling, theta: float, pairs: int) -> Tensor:
    """The blend is linear in the pair's index, from `beta_fast` turns down to `beta_slow`."""
    first, last = (
        pairs * math.log(scaling.original_positions / (turns * math.tau), theta)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return (torch.arange(pairs) - first) / (last - first or 0.001)
