"""Gated DeltaNet, which takes the place of attention in most layers of Qwen3.5 and Qwen3.8."""

from typing import Protocol

from torch import Tensor

from dflash2.backends.base import Ops
from dflash2.backends.eager.gated_delta import DeltaWeights
from dflash2.config.model import ModelConfig
from dflash2.models.modules import Linear, Module, RmsNorm, unloaded


class Recur(Protocol):
    """Owns the recurrent states. See `RecurrentStates.__call__`."""

    def recur(self, layer: int, x: Tensor, dt: Tensor, beta: Tensor, weights: DeltaWeights) -> Tensor: ...


class _Kernel(Module):
    def __init__(self, ops: Ops, channels: int, kernel_size: int) -> None:
        super().__init__(ops)
        self.weight = unloaded(channels, 1, kernel_size)

    def convert(self, name: str, stored: Tensor) -> Tensor:
        return stored[:, 0].T.float().contiguous().to(self.ops.device)


class GatedDeltaNet(Module):
    def __init__(self, ops: Ops, model: ModelConfig, index: int) -> None:
        super().__init__(ops)
        assert model.recurrent
        config, hidden, self.index = model.recurrent, model.hidden_size, index
        self.in_proj_qkv = Linear(ops, hidden, config.channels)
        self.in_proj_z = Linear(ops, hidden, config.value_heads * config.value_dim)
        # These two are tiny, and their errors would build up in the state.
        self.in_proj_a = Linear(ops, hidden, config.value_heads, exact=True)
        self.in_proj_b = Linear(ops, hidden, config.value_heads, exact=True)
        self.conv1d = _Kernel(ops, config.channels, config.kernel_size)
        self.A_log, self.dt_bias = unloaded(config.value_heads), unloaded(config.value_heads)
        self.norm = RmsNorm(ops, config.value_dim, model.norm_eps)
        self.out_proj = Linear(ops, config.value_heads * config.value_dim, hidden)

    def convert(self, name: str, stored: Tensor) -> Tensor:
        values = stored.float().to(self.ops.device)
        return -values.exp() if name == "A_log" else values

    def forward(self, x: Tensor, residual: Tensor | None, rotation: Tensor, cache: Recur) -> Tensor:
        mixed, gates = self.ops.linear(x, self.in_proj_qkv, self.in_proj_z)
        dt, beta = self.ops.linear(x, self.in_proj_a, self.in_proj_b)
        read = cache.recur(self.index, mixed, dt, beta, DeltaWeights(self.conv1d.weight, self.A_log, self.dt_bias))
        return self.out_proj(self.ops.gate(self.norm(read).flatten(-2), gates, silu=True), residual)
