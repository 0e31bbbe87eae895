"""Rotary position embedding (RoPE), with Llama 3 and YaRN scaling: its settings in config.json, and its frequencies."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Self

import torch
from torch import Tensor

from dflash2.backends.base import Ops
from dflash2.errors import UnsupportedError
from dflash2.util.fields import Fields, is_kind, quoted


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    original_positions: int
    low_freq_factor: float
    high_freq_factor: float


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_positions: int
    beta_fast: float
    beta_slow: float
    truncate: bool
    attention_factor: float

    @property
    def has_usual_attention(self) -> bool:
        return self.attention_factor == _magnitude(self.factor)


@dataclass(frozen=True)
class RopeSpec:
    channels: int  # RoPE applies to so many leading channels of each head
    theta: float
    scaling: Llama3Scaling | YarnScaling | None = None
    divisors: tuple[float, ...] | None = None  # one for each frequency: GGUF's form of Llama 3 and linear scaling

    @classmethod
    def parse(cls, fields: Fields, head_dim: int, default_theta: float = 10_000, *, partial: float = 0) -> Self:
        """With `partial`, the family heeds `partial_rotary_factor`, and has that default for it."""
        positions = fields.positive("max_position_embeddings", int)
        if partial and "partial_rotary_factor" in fields.section("rope_parameters").values:
            # transformers also saves its default at the top level, and does not use that
            fields = Fields(fields.values | {"partial_rotary_factor": None}, fields.source)
        fields = fields.with_section("rope_scaling").with_section("rope_parameters")
        share = fields.positive("partial_rotary_factor", float, partial or 1)
        kind = fields.get("rope_type", str, fields.get("type", str, "default"))
        theta = fields.positive("rope_theta", float, default_theta)
        if kind in ("linear", "proportional") and share <= 1 and (share == 1 or kind == "proportional"):
            # A share of the whole head's frequencies rotates. The others stand still.
            rotating = [fields.positive("factor", float, 1)] * int(share * head_dim // 2)
            return cls(head_dim, theta, None, (*rotating, *[1e30] * (head_dim // 2 - len(rotating))))
        if share > 1 or (share < 1 and not partial):
            fields.fail("partial_rotary_factor", "is not implemented", UnsupportedError)
        if (channels := int(head_dim * share)) % 2 or channels < 2:
            fields.fail("partial_rotary_factor", "must leave an even number of channels for RoPE", UnsupportedError)
        divisors = fields.optional("frequency_divisors", list)
        if divisors and (kind != "default" or not all(is_kind(each, float) and each > 0 for each in divisors)):
            fields.fail("frequency_divisors", "must be numbers above zero, with no other RoPE scaling")
        if divisors and 2 * len(divisors) != channels:
            fields.fail("frequency_divisors", "must have one number for each RoPE frequency")
        if kind == "default":
            return cls(channels, theta, None, tuple(divisors) if divisors else None)
        if kind not in ("llama3", "yarn"):
            fields.fail(
                "rope_type",
                f"is {quoted(kind)}; only default, linear, llama3 and yarn are implemented",
                UnsupportedError,
            )
        original = fields.positive("original_max_position_embeddings", int, positions)
        factor = fields.positive("factor", float, positions / original)
        if kind == "llama3":
            low = fields.positive("low_freq_factor", float)
            high = fields.positive("high_freq_factor", float)
            return cls(channels, theta, Llama3Scaling(factor, original, low, high))

        if theta <= 1:  # YaRN takes logarithms to this base
            fields.fail("rope_theta", f"must be above 1, not {theta}")
        mscale = fields.get("mscale", float, 0)
        mscale_all_dim = fields.get("mscale_all_dim", float, 0)
        usual = _magnitude(factor)
        if mscale and mscale_all_dim:
            usual = _magnitude(factor, mscale) / _magnitude(factor, mscale_all_dim)
        scaling = YarnScaling(
            factor,
            original,
            beta_fast=fields.positive("beta_fast", float, 32),
            beta_slow=fields.positive("beta_slow", float, 1),
            truncate=fields.get("truncate", bool, True),
            attention_factor=fields.positive("attention_factor", float, usual),
        )
        return cls(channels, theta, scaling)

    def parameters(self) -> dict[str, Any]:
        """As the `rope_parameters` of a config.json."""
        if self.scaling is None:
            divisors = {"frequency_divisors": list(self.divisors)} if self.divisors else {}
            return {"rope_type": "default", "rope_theta": self.theta} | divisors
        values = asdict(self.scaling)
        values["original_max_position_embeddings"] = values.pop("original_positions")
        if isinstance(self.scaling, YarnScaling) and self.scaling.has_usual_attention:
            del values["attention_factor"]  # engines read this key differently, but agree on its default
        kind = "yarn" if isinstance(self.scaling, YarnScaling) else "llama3"
        return {"rope_type": kind, "rope_theta": self.theta} | values


def _magnitude(factor: float, weight: float = 1) -> float:
    """YaRN's scale on queries and keys."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


class Rotary:
    def __init__(self, ops: Ops, spec: RopeSpec) -> None:
        theta = spec.theta
        scaling = spec.scaling
        frequencies = 1 / theta ** (torch.arange(0, spec.channels, 2) / spec.channels)
        if spec.divisors:
            frequencies = frequencies / torch.tensor(spec.divisors)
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
