"""What a decoder is made of, layer by layer. A family makes these specs, and the modules are built from them alone."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from dflash2.backends.base import Activation
from dflash2.backends.kv_cache import AttentionShape
from dflash2.backends.kv_groups import window_blocks
from dflash2.backends.recurrent import GatedDeltaShape
from dflash2.backends.segments import KV_BLOCK_SIZE
from dflash2.models.rotary import RopeSpec

# In a config's `layer_types`:
SLIDING = "sliding_attention"
FULL = "full_attention"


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
    v_norm: NormSpec | None = None
    value_scale: float = 1
    gate: Activation | None = None  # of `gate_proj`, which then multiplies its output
    gate_per_head: bool = False
    gate_bias: bool = False
    sinks: bool = False
    values_from_keys: bool = False  # it has no `v_proj`, and takes the keys before their norm and RoPE
    shares_kv: bool = False  # it has no keys or values, and reads those of the last layer before it with its window


@dataclass(frozen=True)
class GatedDeltaSpec(GatedDeltaShape):
    norm: NormSpec = field(kw_only=True)  # of each head's output, or in Mamba-2, each group's
    conv_bias: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class MlpSpec:
    size: int
    activation: Activation  # of the gate
    bias: bool = False
    gated: bool = True  # or else `up_proj` gates itself, which with ReLU gives its square


@dataclass(frozen=True)
class ExpertsSpec:
    """A mixture of experts (MoE)."""

    expert: MlpSpec
    count: int
    active: int  # the experts that each token is routed to
    normalise: bool  # these two are as in `Routing`. With sigmoids, the router has a bias for its choice
    sigmoid: bool = False
    scale: float | Literal["stored"] = 1  # on the experts' weights
    logit_cap: float = 0  # of the router's
    latent_size: int | None = None  # the experts' width, if it is not the model's
    shared: MlpSpec | None = None  # an expert that every token uses
    shared_gate: bool = False  # a sigmoid on its output


@dataclass(frozen=True)
class LayerSpec:
    """A mixer and then a feed-forward, or either one alone."""

    mixer: AttentionSpec | GatedDeltaSpec | None
    feed_forward: MlpSpec | ExpertsSpec | None
    norm: NormSpec  # of each sublayer's input
    post_norm: NormSpec | None = None  # of each sublayer's output, before it joins the residual
    side_experts: ExpertsSpec | None = None  # they run beside its MLP, with norms of their own
    scaled: bool = False  # its output is multiplied by a stored number


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    embedding_norm: NormSpec | None = None
    embedding_scale: float = 1
    layer_input_size: int = 0  # of the embedding that each layer has of its own, in Gemma 4's E sizes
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
        """Those that have a KV cache of their own."""
        return [
            each.mixer for each in self.layers if isinstance(each.mixer, AttentionSpec) and not each.mixer.shares_kv
        ]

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
        parts = (part for layer in self.layers for part in (layer.feed_forward, layer.side_experts))
        return next((part for part in parts if isinstance(part, ExpertsSpec)), None)

    def cache_index(self, layer: int) -> int:
        """The place of a layer's cache among the `attention_layers` or the `recurrent_layers`."""
        mixer = self.layers[layer].mixer
        earlier = [each.mixer for each in self.layers[:layer] if type(each.mixer) is type(mixer)]
        if not isinstance(mixer, AttentionSpec):
            return len(earlier)
        windows = [each.window for each in earlier if isinstance(each, AttentionSpec) and not each.shares_kv]
        return len(windows) - 1 - windows[::-1].index(mixer.window) if mixer.shares_kv else len(windows)

    def kv_bytes(self, itemsize: int, *, windowed: bool = True) -> int:
        """The size of one token's keys and values. Without `windowed`, sliding layers are left out."""
        layers = (each for each in self.attention_layers if windowed or not each.window)
        return sum(2 * each.num_kv_heads * each.head_dim * itemsize for each in layers)

    def state_bytes(self, itemsize: int) -> int:
        """The size of one request's recurrent state and full sliding windows."""
        windows = (
            window_blocks(each.window) * each.num_kv_heads * each.head_dim
            for each in self.attention_layers
            if each.window
        )
        return sum(4 * sum(each.state_sizes) for each in self.recurrent_layers) + 2 * KV_BLOCK_SIZE * itemsize * sum(
            windows
        )

    def pass_bytes(self, prefill_rows: int, decode_rows: int, itemsize: int) -> int:
        """Logits, a hybrid's journal, the experts' outputs and what lies beyond sliding windows. The rest is small."""
        rows = prefill_rows + decode_rows
        values = decode_rows * self.vocab_size * (2 if self.rescales_logits else 1)
        if experts := self.experts:
            values += rows * experts.active * (experts.expert.size + self.hidden_size)
        values += rows * (self.kv_bytes(1) - self.kv_bytes(1, windowed=False))
        return values * itemsize + rows * sum(4 * sum(each.entry_sizes) for each in self.recurrent_layers)
