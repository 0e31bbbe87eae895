"""The recurrent mixers: Gated DeltaNet in Qwen3.5 to Qwen3.8, and Mamba-2 in Nemotron-H."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from dflash2.backends.base import Ops
from dflash2.backends.recurrent import DeltaWeights
from dflash2.models.modules import Linear, Module, norm_for, unloaded
from dflash2.models.spec import GatedDeltaSpec


class Recur(Protocol):
    """Owns the recurrent states. See `RecurrentStates.__call__`."""

    def recur(self, layer: int, x: Tensor, dt: Tensor, beta: Tensor, weights: DeltaWeights) -> Tensor: ...


class _Conv1d(Module):
    """Holds the short convolution's weight, which once loaded is [kernel_size, channels]."""

    def __init__(self, ops: Ops, channels: int, kernel_size: int, *, bias: bool) -> None:
        super().__init__(ops)
        self.weight = unloaded(channels, 1, kernel_size)
        self.bias = unloaded(channels) if bias else None

    def convert(self, name: str, stored: Tensor) -> Tensor:
        return (stored[:, 0].T if name == "weight" else stored).float().contiguous().to(self.ops.device)


class _Recurrent(Module):
    def __init__(self, ops: Ops, hidden: int, spec: GatedDeltaSpec, index: int) -> None:
        super().__init__(ops)
        self.index = index
        self.in_proj_qkv = Linear(ops, hidden, spec.channels)
        self.in_proj_z = Linear(ops, hidden, spec.value_heads * spec.value_dim)
        # This is tiny, and int8 rounding errors in it would accumulate in the recurrent state.
        self.in_proj_a = Linear(ops, hidden, spec.value_heads, exact=True)
        self.conv1d = _Conv1d(ops, spec.channels, spec.kernel_size, bias=spec.conv_bias)
        self.A_log = unloaded(spec.value_heads)
        self.dt_bias = unloaded(spec.value_heads)
        self.out_proj = Linear(ops, spec.value_heads * spec.value_dim, hidden)

    def convert(self, name: str, stored: Tensor) -> Tensor:
        """Once loaded, `A_log` holds A = -exp(A_log)."""
        if name == "A_log":
            stored = -stored.to(torch.promote_types(stored.dtype, torch.float32)).exp()
        return stored.float().to(self.ops.device)


class GatedDeltaNet(_Recurrent):
    def __init__(self, ops: Ops, hidden: int, spec: GatedDeltaSpec, index: int) -> None:
        super().__init__(ops, hidden, spec, index)
        self.in_proj_b = Linear(ops, hidden, spec.value_heads, exact=True)
        self.norm = norm_for(ops, spec.norm, spec.value_dim)

    def forward(self, x: Tensor, residual: Tensor | None, rotations: Sequence[Tensor], cache: Recur) -> Tensor:
        qkv, gates, dt, beta = self.ops.linear(x, self.in_proj_qkv, self.in_proj_z, self.in_proj_a, self.in_proj_b)
        out = cache.recur(self.index, qkv, dt, beta, DeltaWeights(self.conv1d.weight, self.A_log, self.dt_bias))
        return self.out_proj(self.ops.norm_and_gate(out, self.norm, gates), residual)


class Mamba2(_Recurrent):
    def __init__(self, ops: Ops, hidden: int, spec: GatedDeltaSpec, index: int) -> None:
        super().__init__(ops, hidden, spec, index)
        self._groups = spec.key_heads
        self.D = unloaded(spec.value_heads)
        self.norm = norm_for(ops, spec.norm, spec.key_heads, spec.value_heads * spec.value_dim // spec.key_heads)

    def forward(self, x: Tensor, residual: Tensor | None, rotations: Sequence[Tensor], cache: Recur) -> Tensor:
        inputs, gates, dt = self.ops.linear(x, self.in_proj_qkv, self.in_proj_z, self.in_proj_a)
        weights = DeltaWeights(self.conv1d.weight, self.A_log, self.dt_bias, self.conv1d.bias, self.D)
        gated = self.ops.gate(cache.recur(self.index, inputs, dt, dt, weights).flatten(-2), gates, "silu")
        return self.out_proj(self.norm(gated.unflatten(-1, (self._groups, -1))).flatten(-2), residual)
