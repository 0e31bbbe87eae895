"""Quantised matrices in the layout of our Triton matmul, and what it is compiled for."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from dflash2.backends.bit_packed import DequantisingMatrix
from dflash2.backends.cuda.tiling import TRITON_TYPES, tiles
from dflash2.weights.formats import E4M3_LEVELS, WeightFormat
from dflash2.weights.matrix import QuantisedMatrix, QuantisedRows, Weight, dequantise

TILE_OUTPUTS = 64
TILE_INPUTS = 256


@dataclass(frozen=True)
class Traits:
    """A `WeightFormat` as plain numbers. Counts are for one row of a tile, and places count a tile's 32-bit words."""

    bits: int
    low_bits: int  # in the first plane
    field_bits: int  # that a code has once the kernel has joined its planes
    blocks: int
    block_terms: int  # 2 if each scale is followed by an offset or by padding
    groups: int
    scale_type: tl.dtype
    zero: int
    offsets: bool
    zero_points: bool
    e4m3_codes: bool
    e4m3_groups: bool
    # In units of its step, a table's first half is negative and its second positive. Byte i has the size of each half's
    # level for the code whose low three bits are i.
    table_step: float
    negative_levels: int
    positive_levels: int
    high_bits_at: int
    blocks_at: int
    group_scales_at: int
    group_offsets_at: int
    words: int


