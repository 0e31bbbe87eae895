"""The architecture of a decoder, from its config.json. A drafter's layers are described in the same way."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

from dflash2.errors import UnsupportedError
from dflash2.models.families.base import Family, NormKind, family_of
from dflash2.models.families.layers import LayerSpec, Visibility, expert_count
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
class RotaryConfig:
    theta: float
    scaling: Llama3Scaling | YarnScaling | None = None
    share: float = 1  # `partial_rotary_factor`: RoPE applies to this leading fraction of each head
    divisors: tuple[float, ...] | None = None  # one for each frequency: GGUF's form of Llama 3 and linear scaling

    @classmethod
    def parse(cls, fields: Fields, *, partial: bool = False) -> Self:
        positions = fields.positive("max_position_embeddings", int)
        if partial and "partial_rotary_factor" in fields.section("rope_parameters").values:
            # transformers also saves its default at the top level, and does not use that
            fields = Fields(fields.values | {"partial_rotary_factor": None}, fields.source)
        fields = fields.with_section("rope_scaling").with_section("rope_parameters")
        share = fields.positive("partial_rotary_factor", float, 0.25 if partial else 1)
        if share > 1 or (share < 1 and not partial):
            fields.fail("partial_rotary_factor", "is not implemented", UnsupportedError)
        theta = fields.positive("rope_theta", float, 10_000)
        kind = fields.get("rope_type", str, fields.get("type", str, "default"))
        divisors = fields.optional("frequency_divisors", list)
        if divisors and (kind != "default" or not all(is_kind(each, float) and each > 0 for each in divisors)):
            fields.fail("frequency_divisors", "must be numbers above zero, with no other RoPE scaling")
        if kind == "default":
            return cls(theta, None, share, tuple(divisors) if divisors else None)
        if kind not in ("llama3", "yarn"):
            fields.fail(
                "rope_type", f"is {quoted(kind)}; only default, llama3 and yarn are implemented", UnsupportedError
            )
        original = fields.positive("original_max_position_embeddings", int, positions)
        factor = fields.positive("factor", float, positions / original)
        if kind == "llama3":
            low = fields.positive("low_freq_factor", float)
            high = fields.positive("high_freq_factor", float)
            return cls(theta, Llama3Scaling(factor, original, low, high), share)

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
        return cls(theta, scaling, share)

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


@dataclass(frozen=True)
class RecurrentConfig:
    """A hybrid's Gated DeltaNet layers."""

    layers: tuple[int, ...]  # their indices among all layers
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel_size: int

    @classmethod
    def parse(cls, fields: Fields, layers: Sequence[LayerSpec]) -> Self | None:
        indices = tuple(index for index, layer in enumerate(layers) if layer.mixer == "gated_delta")
        if not indices:
            return None
        config = cls(
            layers=indices,
            key_heads=fields.positive("linear_num_key_heads", int, 16),
            value_heads=fields.positive("linear_num_value_heads", int, 32),
            key_dim=fields.positive("linear_key_head_dim", int, 128),
            value_dim=fields.positive("linear_value_head_dim", int, 128),
            kernel_size=fields.positive("linear_conv_kernel_dim", int, 4),
        )
        if config.value_heads % config.key_heads:
            fields.fail("linear_num_key_heads", f"must divide the {config.value_heads} value heads")
        return config

    @property
    def channels(self) -> int:
        """The width of the short convolution, which covers queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class ExpertsConfig:
    """A mixture of experts (MoE), which takes the place of a layer's MLP."""

    count: int
    active: int  # the experts that each token is routed to
    intermediate_size: int
    renormalise: bool  # `norm_topk_prob`: the weights of a token's experts sum to one
    shared_size: int | None = None  # the intermediate size of an expert that every token uses, behind a sigmoid gate

    @classmethod
    def parse(cls, fields: Fields, *, shared: bool) -> Self:
        count = expert_count(fields)
        active = fields.positive("num_experts_per_tok", int, 8)
        if active > count:
            fields.fail("num_experts_per_tok", f"is {active}, more than the {count} experts")
        return cls(
            count,
            active,
            intermediate_size=fields.positive("moe_intermediate_size", int),
            renormalise=fields.get("norm_topk_prob", bool, False),
            shared_size=fields.positive("shared_expert_intermediate_size", int, 512) if shared else None,
        )


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int  # of an MLP; 0 if every layer has experts
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int
    rotary: RotaryConfig
    layers: tuple[LayerSpec, ...]
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    query_scale: float | None = None  # if the QK norms have no weights: a factor on the normed queries
    attention_gate: str | None = None  # `Family` explains these three
    centred_norms: tuple[NormKind, ...] = ()
    normed_embedding: bool = False
    logit_scale: float = 1
    logit_cap: float | None = None
    recurrent: RecurrentConfig | None = None
    experts: ExpertsConfig | None = None

    @property
    def depth(self) -> int:
        return len(self.layers)

    @cached_property
    def attention_layers(self) -> tuple[Visibility, ...]:
        """The masks of the layers that have a KV cache."""
        return tuple(Visibility(layer.causal, layer.window) for layer in self.layers if layer.mixer == "attention")

    @classmethod
    def parse(cls, fields: Fields) -> Self:
        """Read the config.json of any family in `FAMILIES`."""
        family = family_of(fields)
        stated = fields.text_model() if family.multimodal else fields
        fields = Fields({**family.defaults, **stated.values, **family.fixed}, fields.source)
        if (activation := fields.get(family.activation_key, str, "silu")) != "silu":
            fields.fail(family.activation_key, f"is {activation!r}; only silu is implemented", UnsupportedError)

        hidden_size = fields.positive("hidden_size", int)
        heads = fields.positive("num_attention_heads", int)
        kv_heads = fields.positive("num_key_value_heads", int, heads)
        if heads % kv_heads:
            fields.fail("num_key_value_heads", f"is {kv_heads}, and must divide the {heads} attention heads")
        head_dim = fields.positive("head_dim", int, hidden_size // heads)
        if head_dim % 2:
            fields.fail("head_dim", f"must be even, not {head_dim}")

        rotary = _rotary(fields, family, head_dim)
        positions = fields.positive("max_position_embeddings", int)
        if isinstance(rotary.scaling, YarnScaling):
            positions = max(positions, int(rotary.scaling.factor * rotary.scaling.original_positions))
        layers = tuple(family.layer_specs(fields))
        feed_forwards = {layer.feed_forward for layer in layers}
        attention_bias = fields.get("attention_bias", bool, False)
        return cls(
            vocab_size=fields.positive("vocab_size", int),
            hidden_size=hidden_size,
            intermediate_size=fields.positive("intermediate_size", int) if "mlp" in feed_forwards else 0,
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=head_dim,
            norm_eps=fields.positive("rms_norm_eps", float, 1e-6),
            max_positions=positions,
            rotary=rotary,
            layers=layers,
            qk_norm=family.qk_norm is not None,
            qkv_bias=attention_bias or family.qkv_bias,
            output_bias=attention_bias,
            mlp_bias=family.mlp_bias and fields.get("mlp_bias", bool, False),
            query_scale=fields.positive("qk_scale_factor", float) if family.qk_norm == "weightless" else None,
            attention_gate=family.attention_gate,
            centred_norms=family.centred_norms,
            normed_embedding=family.normed_embedding,
            logit_scale=fields.positive("output_multiplier", float) if family.capped_logits else 1,
            logit_cap=fields.positive("final_logit_softcapping", float) if family.capped_logits else None,
            recurrent=RecurrentConfig.parse(fields, layers),
            experts=ExpertsConfig.parse(fields, shared=family.shared_expert) if "experts" in feed_forwards else None,
        )


def _rotary(fields: Fields, family: Family, head_dim: int) -> RotaryConfig:
    rotary = RotaryConfig.parse(fields, partial=family.partial_rope)
    channels = int(head_dim * rotary.share)
    if channels % 2 or channels < 2:
        fields.fail("partial_rotary_factor", "must leave an even number of channels for RoPE", UnsupportedError)
    if rotary.divisors and 2 * len(rotary.divisors) != channels:
        fields.fail("frequency_divisors", "must have one number for each RoPE frequency")
    return rotary


def _magnitude(factor: float, weight: float = 1) -> float:
    """YaRN's scale on queries and keys."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))
