"""The one transformer layer. A target runs it plain, and DFlash 2 with a convolution around each sublayer."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from dflash2.backends.base import Ops
from dflash2.models.experts import SparseMoe
from dflash2.models.gated_delta import GatedDeltaNet
from dflash2.models.modules import Linear, Module, norm_for, unloaded
from dflash2.models.spec import ModelConfig
from dflash2.speculation.drafter.config import ConvolutionConfig


class Attend(Protocol):
    """Attention, with its own KV cache and mask. Inputs and output are [..., heads, head_dim]."""

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor: ...


class Attention(Module):
    def __init__(self, ops: Ops, config: ModelConfig, index: int, *, rope: bool) -> None:
        super().__init__(ops)
        self.index = index
        self.rope = rope
        self.head_dim = config.head_dim
        hidden = config.hidden_size
        q_size = config.num_heads * config.head_dim
        kv_size = config.num_kv_heads * config.head_dim
        self.q_proj = Linear(ops, hidden, q_size, bias=config.qkv_bias)
        self.k_proj = Linear(ops, hidden, kv_size, bias=config.qkv_bias)
        self.v_proj = Linear(ops, hidden, kv_size, bias=config.qkv_bias)
        gate_bias = config.qkv_bias and config.attention_gate == "q_proj"
        self.gate_proj = Linear(ops, hidden, q_size, bias=gate_bias) if config.attention_gate else None
        self.o_proj = Linear(ops, q_size, hidden, bias=config.output_bias)
        self.q_norm = norm_for(ops, config, "head") if config.qk_norm else None
        self.k_norm = norm_for(ops, config, "head") if config.qk_norm else None

    def forward(self, x: Tensor, residual: Tensor | None, rotation: Tensor, attend: Attend) -> Tensor:
        queries, keys, values = self._heads(x, self.q_proj, self.k_proj, self.v_proj)
        norms = self.q_norm, self.k_norm
        queries, keys = self.ops.norm_and_rotate((queries, keys), norms, rotation if self.rope else None)
        out = attend(self.index, queries, keys, values).flatten(-2)
        return self.o_proj(self.ops.gate(out, self.gate_proj(x)) if self.gate_proj else out, residual)

    def keys_and_values(self, x: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
        """For tokens that need KV cache entries and no queries: a drafter's context."""
        keys, values = self._heads(x, self.k_proj, self.v_proj)
        return self.ops.norm_and_rotate([keys], [self.k_norm], rotation)[0], values

    def _heads(self, x: Tensor, *projections: Linear) -> list[Tensor]:
        return [out.unflatten(-1, (-1, self.head_dim)) for out in self.ops.linear(x, *projections)]


class Mlp(Module):
    def __init__(self, ops: Ops, config: ModelConfig) -> None:
        super().__init__(ops)
        self.gate_proj = Linear(ops, config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.up_proj = Linear(ops, config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.down_proj = Linear(ops, config.intermediate_size, config.hidden_size, bias=config.mlp_bias)

    def forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self.down_proj(self.ops.swiglu(x, self.gate_proj, self.up_proj), residual)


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
        spec = config.layers[index]
        # Each kind of mixer has its own cache, and is numbered among its own kind.
        number = sum(earlier.mixer == spec.mixer for earlier in config.layers[:index])
        self.input_layernorm = norm_for(ops, config, "layer")
        self.attention_conv = Convolution(ops, config.hidden_size, convolution) if convolution else None
        self.linear_attn = GatedDeltaNet(ops, config, number) if spec.mixer == "gated_delta" else None
        self.self_attn = Attention(ops, config, number, rope=spec.rope) if spec.mixer == "attention" else None
        # In Llama's names this is the MLP's input norm. In a layer with post-norms it norms attention's output.
        self.post_attention_layernorm = norm_for(ops, config, "layer", spec.post_norm_eps)
        self.mlp_conv = Convolution(ops, config.hidden_size, convolution) if convolution else None
        self.mlp = _experts(ops, config) if spec.feed_forward == "experts" else Mlp(ops, config)
        self._post_norms = spec.post_norm_eps is not None
        if self._post_norms:
            self.pre_feedforward_layernorm = norm_for(ops, config, "layer")
            self.post_feedforward_layernorm = norm_for(ops, config, "layer", spec.post_norm_eps)

    def forward(self, x: Tensor, rotation: Tensor, attend: Attend) -> Tensor:
        """`x` is [tokens, hidden], or [blocks, block_size, hidden], which the convolution needs."""
        mixer = self.self_attn or self.linear_attn
        assert mixer is not None
        if self._post_norms:
            x = self.post_attention_layernorm(mixer(self.input_layernorm(x), None, rotation, attend), x)
            return self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x), None), x)
        x = (self.attention_conv or _directly)(mixer, self.input_layernorm(x), x, rotation, attend)
        return (self.mlp_conv or _directly)(self.mlp, self.post_attention_layernorm(x), x)


def _experts(ops: Ops, config: ModelConfig) -> SparseMoe:
    assert config.experts
    return SparseMoe(
        ops,
        config.hidden_size,
        num_experts=config.experts.count,
        top_k=config.experts.active,
        expert_size=config.experts.intermediate_size,
        shared_size=config.experts.shared_size or 0,
        normalise=config.experts.renormalise,
    )


def _directly(sublayer: Callable[..., Tensor], x: Tensor, residual: Tensor, *arguments: object) -> Tensor:
    return sublayer(x, residual, *arguments)
