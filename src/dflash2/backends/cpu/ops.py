"""The primitives on our CPU kernels: float32 arithmetic on weights kept as they were stored.

A row's result is the same to the bit whatever else is in the pass, and however many threads run it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dflash2 import _kernels
from dflash2.backends.base import Function
from dflash2.backends.cpu.arena import Arena
from dflash2.backends.cpu.attention import NativeKVCache
from dflash2.backends.cpu.gated_delta import NativeStates
from dflash2.backends.cpu.graph import CapturedFunction, Launcher, address
from dflash2.backends.cpu.repack import GROUP, QUANTISED_GROUP_BYTES, byte_shape, pack
from dflash2.backends.eager.ops import EagerOps
from dflash2.config.model import ModelConfig, RecurrentConfig
from dflash2.core import Capabilities, LinearMap

_STORAGE = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.uint8: 3}


def instruction_sets() -> dict[str, _kernels.Kernels]:
    """The kernel sets that this processor can run, by name, best first."""
    return {kernels.name: kernels for kernels in _kernels.available()}


class NativeOps(EagerOps):
    """With `int8`, matrices are rounded to bytes as they are placed."""

    # The kernels reach full speed on few rows, and the activations of a short chunk stay in the CPU cache.
    capabilities = Capabilities(batch_invariant=True, prefill_chunk=96, repacks_weights=True)

    def __init__(self, name: str, *, int8: bool = False) -> None:
        super().__init__("cpu", torch.float32)
        self.name, self._int8 = name, int8
        self._launch = Launcher(instruction_sets()[name])
        self._arena = Arena()

    def load_matrix(self, weight: Tensor, *, exact: bool = False) -> Tensor:
        width, (outputs, inputs) = self._launch.kernels.panel_width, weight.shape
        if self._int8 and not exact:
            return pack(weight, self._arena.zeros(byte_shape(outputs, inputs, width), torch.uint8))
        return pack(weight, self._arena.zeros((-(-outputs // width), inputs, width), weight.dtype))

    def cache(self, config: ModelConfig) -> NativeKVCache:
        return NativeKVCache(config, self._launch)

    def states(self, config: RecurrentConfig) -> NativeStates:
        return NativeStates(config, self._launch)

    def capture(self, function: Function) -> Function:
        return CapturedFunction(self._launch, function)

    def linear(self, x: Tensor, *maps: LinearMap, residual: Tensor | None = None) -> list[Tensor]:
        outputs = [self._launch.empty(*x.shape[:-1], each.out_features) for each in maps]
        products = [_product(x, each, residual, out) for each, out in zip(maps, outputs, strict=True)]
        x = self._as_read_by(x, *maps)
        self._launch("linear", x.shape[:-1], address(x, x.dtype), products)
        return outputs

    def swiglu(self, x: Tensor, gate: LinearMap, up: LinearMap) -> Tensor:
        out = self._launch.empty(*x.shape[:-1], gate.out_features)
        products = _product(x, gate, None, out), _product(x, up, None, out)
        x = self._as_read_by(x, gate, up)
        self._launch("swiglu", x.shape[:-1], address(x, x.dtype), *products)
        return out

    def take_rows(self, table: LinearMap, ids: Tensor) -> Tensor:
        out = self._launch.empty(*ids.shape, table.in_features)
        self._launch("take_rows", ids.shape, _matrix(table), address(ids, torch.int64), address(out))
        return out

    def put_rows(self, table: LinearMap, first: int, rows: Tensor) -> None:
        width, end = self._launch.kernels.panel_width, first + len(rows)
        panels = slice(first // width, -(-end // width))
        around = self.take_rows(table, torch.arange(panels.start * width, min(panels.stop * width, table.out_features)))
        around[first % width :][: len(rows)] = rows
        pack(around, table.weight.data[panels])

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self._launch.empty(*x.shape)
        assert weight.shape == x.shape[-1:]
        self._launch("rms_norm", x.shape[:-1], address(x), address(weight), address(out), x.shape[-1], eps)
        return out

    def gate(self, x: Tensor, gates: Tensor, *, silu: bool = False) -> Tensor:
        out = self._launch.empty(*x.shape)
        assert gates.shape == x.shape
        self._launch("gate", x.shape[:-1], address(x), address(gates), address(out), x.shape[-1], silu)
        return out

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        out = self._launch.empty(*positions.shape, 2 * len(frequencies))
        tensors = address(positions, torch.int64), address(frequencies), address(out)
        self._launch("rotation", positions.shape, *tensors, len(frequencies), scale)
        return out

    def rotate(self, x: Tensor, rotation: Tensor) -> Tensor:
        *rows, heads, head_dim = x.shape
        out, turned = self._launch.empty(*x.shape), rotation.shape[-1]
        assert rotation.shape == (*rows, min(turned, head_dim))
        self._launch("rotate", rows, address(x), address(rotation), address(out), heads, turned // 2, head_dim)
        return out

    def convolve(self, x: Tensor, base: Tensor, dynamic: Tensor, side: int, residual: Tensor | None = None) -> Tensor:
        blocks, block_size, hidden = x.shape
        taps, groups = dynamic.shape[-2:]
        out = self._launch.empty(*x.shape)
        assert (base.shape, dynamic.shape[:3]) == ((2, taps, hidden), (blocks, block_size, 2))
        own_side = address(dynamic) + side * taps * groups * dynamic.itemsize
        tensors = address(x), address(base[side]), own_side, address(residual), address(out)
        self._launch("convolve", (blocks, block_size), *tensors, block_size, taps, hidden, groups)
        return out

    def pair_scores(self, gates: Tensor, anchors: Tensor, candidates: Tensor, codes: Sequence[Tensor]) -> Tensor:
        if codes[0].dtype != torch.bfloat16:
            return super().pair_scores(gates, anchors, candidates, codes)
        (blocks, drafts, k), rank = candidates.shape, gates.shape[-1]
        out = self._launch.empty(blocks, drafts, k, k)
        entries = [address(each, torch.int64) for each in (anchors, candidates)]
        tables = [address(table, torch.bfloat16) for table in codes]
        self._launch("pair_scores", (blocks, drafts), address(gates), *entries, *tables, address(out), drafts, k, rank)
        return out

    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        *rows, width = x.shape
        assert 0 < k <= width
        values, indices = self._launch.empty(*rows, k), self._launch.empty(*rows, k, dtype=torch.int64)
        self._launch("top_k", rows, address(x), address(values), address(indices, torch.int64), width, k)
        return values, indices

    def _as_read_by(self, x: Tensor, *maps: LinearMap) -> Tensor:
        """`x` as it is, or quantised for int8 weights."""
        (quantised,) = {each.weight.dtype == torch.uint8 for each in maps}
        assert x.dtype == torch.float32
        if not quantised:
            return x
        *rows, width = x.shape
        out = self._launch.empty(*rows, -(-width // GROUP) * QUANTISED_GROUP_BYTES, dtype=torch.uint8)
        self._launch("quantise", rows, address(x), address(out, torch.uint8), width)
        return out


def _matrix(weights: LinearMap) -> _kernels.Matrix:
    panels = weights.weight
    return _kernels.Matrix(panels.data_ptr(), _STORAGE[panels.dtype], weights.out_features, weights.in_features)


def _product(
    x: Tensor, weights: LinearMap, residual: Tensor | None, out: Tensor
) -> tuple[_kernels.Matrix, int, int, int]:
    assert (weights.in_features, weights.out_features) == (x.shape[-1], out.shape[-1])
    assert residual is None or residual.shape == out.shape
    return _matrix(weights), address(weights.bias), address(residual), address(out)
