"""What a decoder is made of, layer by layer. A family makes these specs, and the modules are built from them alone."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from dflash2.backends.kv_cache import AttentionShape
from dflash2.backends.recurrent import GatedDeltaShape
from dflash2.models.rotary import RopeSpec


@dataclass(frozen=True)
class NormSpec:
    """An RMS norm. Its `weight` is stored, stored and kept in float32, stored minus one, or a constant."""

    eps: float
    weight: Literal["stored", "float32", "centred"] | float = "stored"


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(AttentionShape):
    scale: float  # of the scores, usually 1 / sqrt(head_dim)
    rope: RopeSpec | None
    q_norm: NormSpec | None = None
    k_norm: NormSpec | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    gated: bool = False  # its output is multiplied by the sigmoid of `gate_proj`
    gate_bias: bool = False


@dataclass(frozen=True)
class GatedDeltaSpec(GatedDeltaShape):
    norm: NormSpec  # of each head's output


@dataclass(frozen=True)
class MlpSpec:
    size: int
    activation: Literal["silu"]  # of the gate. The kernels have no other
    bias: bool = False


@dataclass(frozen=True)
class ExpertsSpec:
    """A mixture of experts (MoE)."""

    expert: MlpSpec
    count: int
    active: int  # the experts that each token is routed to
    routing: Literal["softmax", "softmax of the top k"]  # how the router's logits become the experts' weights
    shared: MlpSpec | None = None  # an expert that every token uses, behind a sigmoid gate


@dataclass(frozen=True)
class LayerSpec:
    """A mixer and then a feed-forward, or either one alone."""

    mixer: AttentionSpec | GatedDeltaSpec | None
    feed_forward: MlpSpec | ExpertsSpec | None
    norm: NormSpec  # of each sublayer's input
    post_norm: NormSpec | None = None  # of each sublayer's output, before it joins the residual


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    embedding_norm: NormSpec | None = None
    logit_scale: float = 1
    logit_cap: float | None = None

    @property
    def depth(self) -> int:
        return len(self.layers)

    @property
    def rescales_logits(self) -> bool:
        return bool(self.logit_cap) or self.logit_scale != 1

    @cached_property
    def attention_layers(self) -> list[AttentionSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    @cached_property
    def recurrent_layers(self) -> list[GatedDeltaSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, GatedDeltaSpec)]

    @cached_property
    def ropes(self) -> list[RopeSpec]:
        """The different ones among its layers."""
        return list(dict.fromkeys(each.rope for each in self.attention_layers if each.rope))

    @cached_property
    def experts(self) -> ExpertsSpec | None:
        """Those of its first layer that has any."""
        return next((each.feed_forward for each in self.layers if isinstance(each.feed_forward, ExpertsSpec)), None)

    def kv_bytes(self, itemsize: int) -> int:
        """The size of one token's keys and values."""
        return sum(2 * each.num_kv_heads * each.head_dim * itemsize for each in self.attention_layers)

    @property
    def state_bytes(self) -> int:
        """The size of one request's recurrent state."""
        return sum(4 * sum(each.state_sizes) for each in self.recurrent_layers)

    def pass_bytes(self, prefill_rows: int, decode_rows: int, itemsize: int) -> int:
        """Logits, a hybrid's journal and the experts' outputs. Other activations are small, since layers share them."""
        rows = prefill_rows + decode_rows
        values = decode_rows * self.vocab_size * (2 if self.rescales_logits else 1)
        if experts := self.experts:
            values += rows * experts.active * (experts.expert.size + self.hidden_size)
        return values * itemsize + rows * sum(4 * sum(each.entry_sizes) for each in self.recurrent_layers)
