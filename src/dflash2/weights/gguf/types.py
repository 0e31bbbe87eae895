"""GGML's tensor types, and how the bytes of each quantised block unpack into codes and scales.

A block holds 32 or 256 consecutive weights of a row. Each function below takes an array of blocks, [rows, blocks,
bytes], and changes no value: weights/formats.py says what the codes and scales mean.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dflash2.weights import formats
from dflash2.weights.formats import WeightFormat
from dflash2.weights.gguf import codebooks
from dflash2.weights.matrix import QuantisedRows
from dflash2.weights.packing import BitField, Bytes, Packing, unpack_runs


@dataclass(frozen=True)
class FloatType:
    name: str
    dtype: torch.dtype

    def row_bytes(self, inputs: int) -> int:
        return inputs * self.dtype.itemsize


@dataclass(frozen=True)
class BlockType:
    name: str
    format: WeightFormat
    field_bytes: tuple[int, ...]
    """The size of each field of a block, in the order of `read_fields`' arguments."""
    read_fields: Callable[..., QuantisedRows]
    """With `code_fields`, it leaves the codes out."""
    code_fields: tuple[tuple[int, int, int], ...] = ()
    """The low and the high bits of the codes: which field has them, and its `width` and `span` as in `BitField`."""

    @property
    def packing(self) -> Packing | None:
        sizes = self.field_bytes
        fields = [BitField(sum(sizes[:index]), sizes[index], *layout) for index, *layout in self.code_fields]
        return Packing(sum(sizes), *fields) if fields else None

    def row_bytes(self, inputs: int) -> int:
        return inputs // self.format.block_size * sum(self.field_bytes)

    def read(self, rows: Tensor) -> QuantisedRows:
        """From the [rows, row bytes] of a file. If the type has a `packing`, those bytes stand for the codes."""
        blocks = rows.numpy().reshape(len(rows), -1, sum(self.field_bytes))
        terms = self.read_fields(*np.split(blocks, np.cumsum(self.field_bytes[:-1]), axis=-1))
        return terms._replace(codes=rows) if self.code_fields else terms


def _joined(low: Bytes, high: Bytes, low_width: int) -> Bytes:
    """Numbers from their low and their high bits. Both arguments are overwritten."""
    high *= 2**low_width
    low |= high
    return low


def _flat(values: NDArray[np.integer], dtype: torch.dtype = torch.uint8) -> Tensor:
    """[rows, blocks, bytes] as [rows, numbers], with the bytes read as `dtype`."""
    return torch.from_numpy(np.ascontiguousarray(values)).flatten(1).view(dtype)


def _half(field: Bytes) -> Tensor:
    return torch.from_numpy(field.view(np.float16)[..., 0].copy())


def _scale(d: Bytes, *_: Bytes) -> QuantisedRows:
    return QuantisedRows(torch.empty(0), _half(d))


def _scale_and_offset(d: Bytes, m: Bytes, *_: Bytes) -> QuantisedRows:
    return _scale(d)._replace(offsets=_half(m))


def _q8_0(d: Bytes, signed: Bytes) -> QuantisedRows:
    return QuantisedRows(_flat(signed) ^ 128, _half(d))


def _with_minimums(d: Bytes, dmin: Bytes, group_scales: Tensor, group_offsets: Tensor) -> QuantisedRows:
    return _scale(d)._replace(offsets=-_half(dmin), group_scales=group_scales, group_offsets=group_offsets)


def _q2_k(groups: Bytes, _low: Bytes, d: Bytes, dmin: Bytes) -> QuantisedRows:
    return _with_minimums(d, dmin, _flat(groups & 15, torch.int8), _flat(groups >> 4, torch.int8))


def _q3_k(_high: Bytes, _low: Bytes, scales_low: Bytes, scales_high: Bytes, d: Bytes) -> QuantisedRows:
    scales = _joined(unpack_runs(scales_low, 4, 8), unpack_runs(scales_high, 2, 4), 4)
    return _scale(d)._replace(group_scales=_flat(scales, torch.int8) - 32)


