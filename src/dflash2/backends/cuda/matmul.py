"""Launch the matmul for few rows, and dequantise for cuBLAS when there are many."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from dflash2.backends.base import LinearMap
from dflash2.backends.cuda.batch import check_rows
from dflash2.backends.cuda.kernels import matmul as kernels
from dflash2.backends.cuda.tiling import padded, processors, tiles
from dflash2.backends.cuda.weights import Operand

FEW_ROWS = 128  # with more, a matmul is bound by arithmetic, at which cuBLAS is better
DEQUANTISED_WEIGHTS = 1 << 25  # at once, for cuBLAS

_TILE_OUTPUTS = 64
_TILE_INPUTS = 256  # a split has a multiple of these, so it begins with a block of scales
_STEP_BYTES = 256  # of a row of activations. With more, too few programs would fit on a processor
_PROGRAMS_PER_PROCESSOR = 4
_MAX_SPLITS = 8
_MAX_SHARED_TILES = 1 << 16
_DEQUANTISED_ROWS = 16  # in one program


class FusedMatmul:
    """Several matrices in one launch, with their biases and a residual or SwiGLU. Calls must not overlap in time."""

    def __init__(self, device: torch.device) -> None:
        self._programs = _PROGRAMS_PER_PROCESSOR * processors(device)
        self._arrivals = torch.zeros(_MAX_SHARED_TILES, dtype=torch.int32, device=device)

    def __call__(
        self, x: Tensor, maps: Sequence[LinearMap], residual: Tensor | None = None, *, swiglu: bool = False
    ) -> list[Tensor]:
        operands = [Operand.of(each.weight) for each in maps]
        traits = tuple(operand.traits for operand in operands)
        rows = x.shape[:-1].numel()
        outputs = [x.new_empty(*x.shape[:-1], each.outputs) for each in traits[swiglu:]]
        for each in traits:
            check_rows(x, rows, [each.inputs])
            if residual is not None:
                check_rows(residual, rows, [each.outputs])

        first_tiles = tuple(accumulate((tiles(each.outputs, _TILE_OUTPUTS) for each in traits), initial=0))
        # A matrix with few outputs splits its inputs too. The number of rows has no say in that.
        splits = min(_MAX_SPLITS, max(1, self._programs // first_tiles[-1]))
        share = tiles(x.shape[-1], splits * _TILE_INPUTS) * _TILE_INPUTS
        tile_rows = min(64, padded(rows))
        grid = first_tiles[-1], tiles(x.shape[-1], share), tiles(rows, tile_rows)
        shared_tiles = grid[0] * grid[2] if swiglu or grid[1] > 1 else 0
        assert shared_tiles <= _MAX_SHARED_TILES
        partials = x.new_empty(shared_tiles * grid[1] * tile_rows * _TILE_OUTPUTS, dtype=torch.float32)
        kernels.matmul[grid](
            tuple(_in_stored_order(x, operand) for operand in operands),
            tuple(operand.tensors for operand in operands),
            tuple(each.bias for each in maps),
            tuple(outputs * 2 if swiglu else outputs),
            None if residual is None else residual.contiguous(),
            partials,
            self._arrivals,
            rows,
            TRAITS=traits,
            TILES=first_tiles,
            SWIGLU=swiglu,
            SPLITS=grid[1],
            SHARE=share,
            BLOCK_M=tile_rows,
            BLOCK_N=_TILE_OUTPUTS,
            BLOCK_K=_STEP_BYTES // x.itemsize,
            num_stages=3,
        )
        return outputs


def grouped_linear(x: Tensor, stacked: LinearMap, order: Tensor, bounds: Tensor) -> Tensor:
    """[choices, an expert's outputs]. Expert `e` has the choices `order[bounds[e] : bounds[e + 1]]`.

    A choice is one row's use of one expert. Each row of `x` is the input of as many consecutive choices.
    """
    operand = Operand.of(stacked.weight)
    rows = check_rows(x, 0, [operand.traits.inputs])
    count = len(bounds) - 1
    outputs = operand.traits.outputs // count
    out = x.new_empty(len(order), outputs)
    kernels.grouped_matmul[tiles(outputs, _TILE_OUTPUTS), 1, count](
        _in_stored_order(x, operand),
        operand.tensors,
        order,
        bounds,
        out,
        rows,
        TRAITS=operand.traits,
        OUTPUTS=outputs,
        CHOICES=len(order) // rows,
        BLOCK_M=min(64, padded(tiles(len(order), count))),
        BLOCK_N=_TILE_OUTPUTS,
        BLOCK_K=_STEP_BYTES // x.itemsize,
        num_stages=3,
    )
    return out


def dequantised_linear(x: Tensor, operand: Operand, bias: Tensor | None) -> Tensor:
    """cuBLAS on a few outputs at a time, so that a matrix is never whole in floats."""
    outputs = operand.traits.outputs
    rows = _in_stored_order(x, operand).view(-1, x.shape[-1])
    out = x.new_empty(len(rows), outputs)
    step = tiles(DEQUANTISED_WEIGHTS, operand.traits.inputs * _TILE_OUTPUTS) * _TILE_OUTPUTS
    for first in range(0, outputs, step):
        part = out[:, first : first + step]
        torch.mm(rows, dequantise(operand, x.new_empty(part.shape[1], operand.traits.inputs), first=first).T, out=part)
    if bias is not None:
        out += bias
    return out.view(*x.shape[:-1], outputs)


def dequantise(operand: Operand, out: Tensor, *, ids: Tensor | None = None, first: int = 0) -> Tensor:
    """Fill `out`, [..., stored inputs], with the rows in `ids`, or else with those from `first` on."""
    count = out.shape[:-1].numel()
    kernels.dequantise[tiles(out.shape[-1], _TILE_INPUTS), tiles(count, _DEQUANTISED_ROWS)](
        operand.tensors, ids, out, first, count, operand.traits, _DEQUANTISED_ROWS, _TILE_INPUTS
    )
    return out


def _in_stored_order(x: Tensor, operand: Operand) -> Tensor:
    return x.contiguous() if operand.input_order is None else x.index_select(-1, operand.input_order)
