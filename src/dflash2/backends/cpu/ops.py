"""The ops on our CPU kernels. Activations are float32, and weights keep the format in which they were stored.

A row's result is the same to the bit whatever else is in the pass, and however many threads run it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dflash2.backends.base import ACTIVATIONS, Activation, Capabilities, Experts, Function, LinearMap, Ops, Routing
from dflash2.backends.cpu import _kernels
from dflash2.backends.cpu.arena import Arena
from dflash2.backends.cpu.attention import NativeKVCache
from dflash2.backends.cpu.gated_delta import NativeStates
from dflash2.backends.cpu.graph import CapturedFunction, Launcher, address
from dflash2.backends.cpu.peaks import PeakMeter
from dflash2.backends.cpu.repack import RepackedMatrix
from dflash2.backends.eager.ops import EagerOps
from dflash2.backends.kv_cache import AttentionShape
from dflash2.backends.recurrent import GatedDeltaShape
from dflash2.weights.formats import INT8
from dflash2.weights.matrix import Weight, quantise


def instruction_sets() -> dict[str, _kernels.Kernels]:
    """The kernel sets that this processor can run, by name, best first."""
    return {kernels.name: kernels for kernels in _kernels.available()}


class NativeOps(Ops):
    """With `int8`, float matrices are rounded to int8 as they are loaded."""

    # The kernels reach full speed on few rows, and the activations of a short chunk stay in the CPU cache.
    capabilities = Capabilities(batch_invariant=True, prefill_chunk=96, repacks_weights=True)
    device = torch.device("cpu")
    dtype = torch.float32

    # These run on torch, as in the eager backend.
    put_rows = staticmethod(EagerOps.put_rows)
    sample = staticmethod(EagerOps.sample)
    gumbel = staticmethod(EagerOps.gumbel)

    def __init__(self, name: str, *, int8: bool = False, kv_dtype: torch.dtype | None = None) -> None:
        self.kv_dtype = kv_dtype or self.dtype
        self.name = name
        self._int8 = int8
        self._launch = Launcher(instruction_sets()[name])
        self._arena = Arena()

    def load_matrix(self, weight: Weight, *, exact: bool = False) -> RepackedMatrix:
        if self._int8 and not exact and isinstance(weight, Tensor):
            weight = quantise(weight, INT8)
        return RepackedMatrix(weight, self._launch, self._arena, exact=exact)

    def cache(self, layers: Sequence[AttentionShape]) -> NativeKVCache:
        return NativeKVCache(layers, self._launch, self.kv_dtype)

    def states(self, layers: Sequence[GatedDeltaShape]) -> NativeStates:
        return NativeStates(layers, self._launch)

    def capture(self, function: Function) -> Function:
        return CapturedFunction(self._launch, function)

    def peak_meter(self, size: int) -> PeakMeter:
        return PeakMeter(self._launch, size)

    def linear(self, x: Tensor, *maps: LinearMap, residual: Tensor | None = None) -> list[Tensor]:
        if len(maps) > 3:  # the most in one step of a program
            return self.linear(x, *maps[:2], residual=residual) + self.linear(x, *maps[2:], residual=residual)
        outputs = [self._launch.empty(*x.shape[:-1], each.out_features) for each in maps]
        inputs = self._matmul_inputs(x, maps)
        matmuls = [_matmul(*each, residual) for each in zip(maps, inputs, outputs, strict=True)]
        self._launch("linear", x.shape[:-1], matmuls)
        return outputs

    def swiglu(self, x: Tensor, gate: LinearMap, up: LinearMap, activation: Activation = "silu") -> Tensor:
        out = self._launch.empty(*x.shape[:-1], gate.out_features)
        gate_input, up_input = self._matmul_inputs(x, (gate, up))
        self._launch(
            "swiglu",
            x.shape[:-1],
            _matmul(gate, gate_input, out),
            _matmul(up, up_input, out),
            ACTIVATIONS.index(activation),
        )
        return out

    def experts(
        self, x: Tensor, logits: Tensor, experts: Experts, routing: Routing, residual: Tensor | None = None
    ) -> Tensor:
        *rows, hidden = x.shape
        count = experts.down_proj.out_features // hidden
        k = routing.k
        if not 0 < k <= count:
            raise ValueError(f"There are no top {k} of {count} experts")
        _check_shape(logits, (*rows, count))
        _check_shape(residual, x.shape)
        for of_experts in (routing.bias, routing.scales):
            _check_shape(of_experts, (count,))
        # `routes` holds only addresses, so these buffers must stay referenced until the last launch.
        tables = [self._launch.empty(*rows, size, dtype=torch.int64) for size in (k, k, 3 * k, 1)]
        routes = _kernels.Routes(count, k, *(address(each, torch.int64) for each in tables))
        weights = self._launch.empty(*rows, k)
        tensors = (
            *map(address, (logits, routing.bias, routing.scales)),
            address(tables[0], torch.int64),
            address(weights),
        )
        self._launch("route", rows, *tensors, count, k, routing.sigmoid, routing.normalise)
        self._launch("sort_choices", rows, routes)

        first = [experts.gate_proj, experts.up_proj] if experts.gate_proj else [experts.up_proj]
        forms = self._matmul_inputs(x, first)
        in_order = {form: self._dispatch(form, routes, k) for form in set(forms)}
        inner = self._expert_matmul([in_order[form] for form in forms], first, routes, count, experts.activation)
        if not experts.gate_proj:
            inner = self.gate(inner, inner, experts.activation)
        down = (experts.down_proj,)
        outputs = self._expert_matmul(self._matmul_inputs(inner, down), down, routes, count, experts.activation)

        out = self._launch.empty(*x.shape)
        _check_shape(outputs, (*rows, k, hidden))
        self._launch("combine", rows, routes, *map(address, (weights, outputs, residual, out)), hidden)
        return out

    def take_rows(self, table: LinearMap, ids: Tensor) -> Tensor:
        matrix = _repacked(table)
        out = self._launch.empty(*ids.shape, table.in_features)
        self._launch("take_rows", ids.shape, matrix.native, address(ids, torch.int64), address(out))
        return self._gather(out, matrix.inverse_order)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        _check_shape(weight, x.shape[-weight.ndim :])
        _check_shape(residual, x.shape)
        out = self._launch.empty(*x.shape)
        tensors = address(x), address(weight), address(out)
        self._launch("rms_norm", x.shape[:-1], *tensors, x.shape[-1], eps, address(residual), weight.shape[:-1].numel())
        return out

    def soft_cap(self, x: Tensor, scale: float, cap: float) -> Tensor:
        out = self._launch.empty(*x.shape)
        self._launch("soft_cap", x.shape[:-1], address(x), address(out), x.shape[-1], scale, cap)
        return out

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        """A 2D `x` may be some columns of a wider tensor."""
        *rows, width = x.shape
        per_row = gates.shape[-1] == 1
        _check_shape(gates, (*rows, 1) if per_row else x.shape)
        out = self._launch.empty(*x.shape)
        strided = x.ndim == 2 and x.stride(1) == 1 and x.dtype == torch.float32
        start, stride = (x.data_ptr(), x.stride(0)) if strided else (address(x), width)
        self._launch(
            "gate", rows, start, address(gates), address(out), width, stride, ACTIVATIONS.index(activation), per_row
        )
        return out

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        out = self._launch.empty(*positions.shape, 2 * len(frequencies))
        tensors = address(positions, torch.int64), address(frequencies), address(out)
        self._launch("rotation", positions.shape, *tensors, len(frequencies), scale)
        return out

    def rotate(self, x: Tensor, rotation: Tensor) -> Tensor:
        *rows, heads, head_dim = x.shape
        rotary_dim = min(rotation.shape[-1], head_dim)
        _check_shape(rotation, (*rows, rotary_dim))
        out = self._launch.empty(*x.shape)
        self._launch("rotate", rows, address(x), address(rotation), address(out), heads, rotary_dim // 2, head_dim)
        return out

    def convolve(self, x: Tensor, base: Tensor, dynamic: Tensor, side: int, residual: Tensor | None = None) -> Tensor:
        blocks, block_size, hidden = x.shape
        taps, groups = dynamic.shape[-2:]
        _check_shape(base, (2, taps, hidden))
        _check_shape(dynamic, (blocks, block_size, 2, taps, groups))
        out = self._launch.empty(*x.shape)
        own_side = address(dynamic) + side * taps * groups * dynamic.itemsize
        tensors = address(x), address(base[side]), own_side, address(residual), address(out)
        self._launch("convolve", (blocks, block_size), *tensors, block_size, taps, hidden, groups)
        return out

    def pair_scores(self, gates: Tensor, anchors: Tensor, candidates: Tensor, codes: Sequence[Tensor]) -> Tensor:
        if codes[0].dtype != torch.bfloat16:
            return EagerOps.pair_scores(gates, anchors, candidates, codes)
        blocks, drafts, k = candidates.shape
        rank = gates.shape[-1]
        out = self._launch.empty(blocks, drafts, k, k)
        entries = [address(each, torch.int64) for each in (anchors, candidates)]
        tables = [address(table, torch.bfloat16) for table in codes]
        self._launch("pair_scores", (blocks, drafts), address(gates), *entries, *tables, address(out), drafts, k, rank)
        return out

    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        *rows, width = x.shape
        if not 0 < k <= width:
            raise ValueError(f"There are no top {k} of {width} values")
        values = self._launch.empty(*rows, k)
        indices = self._launch.empty(*rows, k, dtype=torch.int64)
        self._launch("top_k", rows, address(x), address(values), address(indices, torch.int64), width, k)
        return values, indices

    def _matmul_inputs(self, x: Tensor, maps: Sequence[LinearMap]) -> list[Tensor]:
        """`x` in the form in which each map's matmul reads it. Each form is made once."""
        forms: dict[tuple[int, int], Tensor] = {}
        inputs = []
        for matrix in map(_repacked, maps):
            _check_shape(x, (*x.shape[:-1], matrix.shape[1]))
            key = (matrix.native.activation_type, id(matrix.input_order))
            if key not in forms:
                forms[key] = self._quantise(self._gather(x, matrix.input_order), matrix.native)
            inputs.append(forms[key])
        return inputs

    def _dispatch(self, x: Tensor, routes: _kernels.Routes, k: int) -> Tensor:
        """[..., k, width]: a copy of each row for each of its choices, sorted by expert through the whole tensor."""
        *rows, width = x.shape
        out = self._launch.empty(*rows, k, width, dtype=x.dtype)
        self._launch("dispatch", rows, routes, address(x, x.dtype), address(out, x.dtype), width * x.itemsize)
        return out

    def _expert_matmul(
        self,
        inputs: Sequence[Tensor],
        maps: Sequence[LinearMap],
        routes: _kernels.Routes,
        count: int,
        activation: Activation,
    ) -> Tensor:
        """Each sorted row through its own expert of one map, or through the SwiGLU of two."""
        out = self._launch.empty(*inputs[0].shape[:-1], maps[0].out_features // count)
        matmuls = [_matmul(each, x, out, experts=count) for each, x in zip(maps, inputs, strict=True)]
        self._launch("expert_matmul", out.shape[:-2], routes, matmuls, ACTIVATIONS.index(activation))
        return out

    def _gather(self, x: Tensor, order: Tensor | None) -> Tensor:
        if order is None:
            return x
        out = self._launch.empty(*x.shape)
        self._launch("gather", x.shape[:-1], address(x), address(order, torch.int64), address(out), x.shape[-1])
        return out

    def _quantise(self, x: Tensor, matrix: _kernels.Matrix) -> Tensor:
        if not matrix.activation_type:
            return x
        out = self._launch.empty(*x.shape[:-1], matrix.activation_bytes, dtype=torch.uint8)
        self._launch("quantise", x.shape[:-1], matrix, address(x), address(out, torch.uint8))
        return out


def _repacked(linear: LinearMap) -> RepackedMatrix:
    weight: object = linear.weight
    if not isinstance(weight, RepackedMatrix) or weight.shape != (linear.out_features, linear.in_features):
        raise TypeError("This matrix was loaded by another backend, or in another shape")
    return weight


def _matmul(
    linear: LinearMap, x: Tensor, out: Tensor, residual: Tensor | None = None, *, experts: int = 1
) -> tuple[_kernels.Matrix, int, int, int, int]:
    """The fields of a `Matmul` in csrc/kernels.h."""
    matrix = _repacked(linear).native
    _check_shape(out, (*x.shape[:-1], linear.out_features // experts))
    _check_shape(residual, out.shape)
    x_dtype = torch.uint8 if matrix.activation_type else torch.float32
    return matrix, address(x, x_dtype), address(linear.bias), address(residual), address(out)


def _check_shape(tensor: Tensor | None, shape: Sequence[int]) -> None:
    """Kernels take addresses, so a wrong shape would make them read or write outside a tensor."""
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"A kernel needs a tensor of shape {list(shape)}, not {list(tensor.shape)}")