def _q4_k(d: Bytes, dmin: Bytes, groups: Bytes, *_: Bytes) -> QuantisedRows:
    """Twelve bytes hold the 6-bit scales and offsets of eight groups.

    Groups 0 to 3 have their scales in the low six bits of the first four bytes, and their offsets in those of the next
    four. Groups 4 to 7 have their top two bits above those, and their low four bits in the last four bytes.
    """
    scales, offsets, nibbles = np.moveaxis(groups.view("<u4"), -1, 0)  # four groups to a word

    def of_groups(word: NDArray[np.uint32], low_bits: NDArray[np.uint32]) -> Tensor:
        halves = [word & 0x3F3F3F3F, (word >> 2 & 0x30303030) | (low_bits & 0x0F0F0F0F)]
        return _flat(np.stack(halves, axis=-1).view(np.uint8), torch.int8)

    return _with_minimums(d, dmin, of_groups(scales, nibbles), of_groups(offsets, nibbles >> 4))


def _q6_k(_low: Bytes, _high: Bytes, scales: Bytes, d: Bytes) -> QuantisedRows:
    return _scale(d)._replace(group_scales=_flat(scales, torch.int8))


def _iq4_xs(d: Bytes, scales_high: Bytes, scales_low: Bytes, _low: Bytes) -> QuantisedRows:
    scales = _joined(unpack_runs(scales_low, 4, 1), unpack_runs(scales_high, 2, 1), 4)
    return _scale(d)._replace(group_scales=_flat(scales, torch.int8) - 32)


def _mxfp4(exponents: Bytes, _low: Bytes) -> QuantisedRows:
    return QuantisedRows(torch.empty(0), formats.mxfp4_scales(_flat(exponents)))


TYPES: dict[int, FloatType | BlockType] = {
    0: FloatType("F32", torch.float32),
    1: FloatType("F16", torch.float16),
    30: FloatType("BF16", torch.bfloat16),
    2: BlockType("Q4_0", formats.Q4_0, (2, 16), _scale, ((1, 4, 16),)),
    3: BlockType("Q4_1", formats.Q4_1, (2, 2, 16), _scale_and_offset, ((2, 4, 16),)),
    6: BlockType("Q5_0", formats.Q5_0, (2, 4, 16), _scale, ((2, 4, 16), (1, 1, 1))),
    7: BlockType("Q5_1", formats.Q5_1, (2, 2, 4, 16), _scale_and_offset, ((3, 4, 16), (2, 1, 1))),
    8: BlockType("Q8_0", formats.Q8_0, (2, 32), _q8_0),
    10: BlockType("Q2_K", formats.Q2_K, (16, 64, 2, 2), _q2_k, ((1, 2, 32),)),
    11: BlockType("Q3_K", formats.Q3_K, (32, 64, 8, 4, 2), _q3_k, ((1, 2, 32), (0, 1, 32))),
    12: BlockType("Q4_K", formats.Q4_K, (2, 2, 12, 128), _q4_k, ((3, 4, 32),)),
    13: BlockType("Q5_K", formats.Q5_K, (2, 2, 12, 32, 128), _q4_k, ((4, 4, 32), (3, 1, 32))),
    14: BlockType("Q6_K", formats.Q6_K, (128, 64, 16, 2), _q6_k, ((0, 4, 64), (1, 2, 32))),
    20: BlockType("IQ4_NL", formats.IQ4_NL, (2, 16), _scale, ((1, 4, 16),)),
    21: BlockType("IQ3_S", formats.IQ3_S, (2, 64, 8, 32, 4), codebooks.iq3_s),
    18: BlockType("IQ3_XXS", formats.IQ3_XXS, (2, 64, 32), codebooks.iq3_xxs),
    22: BlockType("IQ2_S", formats.IQ2, (2, 32, 32, 8, 8), codebooks.iq2_s),
    17: BlockType("IQ2_XS", formats.IQ2, (2, 64, 8), codebooks.iq2_xs),
    16: BlockType("IQ2_XXS", formats.IQ2, (2, 64), codebooks.iq2_xxs),
    29: BlockType("IQ1_M", formats.IQ1, (32, 16, 8), codebooks.iq1_m),
    19: BlockType("IQ1_S", formats.IQ1, (2, 32, 16), codebooks.iq1_s),
    39: BlockType("MXFP4", formats.MXFP4, (1, 16), _mxfp4, ((1, 4, 16),)),
    23: BlockType("IQ4_XS", formats.IQ4_XS, (2, 2, 4, 128), _iq4_xs, ((3, 4, 16),)),
}

# The types that we do not read.
OTHER_TYPES = {
    9: "Q8_1",
    15: "Q8_K",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    34: "TQ1_0",
    35: "TQ2_0",
    40: "NVFP4",
    41: "Q1_0",
    42: "Q2_0",
    43: "F8_E4M3",
}
