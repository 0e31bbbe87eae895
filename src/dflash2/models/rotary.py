"""Rotary position embedding (RoPE), with Llama 3 and YaRN scaling."""

import math

import torch
from torch import Tensor

from dflash2.backends.base import Ops
from dflash2.models.spec import Llama3Scaling, ModelConfig, YarnScaling


class Rotary:
    def __init__(self, ops: Ops, config: ModelConfig) -> None:
        theta = config.rotary.theta
        scaling = config.rotary.scaling
        rotary_dim = int(config.head_dim * config.rotary.share)
        frequencies = 1 / theta ** (torch.arange(0, rotary_dim, 2) / rotary_dim)
        if config.rotary.divisors:
            frequencies = frequencies / torch.tensor(config.rotary.divisors)
        # Both scalings divide the low frequencies by their factor, keep the high ones, and interpolate in between.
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
    """How far each frequency is scaled: linear in its number of rotations over the original context."""
    turns = frequencies * scaling.original_positions / math.tau
    return (scaling.high_freq_factor - turns) / (scaling.high_freq_factor - scaling.low_freq_factor)


def _yarn_share(scaling: YarnScaling, theta: float, pairs: int) -> Tensor:
    """How far each frequency is scaled: linear in its index, from `beta_fast` rotations down to `beta_slow`."""
    first, last = (
        pairs * math.log(scaling.original_positions / (turns * math.tau), theta)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * pairs - 1)
    return (torch.arange(pairs) - first) / (last - first or 0.001)
