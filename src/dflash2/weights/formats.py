"""The table of quantised formats. Every file format that we read is one of these, with no value changed.

A row of a matrix is cut into blocks of inputs, and in a two-level format each block into groups. A weight is

    scale * group_scale * level(code) + offset * group_offset

where `scale` and `offset` belong to the block. A one-level format has no group terms.

| In a file | Format |
|---|---|
| GGUF types, MXFP4 | The constant of the same name |
| compressed-tensors int4 and int8 | `symmetric`, or `zero_point` if there is a `weight_zero_point` |
| AWQ, GPTQ | `zero_point`. For a shuffled `g_idx`, see `QuantisedMatrix.input_order` |
| MLX affine | `affine` |
| FP8 by block, row or tensor | `fp8`, with each scale repeated for the rows that share it |
| NVFP4 | `nvfp4`, with the global scale repeated for each row |
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from dflash2.errors import UnsupportedError

BLOCK_MULTIPLE = 32
SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_AFFINE_BITS = (2, 3, 4, 5, 6, 8)
_SYMMETRIC_BITS = (4, 5, 8)
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1_LEVELS = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
E4M3_LEVELS = tuple(torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(0).tolist())


@dataclass(frozen=True)
class WeightFormat:
    kernel: str
    """The format's name in csrc/kernels/formats/traits.h."""
    bits: int
    block_size: int
    """Inputs that share a scale: a multiple of 32. A row's last block may fall short."""
    scale_dtype: torch.dtype = torch.float16
    """Of the blocks' scales and offsets."""
    zero: int = 0
    """Without a table, level(code) is `code - zero`."""
    table: tuple[float, ...] | None = None
    """The level of each code."""
    offsets: Literal["added", "zero points"] | None = None
    """With zero points, a weight is `scale * (code - offset)`."""
    group_size: int | None = None
    """Inputs that share a group scale, in a two-level format."""
    group_dtype: torch.dtype = torch.int8
    """Of the groups' scales and offsets."""

    def __post_init__(self) -> None:
        if self.block_size <= 0 or self.block_size % BLOCK_MULTIPLE:
            raise UnsupportedError(
                f"These weights are quantised in groups of {self.block_size}. "
                f"Use a copy whose group size is a multiple of {BLOCK_MULTIPLE}."
            )
        if self.scale_dtype not in SCALE_DTYPES:
            raise UnsupportedError(
                f"These weights have scales of type {self.scale_dtype}. Use a copy with f32, bf16 or f16 scales."
            )

    @property
    def bits_per_weight(self) -> float:
        """In memory, with the scales and offsets."""
        terms = 2 if self.offsets else 1
        per_group = 8 / self.group_size if self.group_size else 0
        return self.bits + terms * (8 * self.scale_dtype.itemsize / self.block_size + per_group)


def whole_row(inputs: int) -> int:
    """The block size that gives each row of `inputs` weights one scale."""
    return inputs + -inputs % BLOCK_MULTIPLE


def symmetric(bits: int, block_size: int, scale_dtype: torch.dtype = torch.float16) -> WeightFormat:
    """`scale * (code - 2 ** (bits - 1))`. Codes are unsigned, so a reader adds 128 to a signed byte."""
    _check_bits(bits, _SYMMETRIC_BITS)
    return WeightFormat(f"symmetric{bits}", bits, block_size, scale_dtype, zero=2 ** (bits - 1))


def affine(bits: int, block_size: int, scale_dtype: torch.dtype = torch.float16) -> WeightFormat:
    """`scale * code + offset`."""
    _check_bits(bits, _AFFINE_BITS)
    return WeightFormat(f"affine{bits}", bits, block_size, scale_dtype, offsets="added")


def zero_point(bits: int, block_size: int, scale_dtype: torch.dtype = torch.float16) -> WeightFormat:
    """`scale * (code - offset)`. The offsets are whole numbers up to 256, which every `scale_dtype` holds exactly."""
    return replace(affine(bits, block_size, scale_dtype), offsets="zero points")


