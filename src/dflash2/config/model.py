"""The architecture of a decoder, from its config.json. A drafter's layers are described in the same way."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Self

from dflash2.config.fields import Fields, is_kind, quoted
from dflash2.errors import UnsupportedError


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
class Visibility:
    """A layer's attention mask: whether it is causal, and its sliding window, in positions."""

    causal: bool = True
    window: int | None = None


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
    def parse(cls, fields: Fields) -> Self | None:
        count = fields.positive("num_hidden_layers", int)
        interval = fields.positive("full_attention_interval", int, 4)
        usual = ["linear_attention" if layer % interval else "full_attention" for layer in range(1, count + 1)]
        kinds = _layer_types(fields, "linear_attention") or usual
        if "full_attention" not in kinds:
            fields.fail("layer_types", "has no full_attention, which is not implemented", UnsupportedError)
        config = cls(
            layers=tuple(layer for layer, kind in enumerate(kinds) if kind == "linear_attention"),
            key_heads=fields.positive("linear_num_key_heads", int, 16),
            value_heads=fields.positive("linear_num_value_heads", int, 32),
            key_dim=fields.positive("linear_key_head_dim", int, 128),
            value_dim=fields.positive("linear_value_head_dim", int, 128),
            kernel_size=fields.positive("linear_conv_kernel_dim", int, 4),
        )
        if config.value_heads % config.key_heads:
            fields.fail("linear_num_key_heads", f"must divide the {config.value_heads} value heads")
        return config if config.layers else None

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


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int
    rotary: RotaryConfig
    layers: tuple[Visibility, ...]  # the attention layers
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    gated_attention: bool = False
    centred_norms: bool = False  # a norm multiplies by 1 + weight
    recurrent: RecurrentConfig | None = None

    @property
    def depth(self) -> int:
        return len(self.layers) + (len(self.recurrent.layers) if self.recurrent else 0)

    @classmethod
    def parse(cls, fields: Fields) -> Self:
        """Read a Llama, Qwen2, Qwen3 or Qwen3.5 config, with the defaults that transformers gives each."""
        family = fields.get("model_type", str)
        hybrid = family in ("qwen3_5", "qwen3_5_text")
        if family not in ("llama", "qwen2", "qwen3") and not hybrid:
            fields.fail("model_type", f"is {family!r}, not llama, qwen2, qwen3 or qwen3_5", UnsupportedError)
        fields = _hybrid_fields(fields) if hybrid else fields
        if (activation := fields.get("hidden_act", str, "silu")) != "silu":
            fields.fail("hidden_act", f"is {activation!r}; only silu is implemented", UnsupportedError)

        hidden_size = fields.positive("hidden_size", int)
        heads = fields.positive("num_attention_heads", int)
        kv_heads = fields.positive("num_key_value_heads", int, heads)
        if heads % kv_heads:
            fields.fail("num_key_value_heads", f"is {kv_heads}, and must divide the {heads} attention heads")
        head_dim = fields.positive("head_dim", int, 128 if family == "qwen3" else hidden_size // heads)
        if head_dim % 2:
            fields.fail("head_dim", f"must be even, not {head_dim}")

        rotary = RotaryConfig.parse(fields, partial=hybrid)
        positions = fields.positive("max_position_embeddings", int)
        if isinstance(rotary.scaling, YarnScaling):
            positions = max(positions, int(rotary.scaling.factor * rotary.scaling.original_positions))
        if int(head_dim * rotary.share) % 2 or head_dim * rotary.share < 2:
            fields.fail("partial_rotary_factor", "must leave an even number of channels for RoPE", UnsupportedError)
        if rotary.divisors and 2 * len(rotary.divisors) != int(head_dim * rotary.share):
            fields.fail("frequency_divisors", "must have one number for each RoPE frequency")
        recurrent = RecurrentConfig.parse(fields) if hybrid else None
        attention_layers = fields.positive("num_hidden_layers", int) - (len(recurrent.layers) if recurrent else 0)
        windows = [None] * attention_layers if hybrid or family == "llama" else _windows(fields)
        attention_bias = family != "qwen2" and fields.get("attention_bias", bool, False)
        return cls(
            vocab_size=fields.positive("vocab_size", int),
            hidden_size=hidden_size,
            intermediate_size=fields.positive("intermediate_size", int),
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=head_dim,
            norm_eps=fields.positive("rms_norm_eps", float, 1e-6),
            max_positions=positions,
            rotary=rotary,
            layers=tuple(Visibility(window=window) for window in windows),
            qk_norm=hybrid or family == "qwen3",
            qkv_bias=attention_bias or family == "qwen2",
            output_bias=attention_bias,
            mlp_bias=family == "llama" and fields.get("mlp_bias", bool, False),
            gated_attention=hybrid,
            centred_norms=hybrid,
            recurrent=recurrent,
        )


def _magnitude(factor: float, weight: float = 1) -> float:
    """YaRN's scale on queries and keys."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _hybrid_fields(fields: Fields) -> Fields:
    text = fields.text_model()
    values = {"head_dim": 256, "num_key_value_heads": 4} | text.values
    if "partial_rotary_factor" in text.section("rope_parameters").values:
        values.pop("partial_rotary_factor", None)  # transformers saves its default here, and does not use it
    return Fields(values, fields.source)


def _layer_types(fields: Fields, other: str) -> list[str] | None:
    """Each layer's kind, if they are listed: full attention, or the `other`."""
    count = fields.positive("num_hidden_layers", int)
    kinds = fields.optional("layer_types", list)
    if kinds is not None and len(kinds) != count:
        fields.fail("layer_types", f"has {len(kinds)} entries, and needs one for each of the {count} layers")
    for kind in kinds or ():
        if kind not in ("full_attention", other):
            fields.fail("layer_types", f"holds {kind!r}, which is not implemented", UnsupportedError)
    return kinds


def _windows(fields: Fields) -> list[int | None]:
    """Each layer's sliding window, or None where it attends to everything."""
    sliding = fields.get("use_sliding_window", bool, False)
    window = fields.positive("sliding_window", int) if sliding and "sliding_window" in fields.values else None
    kinds = _layer_types(fields, "sliding_attention")
    if kinds is None:
        first = fields.get("max_window_layers", int, 28)
        return [window if layer >= first else None for layer in range(fields.get("num_hidden_layers", int))]
    if window is None and "sliding_attention" in kinds:
        fields.fail("layer_types", "has sliding layers; also set `use_sliding_window` and `sliding_window`")
    return [window if kind == "sliding_attention" else None for kind in kinds]
