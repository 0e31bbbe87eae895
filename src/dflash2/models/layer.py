"""The one transformer layer. A target runs it plain, and DFlash 2 with a convolution around each sublayer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from dflash2.backends.base import Ops
from dflash2.models.experts import SparseMoe
from dflash2.models.gated_delta import GatedDeltaNet
from dflash2.models.modules import Linear, Module, norm_for, unloaded
from dflash2.models.spec import AttentionSpec, ExpertsSpec, GatedDeltaSpec, MlpSpec, ModelConfig


class Attend(Protocol):
    """Attention, with its own KV cache and mask. Inputs and output are [..., heads, head_dim]."""

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor: ...


class Attention(Module):
    def __init__(self, ops: Ops, config: ModelConfig, spec: AttentionSpec, index: int) -> None:
        super().__init__(ops)
        self.index = index
        self.head_dim = spec.head_dim
        self._rope = config.ropes.index(spec.rope) if spec.rope else None
        self._query_scale = spec.scale / spec.head_dim**-0.5  # the kernels apply the usual scale
        hidden = config.hidden_size
        q_size = spec.num_heads * spec.head_dim
        kv_size = spec.num_kv_heads * spec.head_dim
        self.q_proj = Linear(ops, hidden, q_size, bias=spec.qkv_bias)
        self.k_proj = Linear(ops, hidden, kv_size, bias=spec.qkv_bias)
        self.v_proj = Linear(ops, hidden, kv_size, bias=spec.qkv_bias)
        self.gate_proj = Linear(ops, hidden, q_size, bias=spec.gate_bias) if spec.gated else None
        self.o_proj = Linear(ops, q_size, hidden, bias=spec.output_bias)
        self.q_norm = norm_for(ops, spec.q_norm, spec.head_dim) if spec.q_norm else None
        self.k_norm = norm_for(ops, spec.k_norm, spec.head_dim) if spec.k_norm else None

    def forward(self, x: Tensor, residual: Tensor | None, rotations: Sequence[Tensor], attend: Attend) -> Tensor:
        queries, keys, values, *gates = self._heads(x, self.q_proj, self.k_proj, self.v_proj, self.gate_proj)
        queries, keys = self.ops.norm_and_rotate((queries, keys), (self.q_norm, self.k_norm), self._own(rotations))
        if self._query_scale != 1:
            queries = self.ops.soft_cap(queries, self._query_scale, 0)
        out = attend(self.index, queries, keys, values).flatten(-2)
        return self.o_proj(self.ops.gate(out, gates[0].flatten(-2)) if gates else out, residual)

    def keys_and_values(self, x: Tensor, rotations: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """For tokens that need KV cache entries and no queries: a drafter's context."""
        keys, values = self._heads(x, self.k_proj, self.v_proj)
        return self.ops.norm_and_rotate([keys], [self.k_norm], self._own(rotations))[0], values

    def _own(self, rotations: Sequence[Tensor]) -> Tensor | None:
        return None if self._rope is None else rotations[self._rope]

    def _heads(self, x: Tensor, *projections: Linear | None) -> list[Tensor]:
        return [out.unflatten(-1, (-1, self.head_dim)) for out in self.ops.linear(x, *filter(None, projections))]


class Mlp(Module):
    def __init__(self, ops: Ops, hidden_size: int, spec: MlpSpec) -> None:
        super().__init__(ops)
        self.gate_proj = Linear(ops, hidden_size, spec.size, bias=spec.bias)
        self.up_proj = Linear(ops, hidden_size, spec.size, bias=spec.bias)
        self.down_proj = Linear(ops, spec.size, hidden_size, bias=spec.bias)

    def forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self.down_proj(self.ops.swiglu(x, self.gate_proj, self.up_proj), residual)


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
            # Each kind of mixer has its own cache, and is numbered among its own kind.
            number = sum(type(earlier.mixer) is type(mixer) for earlier in config.layers[:index])
            self.input_layernorm = norm_for(ops, spec.norm, hidden)
            self.attention_conv = Convolution(ops, hidden, convolution) if convolution else None
            self.linear_attn = GatedDeltaNet(ops, hidden, mixer, number) if isinstance(mixer, GatedDeltaSpec) else None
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

    def forward(self, x: Tensor, rotations: Sequence[Tensor], attend: Attend) -> Tensor:
        """`x` is [tokens, hidden], or in a drafter [requests, block_size, hidden]."""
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
            return self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x), None), x)
        return (self.mlp_conv or _directly)(self.mlp, self.post_attention_layernorm(x), x)


def _directly(sublayer: Callable[..., Tensor], x: Tensor, residual: Tensor, *arguments: object) -> Tensor:
    return sublayer(x, residual, *arguments)