def fp8(block_size: int, scale_dtype: torch.dtype = torch.float32) -> WeightFormat:
    """`scale * E4M3(code)`. The two codes for NaN have no defined level."""
    return WeightFormat("fp8", 8, block_size, scale_dtype, table=E4M3_LEVELS)


def nvfp4(inputs: int) -> WeightFormat:
    """`scale * group_scale * E2M1(code)`. A row is one block, whose scale is the tensor's global multiplier."""
    return WeightFormat(
        "nvfp4", 4, whole_row(inputs), torch.float32, table=_E2M1_LEVELS, group_size=16, group_dtype=torch.float8_e4m3fn
    )


def mxfp4_scales(exponents: Tensor) -> Tensor:
    """From E8M0 bytes. The two smallest are denormal."""
    bits = exponents.short()
    return torch.where(bits < 2, 0x20 << bits, bits - 1 << 7).view(torch.bfloat16)


def _mirrored(*levels: float) -> tuple[float, ...]:
    """The second half of the codes has these levels. Flipping all bits of a code changes its level's sign."""
    return *(-level for level in reversed(levels)), *levels


def _check_bits(bits: int, supported: tuple[int, ...]) -> None:
    if bits not in supported:
        choices = ", ".join(map(str, supported))
        raise UnsupportedError(f"These weights are quantised to {bits} bits. Use a copy with one of: {choices}.")


Q4_0 = symmetric(4, 32)
Q5_0 = symmetric(5, 32)
Q8_0 = symmetric(8, 32)
Q4_1 = affine(4, 32)
Q5_1 = affine(5, 32)
IQ4_NL = WeightFormat("iq4_nl", 4, 32, table=_IQ4_LEVELS)

# In GGUF's terms, `scale` is d and `offset` is -dmin. Group scales are the signed numbers that multiply d: a reader
# subtracts 32 from the stored ones of Q3_K and IQ4_XS, and gives 1 + 2s for IQ3_S. Group scales and offsets are from
# 0 to 15 in Q2_K, and from 0 to 63 in Q4_K and Q5_K.
Q2_K = WeightFormat("q2_k", 2, 256, group_size=16, offsets="added")
Q3_K = WeightFormat("q3_k", 3, 256, group_size=16, zero=4)
Q4_K = WeightFormat("q4_k", 4, 256, group_size=32, offsets="added")
Q5_K = WeightFormat("q5_k", 5, 256, group_size=32, offsets="added")
Q6_K = WeightFormat("q6_k", 6, 256, group_size=16, zero=32)
IQ4_XS = WeightFormat("iq4_xs", 4, 256, group_size=32, table=_IQ4_LEVELS)
# A reader looks up the file's codebook, and gives each signed odd number n as the code (n + 15) / 2.
IQ3_S = WeightFormat("iq3_s", 4, 256, group_size=32, table=tuple(range(-15, 16, 2)))

# The other codebook types become tables too, which takes more memory than their files. Group scales are 1 + 2s.
IQ3_XXS = WeightFormat("iq3_xxs", 4, 256, group_size=32, table=_mirrored(1, 3, 5, 7, 9, 11, 13, 15.5))
IQ2 = WeightFormat("iq2", 3, 256, group_size=16, table=_mirrored(1, 25 / 8, 43 / 8, 0))  # IQ2_XXS, IQ2_XS and IQ2_S
IQ1 = WeightFormat("iq1", 3, 256, group_size=16, table=_mirrored(1 / 8, 7 / 8, 9 / 8, 0))  # IQ1_S and IQ1_M
# Its levels are twice E2M1's, and `mxfp4_scales` gives half of each block's power of two.
MXFP4 = WeightFormat("mxfp4", 4, 32, torch.bfloat16, table=tuple(2 * level for level in _E2M1_LEVELS))

# What `--weights int8` rounds to: Q8_0's values, multiplied faster with a scale for 32 activations in place of 16.
INT8 = replace(Q8_0, kernel="int8")
