"""The ops on our Triton kernels. A launch depends on shapes alone, and no op reads a value on the host."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.backends.base import Activation, Capabilities, Experts, Function, LinearMap, Norm, Ops, Routing
from dflash2.backends.cuda.attention import TritonKVCache
from dflash2.backends.cuda.batch import check_rows
from dflash2.backends.cuda.card import launch
from dflash2.backends.cuda.gated_delta import TritonStates
from dflash2.backends.cuda.kernels import rowwise as kernels
from dflash2.backends.cuda.matmul import FEW_ROWS, FusedMatmul, dequantise, dequantised_linear, grouped_linear
from dflash2.backends.cuda.tiling import padded, rows_per_program, tiles, warps
from dflash2.backends.cuda.weights import TritonMatrix
from dflash2.backends.eager.ops import EagerOps, combine, rotation_table, route
from dflash2.backends.kv_cache import AttentionShape
from dflash2.backends.recurrent import GatedDeltaShape
from dflash2.backends.transfer import indexed
from dflash2.weights.formats import INT8
from dflash2.weights.matrix import QuantisedMatrix, Weight, quantise

_ELEMENTS = 1024  # in one program of an elementwise kernel


class TritonOps(Ops):
    """It runs on a CUDA device, or on the CPU if Triton was imported with TRITON_INTERPRET=1."""

    name = "triton"

    # These run on torch, as in the eager backend.
    put_rows = staticmethod(EagerOps.put_rows)
    soft_cap = staticmethod(EagerOps.soft_cap)
    rotate = staticmethod(EagerOps.rotate)
    top_k = staticmethod(EagerOps.top_k)
    sample = staticmethod(EagerOps.sample)
    gumbel = staticmethod(EagerOps.gumbel)

    def __init__(
        self, device: torch.device | str, dtype: torch.dtype, kv_dtype: torch.dtype | None = None, *, int8: bool = False
    ) -> None:
        """With `int8`, float matrices are rounded as they are loaded."""
        self._int8 = int8
        self.device = indexed(device)
        self.dtype = dtype
        self.kv_dtype = kv_dtype or dtype
        self.capabilities = Capabilities(asynchronous=self.device.type != "cpu")
        self._matmul = FusedMatmul(self.device)

    def load_matrix(self, weight: Weight, *, exact: bool = False) -> Tensor | TritonMatrix:
        if self._int8 and not exact and isinstance(weight, Tensor):
            weight = quantise(weight.to(self.device), INT8)
        return TritonMatrix(weight, self.device) if isinstance(weight, QuantisedMatrix) else self.cast(weight)

    def cache(self, layers: Sequence[AttentionShape]) -> TritonKVCache:
        return TritonKVCache(layers, self.device, self.kv_dtype, self.dtype)

    def states(self, layers: Sequence[GatedDeltaShape]) -> TritonStates:
        return TritonStates(layers, self.device)

    def capture(self, function: Function) -> Function:
        return function

    def linear(self, x: Tensor, *maps: LinearMap, residual: Tensor | None = None) -> list[Tensor]:
        x = x.to(self.dtype)
        if _has_few_rows(x):
            return self._matmul.linear(x, maps, residual)
        outputs = [
            dequantised_linear(x, each.weight, each.bias)
            if isinstance(each.weight, TritonMatrix)
            else F.linear(x, cast(Tensor, each.weight), each.bias)
            for each in maps
        ]
        return outputs if residual is None else [out.add_(residual) for out in outputs]

    def swiglu(self, x: Tensor, gate: LinearMap, up: LinearMap, activation: Activation = "silu") -> Tensor:
        if _has_few_rows(x) and activation == "silu":
            return self._matmul.swiglu(x, gate, up)
        gates, ups = self.linear(x, gate, up)
        return self.gate(ups, gates, activation)

    def experts(
        self, x: Tensor, logits: Tensor, experts: Experts, routing: Routing, residual: Tensor | None = None
    ) -> Tensor:
        weights, chosen = route(logits, routing)
        in_order, order = chosen.flatten().sort(stable=True)
        bounds = torch.searchsorted(in_order, torch.arange(logits.shape[-1] + 1, device=x.device))
        ups = grouped_linear(x, experts.up_proj, order, bounds)
        gates = grouped_linear(x, experts.gate_proj, order, bounds) if experts.gate_proj else ups
        outputs = grouped_linear(self.gate(ups, gates, experts.activation), experts.down_proj, order, bounds)
        return combine(outputs.view(*chosen.shape, -1), weights, residual)

    def take_rows(self, table: LinearMap, ids: Tensor) -> Tensor:
        weight = table.weight
        if isinstance(weight, Tensor):
            return F.embedding(ids, weight)
        assert isinstance(weight, TritonMatrix)
        rows = dequantise(weight, ids.new_empty(*ids.shape, weight.shape[1], dtype=self.dtype), ids=ids.contiguous())
        return rows if weight.inverse_order is None else rows.index_select(-1, weight.inverse_order)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        return _rms_norm(x, weight, eps, residual, None)

    def norm_and_gate(self, x: Tensor, norm: Norm, gates: Tensor) -> Tensor:
        return _rms_norm(x, norm.weight, norm.eps, None, gates.view_as(x)).flatten(-2)

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        out = x.new_empty(x.shape)
        launch(kernels.gate, tiles(x.numel(), _ELEMENTS))(
            x.contiguous(), gates.expand_as(x).contiguous(), out, x.numel(), activation, _ELEMENTS
        )
        return out

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        return rotation_table(positions, frequencies, scale).to(self.dtype)

    def norm_and_rotate(
        self, heads: Sequence[Tensor], norms: Sequence[Norm | None], rotation: Tensor | None
    ) -> list[Tensor]:
        if rotation is None:
            return super().norm_and_rotate(heads, norms, None)
        *leading, _, head_dim = heads[0].shape
        rows = heads[0].shape[:-2].numel()
        counts = tuple(x.shape[-2] for x in heads)
        outputs = [x.new_empty(x.shape) for x in heads]
        step = rows_per_program(4 * head_dim)  # it holds four values for each channel
        launch(kernels.norm_and_rotate, tiles(rows * max(counts), step), len(heads))(
            tuple(x.contiguous() for x in heads),
            tuple(norm.weight if norm else None for norm in norms),
            tuple(outputs),
            rotation.expand(*leading, -1).contiguous(),
            rows,
            HEADS=counts,
            EPS=tuple(norm.eps if norm else 0.0 for norm in norms),
            DIM=head_dim,
            PAIRS=rotation.shape[-1] // 2,
            BLOCK_R=step,
            BLOCK_D=padded(head_dim),
        )
        return outputs

    def convolve(self, x: Tensor, base: Tensor, dynamic: Tensor, side: int, residual: Tensor | None = None) -> Tensor:
        block_size, hidden = x.shape[-2:]
        taps, groups = dynamic.shape[-2:]
        out = x.new_empty(x.shape)
        tensors = (None if each is None else each.contiguous() for each in (x, base, dynamic, residual))
        launch(kernels.convolve, tiles(x.numel(), _ELEMENTS))(
            *tensors, out, x.numel(), side, block_size, taps, hidden, groups, _ELEMENTS
        )
        return out

    def pair_scores(self, gates: Tensor, anchors: Tensor, candidates: Tensor, codes: Sequence[Tensor]) -> Tensor:
        blocks, drafts, k = candidates.shape
        out = gates.new_empty(blocks, drafts, k, k, dtype=torch.float32)
        tensors = (each.contiguous() for each in (gates, anchors, candidates, *codes))
        launch(kernels.pair_scores, blocks * drafts)(*tensors, out, drafts, k, gates.shape[-1], padded(k), BLOCK_D=64)
        return out


def _has_few_rows(x: Tensor) -> bool:
    return 0 < x.shape[:-1].numel() <= FEW_ROWS


def _rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, gates: Tensor | None) -> Tensor:
    width = weight.shape[-1]
    rows = check_rows(x, 0, [width])
    if residual is not None:
        check_rows(residual, rows, [width])
    out = x.new_empty(x.shape)
    step = rows_per_program(width)
    tensors = (None if each is None else each.contiguous() for each in (x, weight, residual, gates))
    launch(kernels.rms_norm, tiles(rows, step))(
        *tensors, out, rows, eps, width, weight.shape[:-1].numel(), step, padded(width), num_warps=warps(width)
    )
    return out
