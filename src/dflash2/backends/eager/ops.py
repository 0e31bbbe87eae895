"""Every primitive in plain torch. It runs on any device and under autograd, and defines the native ones."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.backends.base import Activation, Capabilities, Experts, Function, LinearMap, Ops, Routing
from dflash2.backends.bit_packed import BitPackedMatrix, DequantisingMatrix
from dflash2.backends.eager import sampling
from dflash2.backends.eager.attention import EagerKVCache
from dflash2.backends.eager.gated_delta import EagerStates
from dflash2.backends.kv_cache import AttentionShape
from dflash2.backends.recurrent import GatedDeltaShape
from dflash2.backends.transfer import indexed
from dflash2.weights.matrix import QuantisedMatrix, Weight
from dflash2.weights.packed import PackedMatrix

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "gelu": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "softplus": F.softplus,
    "clamped silu": lambda gates: F.silu(1.702 * gates.clamp(max=7)) / 1.702,
}


class EagerOps(Ops):
    name = "torch"
    sample = staticmethod(sampling.sample)
    gumbel = staticmethod(sampling.gumbel)

    def __init__(
        self,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        kv_dtype: torch.dtype | None = None,
    ) -> None:
        self.device = indexed(device)
        self.dtype = dtype
        self.kv_dtype = kv_dtype or dtype
        self.capabilities = Capabilities(asynchronous=self.device.type != "cpu")

    def load_matrix(self, weight: Weight, *, exact: bool = False) -> Tensor | PackedMatrix:
        return BitPackedMatrix(weight, self.device) if isinstance(weight, QuantisedMatrix) else self.cast(weight)

    def cache(self, layers: Sequence[AttentionShape]) -> EagerKVCache:
        return EagerKVCache(layers, self.device, self.kv_dtype)

    def states(self, layers: Sequence[GatedDeltaShape]) -> EagerStates:
        return EagerStates(layers, self.device)

    @staticmethod
    def capture(function: Function) -> Function:
        return function

    def linear(self, x: Tensor, *maps: LinearMap, residual: Tensor | None = None) -> list[Tensor]:
        outputs = [_matmul(x, each.weight, each.bias) for each in maps]
        return outputs if residual is None else [out + residual for out in outputs]

    def swiglu(self, x: Tensor, gate: LinearMap, up: LinearMap, activation: Activation = "silu") -> Tensor:
        gates, ups = self.linear(x, gate, up)
        return self.gate(ups, gates, activation)

    def experts(
        self, x: Tensor, logits: Tensor, experts: Experts, routing: Routing, residual: Tensor | None = None
    ) -> Tensor:
        weights, chosen = route(logits, routing)
        count = logits.shape[-1]
        outputs = x.new_empty(*chosen.shape, x.shape[-1])
        for expert in chosen.unique().tolist():
            users = (chosen == expert).nonzero(as_tuple=True)
            rows = x[users[:-1]]
            ups = _expert_matmul(rows, experts.up_proj, expert, count)
            gates = _expert_matmul(rows, experts.gate_proj, expert, count) if experts.gate_proj else ups
            outputs[users] = _expert_matmul(self.gate(ups, gates, experts.activation), experts.down_proj, expert, count)
        return combine(outputs, weights, residual)

    def take_rows(self, table: LinearMap, ids: Tensor) -> Tensor:
        weight = _loaded(table.weight)
        return F.embedding(ids, weight) if isinstance(weight, Tensor) else weight.take_rows(ids).to(self.dtype)

    @staticmethod
    def put_rows(table: LinearMap, first: int, rows: Tensor) -> None:
        if isinstance(table.weight, PackedMatrix):
            table.weight.put_rows(first, rows)
        else:
            table.weight.data[first : first + len(rows)] = rows

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        out = weight * F.rms_norm(x.float(), weight.shape[-1:], eps=eps).to(x.dtype)
        return out if residual is None else out.to(x.dtype) + residual

    @staticmethod
    def soft_cap(x: Tensor, scale: float, cap: float) -> Tensor:
        return torch.tanh(x * (scale / cap)) * cap if cap else x * scale

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        return _ACTIVATIONS[activation](gates) * (x.clamp(-7, 7) + 1 if activation == "clamped silu" else x)

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        return rotation_table(positions, frequencies, scale).to(self.dtype)

    @staticmethod
    def rotate(x: Tensor, rotation: Tensor) -> Tensor:
        cos, sin = rotation[..., None, :].chunk(2, -1)
        pairs = cos.shape[-1]
        first, second, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)

    def convolve(self, x: Tensor, base: Tensor, dynamic: Tensor, side: int, residual: Tensor | None = None) -> Tensor:
        block_size, hidden = x.shape[-2:]
        weights = base[side] + dynamic[:, :, side].repeat_interleave(hidden // dynamic.shape[-1], -1)
        total = weights[:, :, 0] * x
        for tap in range(1, min(base.shape[1], block_size)):
            total = total + weights[:, :, tap] * F.pad(x[:, :-tap], (0, 0, tap, 0))
        return total if residual is None else total + residual

    @staticmethod
    def pair_scores(gates: Tensor, anchors: Tensor, candidates: Tensor, codes: Sequence[Tensor]) -> Tensor:
        before = torch.cat([anchors[:, None, None].expand_as(candidates[:, :1]), candidates[:, :-1]], 1)
        predecessors = F.embedding(before, codes[0])
        successors = F.embedding(candidates, codes[1])
        return (predecessors * gates.float()[..., None, :]) @ successors.float().mT

    @staticmethod
    def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values, indices = x.topk(k)
        return values, indices


def rotation_table(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    angles = positions[..., None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], -1) * scale


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """The float32 weights and the ids of each row's experts, both [..., k]."""
    scores = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(-1)
    chosen = (logits.float() if routing.bias is None else scores + routing.bias).topk(routing.k).indices
    weights = scores.gather(-1, chosen)
    if routing.normalise:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights if routing.scales is None else weights * routing.scales[chosen], chosen


def combine(outputs: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
    """The weighted sum of the experts' `outputs` [..., k, hidden], plus `residual`."""
    total = (outputs * weights[..., None]).sum(-2).to(outputs.dtype)
    return total if residual is None else total + residual


def _expert_matmul(x: Tensor, stacked: LinearMap, expert: int, count: int) -> Tensor:
    size = stacked.out_features // count
    outputs = range(expert * size, (expert + 1) * size)
    weight = _loaded(stacked.weight)
    bias = None if stacked.bias is None else stacked.bias[outputs.start : outputs.stop]
    if isinstance(weight, Tensor):
        return F.linear(x, weight[outputs.start : outputs.stop], bias)
    return weight.linear(x, bias, outputs)


def _loaded(weight: Tensor | PackedMatrix) -> Tensor | DequantisingMatrix:
    if not isinstance(weight, Tensor | DequantisingMatrix):
        raise TypeError("This matrix was loaded by another backend")
    return weight


def _matmul(x: Tensor, weight: Tensor | PackedMatrix, bias: Tensor | None) -> Tensor:
    weight = _loaded(weight)
    return F.linear(x.to(weight.dtype), weight, bias) if isinstance(weight, Tensor) else weight.linear(x, bias)
