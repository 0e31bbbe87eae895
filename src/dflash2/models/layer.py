"""The one transformer layer. A target runs it plain, and DFlash 2 with a convolution around each sublayer."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from dflash2.backends.base import Ops
from dflash2.config.drafter import ConvolutionConfig
from dflash2.config.model import ModelConfig
from dflash2.models.gated_delta import GatedDeltaNet
from dflash2.models.modules import Linear, Module, norm_for, unloaded


class Attend(Protocol):
    """Attention, with its own KV cache and mask. Inputs and output are [..., heads, head_dim]."""

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor: ...


class Attention(Module):
    def __init__(self, ops: Ops, config: ModelConfig, index: int) -> None:
        super().__init__(ops)
        self.index = index
        self.head_dim = config.head_dim
        hidden = config.hidden_size
        q_size = config.num_heads * config.head_dim
        kv_size = config.num_kv_heads * config.head_dim
        self.q_proj = Linear(ops, hidden, q_size, bias=config.qkv_bias)
        self.k_proj = Linear(ops, hidden, kv_size, bias=config.qkv_bias)
        self.v_proj = Linear(ops, hidden, kv_size, bias=config.qkv_bias)
        self.gate_proj = Linear(ops, hidden, q_size, bias=config.qkv_bias) if config.gated_attention else None
        self.o_proj = Linear(ops, q_size, hidden, bias=config.output_bias)
        self.q_norm = norm_for(ops, config, config.head_dim) if config.qk_norm else None
        self.k_norm = norm_for(ops, config, config.head_dim) if config.qk_norm else None

    def forward(self, x: Tensor, residual: Tensor | None, rotation: Tensor, attend: Attend) -> Tensor:
        queries, keys, values = self._heads(x, self.q_proj, self.k_proj, self.v_proj)
        queries, keys = self.ops.norm_and_rotate((queries, keys), (self.q_norm, self.k_norm), rotation)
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
        self.input_layernorm = norm_for(ops, config, config.hidden_size)
        self.attention_conv = Convolution(ops, config.hidden_size, convolution) if convolution else None
        # Each kind of layer has its own cache, and is numbered among its own kind.
        recurrent = config.recurrent.layers if config.recurrent else ()
        earlier = sum(layer < index for layer in recurrent)
        self.linear_attn = GatedDeltaNet(ops, config, earlier) if index in recurrent else None
        self.self_attn = None if self.linear_attn else Attention(ops, config, index - earlier)
        self.post_attention_layernorm = norm_for(ops, config, config.hidden_size)
        self.mlp_conv = Convolution(ops, config.hidden_size, convolution) if convolution else None
        self.mlp = Mlp(ops, config)

    def forward(self, x: Tensor, rotation: Tensor, attend: Attend) -> Tensor:
        """`x` is [tokens, hidden], or [blocks, block_size, hidden], which the convolution needs."""
        mixer = self.self_attn or self.linear_attn
        assert mixer is not None
        x = (self.attention_conv or _directly)(mixer, self.input_layernorm(x), x, rotation, attend)
        return (self.mlp_conv or _directly)(self.mlp, self.post_attention_layernorm(x), x)


def _directly(sublayer: Callable[..., Tensor], x: Tensor, residual: Tensor, *arguments: object) -> Tensor:
    return sublayer(x, residual, *arguments)
