"""Gated DeltaNet, which takes the place of attention in most layers of Qwen3.5 and Qwen3.8."""

from typing import Protocol

from torch import Tensor

from dflash2.backends.eager.gated_delta import DeltaWeights
from dflash2.backends.eager.ops import Ops
from dflash2.config.model import StackConfig
from dflash2.models.modules import Linear, Part, RmsNorm, unloaded


class Recur(Protocol):
    """Owns the recurrent states. See `RecurrentStates.__call__`."""

    def recur(self, layer: int, x: Tensor, paces: Tensor, writes: Tensor, weights: DeltaWeights) -> Tensor: ...


class _Kernel(Part):
    def __init__(self, ops: Ops, channels: int, taps: int) -> None:
        super().__init__(ops)
        self.weight = unloaded(channels, 1, taps)

    def place(self, name: str, stored: Tensor) -> Tensor:
        return stored[:, 0].T.float().contiguous().to(self.ops.device)


class GatedDeltaNet(Part):
    def __init__(self, ops: Ops, stack: StackConfig, index: int) -> None:
        super().__init__(ops)
        assert stack.recurrent
        config, hidden, self.index = stack.recurrent, stack.hidden_size, index
        self.in_proj_qkv = Linear(ops, hidden, config.channels)
        self.in_proj_z = Linear(ops, hidden, config.value_heads * config.value_dim)
        # These two are tiny, and their errors would build up in the state.
        self.in_proj_a = Linear(ops, hidden, config.value_heads, exact=True)
        self.in_proj_b = Linear(ops, hidden, config.value_heads, exact=True)
        self.conv1d = _Kernel(ops, config.channels, config.taps)
        self.A_log, self.dt_bias = unloaded(config.value_heads), unloaded(config.value_heads)
        self.norm = RmsNorm(ops, config.value_dim, stack.norm_eps)
        self.out_proj = Linear(ops, config.value_heads * config.value_dim, hidden)

    def place(self, name: str, stored: Tensor) -> Tensor:
        values = stored.float().to(self.ops.device)
        return -values.exp() if name == "A_log" else values

    def forward(self, x: Tensor, residual: Tensor | None, rotation: Tensor, cache: Recur) -> Tensor:
        mixed, gates = self.ops.linear(x, self.in_proj_qkv, self.in_proj_z)
        paces, writes = self.ops.linear(x, self.in_proj_a, self.in_proj_b)
        read = cache.recur(self.index, mixed, paces, writes, DeltaWeights(self.conv1d.weight, self.A_log, self.dt_bias))
        return self.out_proj(self.ops.gate(self.norm(read).flatten(-2), gates, silu=True), residual)
