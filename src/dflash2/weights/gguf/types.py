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
from dflash2.weights.matrix import QuantisedRows
from dflash2.weights.packing import BitField, Bytes, Packing, unpack_runs

# IQ3_S's codebook, as ggml defines it: 512 entries of four magnitudes. Each octal digit d stands for the magnitude
# 2d + 1, and the last digit is that of the first weight.
_IQ3_S_CODEBOOK = """
0000 0001 0002 0005 0007 0010 0011 0012 0014 0016 0020 0021 0025 0033 0040 0042 0045 0047 0051 0053 0060 0062 0071
0074 0077 0100 0101 0102 0104 0110 0111 0115 0120 0123 0127 0131 0135 0144 0161 0165 0172 0200 0201 0205 0207 0210
0213 0216 0221 0225 0230 0234 0242 0245 0247 0251 0253 0270 0273 0303 0311 0315 0320 0322 0331 0333 0336 0344 0350
0352 0367 0371 0375 0400 0413 0417 0421 0424 0432 0440 0443 0451 0470 0502 0504 0520 0522 0526 0533 0541 0545 0547
0566 0573 0606 0611 0613 0631 0652 0671 0700 0702 0704 0720 0722 0726 0733 0750 0754 1000 1001 1002 1004 1010 1011
1013 1015 1017 1020 1022 1031 1034 1036 1054 1056 1061 1072 1100 1101 1103 1106 1110 1114 1121 1130 1133 1141 1150
1152 1170 1176 1200 1212 1215 1217 1220 1224 1232 1240 1243 1255 1260 1272 1301 1304 1307 1310 1313 1321 1327 1330
1334 1341 1362 1370 1403 1405 1412 1414 1431 1433 1442 1446 1450 1454 1501 1510 1513 1521 1530 1532 1551 1620 1624
1627 1644 1646 1701 1703 1710 1712 1721 1735 1741 1762 1770 2000 2001 2003 2005 2007 2010 2012 2014 2016 2021 2023
2027 2030 2032 2041 2043 2045 2050 2052 2067 2070 2073 2075 2100 2102 2110 2113 2117 2122 2125 2131 2134 2142 2151
2201 2204 2207 2221 2223 2230 2237 2241 2253 2257 2271 2274 2300 2302 2305 2311 2322 2324 2331 2333 2342 2350 2366
2401 2407 2420 2423 2432 2435 2441 2472 2475 2504 2511 2522 2537 2540 2553 2570 2600 2602 2607 2621 2655 2661 2705
2711 2726 2730 2743 2750 3002 3011 3013 3015 3017 3022 3031 3033 3035 3042 3044 3047 3051 3063 3071 3101 3103 3105
3114 3121 3123 3140 3160 3172 3176 3200 3212 3220 3232 3234 3250 3301 3310 3314 3321 3323 3327 3330 3341 3343 3347
3355 3373 3403 3411 3416 3422 3431 3452 3460 3464 3501 3510 3512 3525 3532 3544 3556 3573 3616 3641 3701 3703 3720
3722 3735 4000 4004 4012 4020 4024 4027 4032 4041 4050 4070 4102 4107 4111 4113 4122 4130 4135 4143 4151 4155 4201
4203 4210 4215 4221 4233 4240 4257 4262 4270 4304 4311 4313 4320 4322 4331 4335 4400 4402 4424 4437 4440 4471 4505
4507 4521 4562 4613 4634 4660 4710 4715 4730 4743 4751 5002 5010 5014 5022 5040 5044 5047 5052 5066 5074 5101 5103
5105 5112 5121 5132 5172 5200 5211 5223 5230 5236 5253 5302 5307 5310 5327 5344 5351 5365 5373 5401 5404 5420 5432
5446 5512 5526 5551 5553 5642 5702 5704 5722 6011 6013 6015 6031 6033 6060 6100 6120 6127 6164 6212 6234 6242 6255
6262 6270 6300 6314 6321 6340 6425 6443 6462 6500 6503 6534 6560 6605 6640 6711 6713 7000 7004 7007 7020 7022 7036
7040 7054 7062 7102 7111 7124 7143 7145 7201 7204 7210 7216 7221 7230 7251 7302 7332 7335 7353 7401 7405 7413 7420
7450 7522 7542 7602 7631 7700
"""
_IQ3_S_DIGITS = np.array([list(map(int, entry[::-1])) for entry in _IQ3_S_CODEBOOK.split()], np.uint8)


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


def _iq3_s(d: Bytes, index_low: Bytes, index_high: Bytes, signs: Bytes, scales: Bytes) -> QuantisedRows:
    """Each four weights are an entry of the codebook, chosen by 9 bits, and each weight has a sign bit."""
    index = index_low | unpack_runs(index_high, 1, 1).astype(np.uint16) << 8
    digits = _IQ3_S_DIGITS.view(np.uint32)[:, 0].take(index).view(np.uint8)
    codes = (digits + 8) ^ unpack_runs(signs, 1, 1) * 15  # 8 + d if positive, and 7 - d if negative
    return QuantisedRows(_flat(codes), _half(d), group_scales=_flat(unpack_runs(scales, 4, 1) * 2 + 1, torch.int8))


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
    21: BlockType("IQ3_S", formats.IQ3_S, (2, 64, 8, 32, 4), _iq3_s),
    23: BlockType("IQ4_XS", formats.IQ4_XS, (2, 2, 4, 128), _iq4_xs, ((3, 4, 16),)),
}

# The types that we do not read.
OTHER_TYPES = {
    9: "Q8_1",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    22: "IQ2_S",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    34: "TQ1_0",
    35: "TQ2_0",
    39: "MXFP4",
    40: "NVFP4",
    41: "Q1_0",
    42: "Q2_0",
    43: "F8_E4M3",
}