class TritonMatrix(DequantisingMatrix):
    """Tiles of 64 outputs by 256 inputs, in the order in which the matmul reads them. Edges are padded with zeros.

    A tile holds the planes of its codes, and then the other terms of `QuantisedRows`, each row by row. A plane has 8,
    4, 2 or 1 bits of each code, placed so that one shift and one mask move them into the fields of a word.

    The eager backend can compute with it too, which lets it check these kernels on the same weights.
    """

    def __init__(self, weight: QuantisedMatrix, device: torch.device) -> None:
        super().__init__(weight, device)
        self._format = format = weight.format
        outputs, inputs = weight.shape
        # A block that reaches into several tiles has its scale in each.
        self._block_size = TILE_INPUTS if format.block_size >= inputs else math.gcd(format.block_size, TILE_INPUTS)
        self.traits, self._sizes = _layout(format, self._block_size)
        shape = tiles(outputs, TILE_OUTPUTS), tiles(inputs, TILE_INPUTS), self.traits.words
        self.words = torch.zeros(shape, dtype=torch.int32, device=device)
        self._write(0, weight)

    @property
    def nbytes(self) -> int:
        return self.words.nbytes

    @property
    def _parts(self) -> list[Tensor]:
        """Views of `words`, each [tiles of outputs, TILE_OUTPUTS, tiles of inputs, bytes]."""
        parts = self.words.view(torch.uint8).split([TILE_OUTPUTS * size for size in self._sizes if size], -1)
        return [part.unflatten(2, (TILE_OUTPUTS, -1)).transpose(1, 2) for part in parts]

    def _write(self, first: int, rows: Weight) -> None:
        assert isinstance(rows, QuantisedMatrix)
        device = self.words.device
        steps = self.words.shape[1]
        blocks = torch.arange(0, steps * TILE_INPUTS, self._block_size, device=device) // self._format.block_size
        for start, chunk in rows.chunks(device):
            codes, scales, offsets, *group_terms = chunk
            values = self._to_planes(F.pad(codes, (0, -codes.shape[1] % TILE_INPUTS)))
            terms = torch.stack([scales, scales if offsets is None else offsets][: self.traits.block_terms], -1)
            values.append(terms[:, blocks.clamp(max=scales.shape[1] - 1)].flatten(1))
            values += [each.view(torch.uint8) for each in group_terms if each is not None]
            ids = torch.arange(first + start, first + start + len(codes), device=device)
            where = ids // TILE_OUTPUTS, ids % TILE_OUTPUTS
            for part, value in zip(self._parts, values, strict=True):
                data = value.contiguous().view(torch.uint8)
                part[where] = F.pad(data, (0, steps * part.shape[3] - data.shape[1])).unflatten(1, (steps, -1))

    def _dequantise(self, which: slice | Tensor) -> Tensor:
        format = self._format
        device = self.words.device
        ids = torch.arange(which.start, which.stop, device=device) if isinstance(which, slice) else which
        values = (part[ids // TILE_OUTPUTS, ids % TILE_OUTPUTS].flatten(1) for part in self._parts)
        codes = self._from_plane(next(values), self.traits.low_bits)
        if high_bits := format.bits - self.traits.low_bits:
            codes |= self._from_plane(next(values), high_bits) << self.traits.low_bits
        terms = next(values).view(format.scale_dtype).unflatten(1, (-1, self.traits.block_terms))
        group_terms = (each.view(format.group_dtype) for each in values)
        rows = QuantisedRows(codes, terms[..., 0], terms[..., 1] if format.offsets else None, *group_terms)
        return dequantise(replace(format, block_size=self._block_size), rows)[:, : self.shape[1]]

    def _to_planes(self, codes: Tensor) -> list[Tensor]:
        planes = []
        for bits in filter(None, (self.traits.low_bits, self.traits.bits - self.traits.low_bits)):
            by_word = (codes & 2**bits - 1).unflatten(
                1, (-1, self.traits.field_bits // bits, 32 // self.traits.field_bits)
            )
            by_byte = by_word.mT.flatten(1).unflatten(1, (-1, 8 // bits))
            planes.append((by_byte << self._shifts(bits)).sum(-1, dtype=torch.uint8))
            codes = codes >> bits
        return planes

    def _from_plane(self, plane: Tensor, bits: int) -> Tensor:
        codes = (plane[..., None] >> self._shifts(bits)).flatten(1) & 2**bits - 1
        return codes.unflatten(1, (-1, 32 // self.traits.field_bits, self.traits.field_bits // bits)).mT.flatten(1)

    def _shifts(self, bits: int) -> Tensor:
        return torch.arange(0, 8, bits, dtype=torch.uint8, device=self.words.device)


def _layout(format: WeightFormat, block_size: int) -> tuple[Traits, list[int]]:
    """Also the bytes that one row of a tile has in each part."""
    low_bits = 1 << format.bits.bit_length() - 1
    blocks = TILE_INPUTS // block_size
    groups = TILE_INPUTS // format.group_size if format.group_size else 0
    sizes = [TILE_INPUTS * bits // 8 for bits in (low_bits, format.bits - low_bits)]
    # Triton loads ahead only where each thread takes four bytes or more.
    block_terms = 2 if format.offsets or (blocks < 4 and format.scale_dtype.itemsize == 2) else 1
    sizes += [blocks * block_terms * format.scale_dtype.itemsize, groups, groups if format.offsets else 0]
    table = None if format.table == E4M3_LEVELS else format.table
    traits = Traits(
        format.bits,
        low_bits,
        4 if table else 8,
        blocks,
        block_terms,
        groups,
        TRITON_TYPES[format.scale_dtype],
        format.zero,
        bool(format.offsets),
        format.offsets == "zero points",
        format.table == E4M3_LEVELS,
        format.group_dtype == torch.float8_e4m3fn,
        *(_byte_tables(table) if table else (0, 0, 0)),
        *accumulate(size * TILE_OUTPUTS // 4 for size in sizes),
    )
    return traits, sizes


def _byte_tables(table: tuple[float, ...]) -> tuple[float, int, int]:
    half = len(table) // 2
    step = math.copysign(1 / max(float(level).as_integer_ratio()[1] for level in table), table[half + 1])
    sizes = [int(level / step) * (-1 if code < half else 1) for code, level in enumerate(table)]
    assert all(0 <= size < 128 for size in sizes)
    shifted = [size << code % 8 * 8 for code, size in enumerate(sizes)]
    return step, sum(shifted[:half]), sum(shifted[half:])
