"""Launch the matmul for few rows, and dequantise for cuBLAS when there are many."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dflash2.backends.base import ROW_TILES, LinearMap
from dflash2.backends.cuda.batch import check_rows
from dflash2.backends.cuda.card import card, launch, launch_options
from dflash2.backends.cuda.kernels import matmul as kernels
from dflash2.backends.cuda.tiling import tiles
from dflash2.backends.cuda.weights import TILE_INPUTS, TILE_OUTPUTS, Traits, TritonMatrix
from dflash2.weights.packed import PackedMatrix

FEW_ROWS = 128  # with more, a matmul is bound by arithmetic, at which cuBLAS is better
DEQUANTISED_WEIGHTS = 1 << 25  # at once, for cuBLAS

_EXPERT_ROWS = 16  # at once
_MATRICES = 4  # in one launch
_MAX_TILES = 1 << 16
_STAGES = 3
_FLOAT_STEP = 128  # inputs
_FEWEST_STEPS = 2  # for one program


@dataclass(frozen=True)
class Tiling:
    """What the matmul is compiled for, beside its format."""

    rows: int
    inputs: int  # in one step
    even: bool  # whether the inputs are a whole number of steps
    paired: bool  # whether weights are dequantised two at a time
    parts: int  # the partial sums that are loaded at once
    # Pairs of weights come out in another order than the inputs. `x` is permuted to match, in runs of `run` inputs:
    # as it is loaded with `gather`, and otherwise in registers, as Hopper's wide products need.
    gather: bool
    run: int

    @classmethod
    def of(cls, x: Tensor, rows: int, traits: Traits | None) -> "Tiling":
        size = next((size for size in ROW_TILES if size >= rows), ROW_TILES[-1])
        paired = x.itemsize == 2 and card().capability >= 80
        step = (TILE_INPUTS if traits else _FLOAT_STEP) if paired else card().step(x.dtype)
        wide = card().capability == 90 and size > 8
        run = 2 if wide else 8 if traits and traits.groups else 4
        return cls(size, step, x.shape[-1] % step == 0, paired, max(1, 64 // size), not wide, run)


class _Operand(NamedTuple):
    data: Tensor
    traits: Traits | None
    input_order: Tensor | None
    outputs: int
    bias: Tensor | None

    @classmethod
    def of(cls, x: Tensor, weight: Tensor | PackedMatrix, bias: Tensor | None) -> "_Operand":
        outputs, inputs = weight.shape
        check_rows(x, 0, [inputs])
        if isinstance(weight, Tensor):
            return cls(weight.contiguous(), None, None, outputs, bias)
        if not isinstance(weight, TritonMatrix):
            raise TypeError("This matrix was loaded by another backend")
        return cls(weight.words, weight.traits, weight.input_order, outputs, bias)

    @property
    def kind(self) -> object:
        """Matrices of one kind can share a launch."""
        return self.traits, self.data.dtype, id(self.input_order)


class FusedMatmul:
    """One launch for all matrices of a format, with their biases and an epilogue. Calls must not overlap in time."""

    def __init__(self, device: torch.device) -> None:
        self._arrivals = torch.zeros(_MAX_TILES, dtype=torch.int32, device=device)
        self._resident: dict[object, int] = {}

    def linear(self, x: Tensor, maps: Sequence[LinearMap], residual: Tensor | None) -> list[Tensor]:
        operands = [_Operand.of(x, each.weight, each.bias) for each in maps]
        outputs = [x.new_empty(*x.shape[:-1], each.outputs) for each in operands]
        epilogue = kernels.PLAIN if residual is None else kernels.RESIDUAL
        for kind in dict.fromkeys(each.kind for each in operands):
            alike = [pair for pair in zip(operands, outputs, strict=True) if pair[0].kind == kind]
            self._launch(x, alike, epilogue.value, residual)
        return outputs

    def swiglu(self, x: Tensor, *maps: LinearMap) -> Tensor:
        gate, up = (_Operand.of(x, each.weight, each.bias) for each in maps)
        out = x.new_empty(*x.shape[:-1], up.outputs)
        if gate.kind == up.kind:
            self._launch(x, [(gate, out), (up, out)], kernels.SWIGLU.value, None)
        else:
            self._launch(x, [(up, out)], kernels.GATED.value, self.linear(x, maps[:1], None)[0])
        return out

    def _launch(self, x: Tensor, jobs: list[tuple[_Operand, Tensor]], epilogue: int, other: Tensor | None) -> None:
        first = jobs[0][0]
        rows = x.shape[:-1].numel()
        x = _in_stored_order(x, first.input_order)
        if other is not None:
            for operand, _ in jobs:
                check_rows(other, rows, [operand.outputs])
        tiling = Tiling.of(x, rows, first.traits)
        count = sum(tiles(operand.outputs, TILE_OUTPUTS) for operand, _ in jobs)
        blocks = tiles(rows, tiling.rows)
        assert len(jobs) <= _MATRICES
        assert count * blocks <= _MAX_TILES
        # Whatever is absent has a stand-in of its type, so that no other kernel is compiled for it.
        operands, outputs = zip(*(jobs * _MATRICES)[:_MATRICES], strict=True)
        arguments = {
            "x": x,
            "matrices": tuple(each.data for each in operands),
            "widths": tuple(each.outputs for each in operands),
            "biases": tuple(x if each.bias is None else each.bias for each in operands),
            "outputs": outputs,
            "other": x if other is None else other.contiguous(),
            "arrivals": self._arrivals,
            "inputs": x.shape[-1],
            "rows": rows,
            "tiles": count,
            "biased": sum(1 << index for index, each in enumerate(operands) if each.bias is not None),
            "epilogue": epilogue,
            "TRAITS": first.traits,
            "TILING": tiling,
            "num_stages": _STAGES,
        }
        if (key := (first.traits, x.dtype, tiling)) not in self._resident:
            kernel = kernels.matmul.warmup(
                grid=[1], partials=x.new_empty(0, dtype=torch.float32), **arguments, **launch_options()
            )
            self._resident[key] = card().resident_programs(kernel)
        steps = count * tiles(x.shape[-1], tiling.inputs)
        programs = max(1, min(self._resident[key] // blocks, steps // _FEWEST_STEPS))
        partials = x.new_empty(blocks * (count + programs) * TILE_OUTPUTS * tiling.rows, dtype=torch.float32)
        launch(kernels.matmul, programs, blocks)(partials=partials, **arguments)


def grouped_linear(x: Tensor, stacked: LinearMap, order: Tensor, bounds: Tensor) -> Tensor:
    """[choices, an expert's outputs]. Expert `e` has the choices `order[bounds[e] : bounds[e + 1]]`.

    A choice is one row's use of one expert. Each row of `x` is the input of as many consecutive choices.
    """
    operand = _Operand.of(x, stacked.weight, None)
    rows = x.shape[:-1].numel()
    count = len(bounds) - 1
    outputs = operand.outputs // count
    out = x.new_empty(len(order), outputs)
    launch(kernels.grouped_matmul, tiles(outputs, TILE_OUTPUTS) + bool(outputs % TILE_OUTPUTS), count)(
        _in_stored_order(x, operand.input_order),
        operand.data,
        stacked.bias,
        order,
        bounds,
        out,
        x.shape[-1],
        outputs,
        rows,
        len(order) // rows,
        operand.traits,
        Tiling.of(x, _EXPERT_ROWS, operand.traits),
        num_stages=_STAGES,
    )
    return out


def dequantised_linear(x: Tensor, matrix: TritonMatrix, bias: Tensor | None) -> Tensor:
    """cuBLAS on a few outputs at a time, so that a matrix is never whole in floats."""
    outputs, inputs = matrix.shape
    rows = _in_stored_order(x, matrix.input_order).view(-1, inputs)
    out = x.new_empty(len(rows), outputs)
    step = tiles(DEQUANTISED_WEIGHTS, inputs * TILE_OUTPUTS) * TILE_OUTPUTS
    for first in range(0, outputs, step):
        part = out[:, first : first + step]
        torch.mm(rows, dequantise(matrix, x.new_empty(part.shape[1], inputs), first=first).T, out=part)
    if bias is not None:
        out += bias
    return out.view(*x.shape[:-1], outputs)


def dequantise(matrix: TritonMatrix, out: Tensor, *, ids: Tensor | None = None, first: int = 0) -> Tensor:
    """Fill `out`, [..., stored inputs], with the rows in `ids`, or else with those from `first` on, a tile's first."""
    count = out.shape[:-1].numel()
    grid = tiles(count, TILE_OUTPUTS) if ids is None else count, tiles(out.shape[-1], TILE_INPUTS)
    launch(kernels.dequantise, *grid)(matrix.words, ids, out, out.shape[-1], first, count, matrix.traits)
    return out


def _in_stored_order(x: Tensor, input_order: Tensor | None) -> Tensor:
    return x.contiguous() if input_order is None else x.index_select(-1, input_order)
