"""The one transformer layer. A target runs it plain, and DFlash 2 with a convolution around each sublayer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, cast

from torch import Tensor

from dflash2.backends.base import Ops
from dflash2.backends.kv_cache import KVCache
from dflash2.models.experts import Mlp, SideExperts, SparseMoe
from dflash2.models.gated_delta import GatedDeltaNet, Mamba2
from dflash2.models.modules import Linear, Module, norm_for, unloaded
from dflash2.models.spec import AttentionSpec, ExpertsSpec, GatedDeltaSpec, ModelConfig


class Attend(Protocol):
    """Attention, with its own KV cache and mask. Inputs and output are [..., heads, head_dim]."""

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor: ...


class Attention(Module):
    def __init__(self, ops: Ops, config: ModelConfig, spec: AttentionSpec, index: int) -> None:
        super().__init__(ops)
        self.index = index
        self._spec = spec
        self._rope = config.ropes.index(spec.rope) if spec.rope else None
        self._query_scale = spec.scale / spec.head_dim**-0.5  # the kernels apply the usual scale
        hidden = config.hidden_size
        q_size = spec.num_heads * spec.head_dim
        kv_size = spec.num_kv_heads * spec.head_dim
        has_keys = not spec.shares_kv
        has_values = has_keys and not spec.values_from_keys
        self.q_proj = Linear(ops, hidden, q_size, bias=spec.qkv_bias)
        self.k_proj = Linear(ops, hidden, kv_size, bias=spec.qkv_bias) if has_keys else None
        self.v_proj = Linear(ops, hidden, kv_size, bias=spec.qkv_bias) if has_values else None
        gates = spec.num_heads if spec.gate_per_head else q_size
        self.gate_proj = Linear(ops, hidden, gates, bias=spec.gate_bias) if spec.gate else None
        self.o_proj = Linear(ops, q_size, hidden, bias=spec.output_bias)
        self.q_norm = norm_for(ops, spec.q_norm, spec.head_dim) if spec.q_norm else None
        self.k_norm = norm_for(ops, spec.k_norm, spec.head_dim) if spec.k_norm and has_keys else None
        self.v_norm = norm_for(ops, spec.v_norm, spec.head_dim) if spec.v_norm and has_keys else None
        self.sinks = unloaded(spec.num_heads) if spec.sinks else None

    def convert(self, name: str, stored: Tensor) -> Tensor:
        return stored.float().to(self.ops.device)

    def forward(self, x: Tensor, residual: Tensor | None, rotations: Sequence[Tensor], attend: Attend) -> Tensor:
        spec = self._spec
        outputs = self.ops.linear(x, *filter(None, (self.q_proj, self.k_proj, self.v_proj, self.gate_proj)))
        gates = outputs.pop() if spec.gate else None
        heads = list(map(self._by_head, outputs))
        queries, *keys = self.ops.norm_and_rotate(
            heads[:2], (self.q_norm, self.k_norm)[: len(heads)], self._own(rotations)
        )
        if self._query_scale != 1:
            queries = self.ops.soft_cap(queries, self._query_scale, 0)
        if keys:
            out = attend(self.index, queries, keys[0], self._values(heads[-1]), self.sinks)
        else:
            out = cast(KVCache, attend).attend(self.index, queries, self.sinks)
        if spec.gate and gates is not None:
            out = self.ops.gate(out, gates.unflatten(-1, (spec.num_heads, -1)), spec.gate)
        return self.o_proj(out.flatten(-2), residual)

    def keys_and_values(self, x: Tensor, rotations: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """For tokens that need KV cache entries and no queries: a drafter's context."""
        heads = list(map(self._by_head, self.ops.linear(x, *filter(None, (self.k_proj, self.v_proj)))))
        return self.ops.norm_and_rotate(heads[:1], [self.k_norm], self._own(rotations))[0], self._values(heads[-1])

    def _values(self, projected: Tensor) -> Tensor:
        values = self.v_norm(projected) if self.v_norm else projected
        return values if self._spec.value_scale == 1 else self.ops.soft_cap(values, self._spec.value_scale, 0)

    def _own(self, rotations: Sequence[Tensor]) -> Tensor | None:
        return None if self._rope is None else rotations[self._rope]

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self._spec.head_dim))


@dataclass(frozen=True)
class ConvolutionConfig:
    kernel_size: int
    group_size: int


