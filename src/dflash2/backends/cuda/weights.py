"""Quantised matrices in the layout of our Triton matmul, and what it is compiled for."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.backends.bit_packed import BitPackedMatrix
from dflash2.backends.cuda.tiling import tiles
from dflash2.weights.formats import BLOCK_MULTIPLE, E4M3_LEVELS, WeightFormat
from dflash2.weights.matrix import QuantisedMatrix
from dflash2.weights.packed import PackedMatrix


@dataclass(frozen=True)
class Traits:
    """A matrix's shape and `WeightFormat`, as plain numbers. Counts are for one row."""

    outputs: int
    inputs: int
    bits: int = 0  # none for floats
    low_bits: int = 0  # in the first plane
    plane_bytes: int = 0  # for each bit of a code
    span: int = 0  # inputs that are known to share a scale and an offset
    spans: int = 0
    block_size: int = 0
    blocks: int = 0
    zero: int = 0
    zero_points: bool = False
    e4m3_codes: bool = False
    e4m3_groups: bool = False
    # A table of 16 levels is that many signed bytes, in two integers, times a step.
    table_low: int = 0
    table_high: int = 0
    table_step: float = 0

    @classmethod
    def of(cls, format: WeightFormat, outputs: int, inputs: int) -> Self:
        span = format.group_size or BLOCK_MULTIPLE
        traits = cls(
            outputs,
            inputs,
            format.bits,
            low_bits=_planes(format.bits)[0],
            plane_bytes=tiles(inputs, BLOCK_MULTIPLE) * BLOCK_MULTIPLE // 8,
            span=span,
            spans=tiles(inputs, span),
            block_size=format.block_size,
            blocks=tiles(inputs, format.block_size),
            zero=format.zero,
            zero_points=format.offsets == "zero points",
            e4m3_codes=format.table == E4M3_LEVELS,
            e4m3_groups=format.group_dtype == torch.float8_e4m3fn,
        )
        if not format.table or traits.e4m3_codes:
            return traits
        step = 0.5 if any(level % 1 for level in format.table) else 1.0
        low, high = (np.array(format.table) / step).astype(np.int8).view("<i8").tolist()
        return replace(traits, table_low=low, table_high=high, table_step=step)


class Operand(NamedTuple):
    """A matrix, as a kernel takes it."""

    tensors: tuple[Tensor | None, ...]
    traits: Traits
    input_order: Tensor | None = None

    @classmethod
    def of(cls, weight: Tensor | PackedMatrix) -> "Operand":
        if isinstance(weight, Tensor):
            return cls((weight.contiguous(),), Traits(len(weight), weight.shape[1]))
        if not isinstance(weight, TritonMatrix):
            raise TypeError("This matrix was loaded by another backend")
        return weight.operand


class TritonMatrix(BitPackedMatrix):
    """A row's codes are one or two bit planes, of 8, 4, 2 or 1 bits, so that no field straddles a word.

    The eager backend can compute with it too, which lets it check these kernels on the same weights.
    """

    def __init__(self, weight: QuantisedMatrix, device: torch.device) -> None:
        self._device = device
        super().__init__(weight, device)
        self.operand = Operand(tuple(self._rows), Traits.of(weight.format, *weight.shape), self.input_order)

    def _pack_codes(self, codes: Tensor) -> Tensor:
        codes = F.pad(codes.to(self._device), (0, -codes.shape[1] % BLOCK_MULTIPLE))
        planes = []
        for bits in _planes(self._format.bits):
            fields = (codes & (2**bits - 1)).unflatten(1, (-1, 8 // bits))
            planes.append((fields << self._shifts(bits)).sum(-1, dtype=torch.uint8))
            codes = codes >> bits
        return torch.cat(planes, 1)

    def _unpack_codes(self, packed: Tensor) -> Tensor:
        planes = _planes(self._format.bits)
        low, *high = (
            (plane[..., None] >> self._shifts(bits)).flatten(1) & (2**bits - 1)
            for plane, bits in zip(packed.split(planes[0] * self.operand.traits.plane_bytes, 1), planes, strict=True)
        )
        return low | high[0] << planes[0] if high else low

    def _shifts(self, bits: int) -> Tensor:
        return torch.arange(0, 8, bits, dtype=torch.uint8, device=self._device)


def _planes(bits: int) -> list[int]:
    """The bits of a code in each plane, lowest first."""
    low = 1 << bits.bit_length() - 1
    return [low, bits - low] if bits > low else [low]