class Convolution(Module):
    """DFlash 2's dynamic causal convolution along a block, on a sublayer's input and again on its output."""

    def __init__(self, ops: Ops, hidden_size: int, config: ConvolutionConfig) -> None:
        super().__init__(ops)
        self.kernel_size = config.kernel_size
        self.base_kernel = unloaded(2, config.kernel_size, hidden_size)
        self.kernel_projection = Linear(ops, hidden_size, 2 * config.kernel_size * hidden_size // config.group_size)

    def forward(self, sublayer: Callable[..., Tensor], x: Tensor, residual: Tensor, *arguments: object) -> Tensor:
        dynamic = self.kernel_projection(x).unflatten(-1, (2, self.kernel_size, -1))
        inner = sublayer(self.ops.convolve(x, self.base_kernel, dynamic, 0), None, *arguments)
        return self.ops.convolve(inner, self.base_kernel, dynamic, 1, residual)


class Layer(Module):
    def __init__(self, ops: Ops, config: ModelConfig, index: int, convolution: ConvolutionConfig | None = None) -> None:
        super().__init__(ops)
        self._spec = spec = config.layers[index]
        hidden = config.hidden_size
        if mixer := spec.mixer:
            number = config.cache_index(index)
            self.input_layernorm = norm_for(ops, spec.norm, hidden)
            self.attention_conv = Convolution(ops, hidden, convolution) if convolution else None
            self.linear_attn = None
            if isinstance(mixer, GatedDeltaSpec):
                self.linear_attn = (Mamba2 if mixer.mamba else GatedDeltaNet)(ops, hidden, mixer, number)
            self.self_attn = Attention(ops, config, mixer, number) if isinstance(mixer, AttentionSpec) else None
        # In Llama's names this is the MLP's input norm. In a layer with post-norms it norms the mixer's output.
        if spec.mixer if spec.post_norm else spec.feed_forward:
            self.post_attention_layernorm = norm_for(ops, spec.post_norm or spec.norm, hidden)
        if mlp := spec.feed_forward:
            self.mlp_conv = Convolution(ops, hidden, convolution) if convolution else None
            self.mlp = SparseMoe(ops, hidden, mlp) if isinstance(mlp, ExpertsSpec) else Mlp(ops, hidden, mlp)
            if spec.post_norm:
                self.pre_feedforward_layernorm = norm_for(ops, spec.norm, hidden)
                self.post_feedforward_layernorm = norm_for(ops, spec.post_norm, hidden)
        self.side = SideExperts(ops, hidden, spec.side_experts, spec.norm) if spec.side_experts else None
        if size := config.layer_input_size:
            self.per_layer_input_gate = Linear(ops, hidden, size)
            self.per_layer_projection = Linear(ops, size, hidden)
            self.post_per_layer_input_norm = norm_for(ops, spec.norm, hidden)
        self.layer_scalar = unloaded(1) if spec.scaled else None
        self._scale = 1.0

    def convert(self, name: str, stored: Tensor) -> Tensor:
        """Kernels take the layer's scale as a number."""
        self._scale = float(stored)
        return stored

    def forward(
        self, x: Tensor, rotations: Sequence[Tensor], attend: Attend, own_input: Tensor | None = None
    ) -> Tensor:
        """`x` is [tokens, hidden], or in a drafter [requests, block_size, hidden]. `LayerInputs` gives `own_input`."""
        x = self._sublayers(x, rotations, attend)
        if own_input is not None:
            gated = self.ops.gate(own_input, self.per_layer_input_gate(x), "gelu")
            x = self.post_per_layer_input_norm(self.per_layer_projection(gated), x)
        return x if self._scale == 1 else self.ops.soft_cap(x, self._scale, 0)

    def _sublayers(self, x: Tensor, rotations: Sequence[Tensor], attend: Attend) -> Tensor:
        spec = self._spec
        if spec.mixer:
            mixer = self.self_attn or self.linear_attn
            assert mixer is not None
            if spec.post_norm:
                x = self.post_attention_layernorm(mixer(self.input_layernorm(x), None, rotations, attend), x)
            else:
                x = (self.attention_conv or _directly)(mixer, self.input_layernorm(x), x, rotations, attend)
        if not spec.feed_forward:
            return x
        if spec.post_norm:
            out = self.mlp(self.pre_feedforward_layernorm(x), None)
            return self.post_feedforward_layernorm(self.side.added_to(out, x) if self.side else out, x)
        return (self.mlp_conv or _directly)(self.mlp, self.post_attention_layernorm(x), x)


def _directly(sublayer: Callable[..., Tensor], x: Tensor, residual: Tensor, *arguments: object) -> Tensor:
    return sublayer(x, residual, *arguments)
