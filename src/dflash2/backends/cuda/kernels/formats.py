"""Dequantise one tile of a `TritonMatrix`, whose `TRAITS` are a `weights.Traits`.

From Ampere on, weights in half precision are made two at a time, in the halves of an int32. That takes about two
instructions a weight. Other cards, and float32, take one weight at a time, and a piece of a tile.

Triton keeps the weights in registers on their way to the tensor cores only if they are computed from loads and
constants alone. So fields are cut out of words with `tl.join`, and never by shifting with a `tl.arange`.
"""

import triton
import triton.language as tl

from dflash2.backends.cuda import weights

OUTPUTS = tl.constexpr(weights.TILE_OUTPUTS)
INPUTS = tl.constexpr(weights.TILE_INPUTS)


@triton.jit
def dequantise_tile(tile, piece, PIECES: tl.constexpr, DTYPE: tl.constexpr, TRAITS: tl.constexpr, PAIRED: tl.constexpr):
    """[OUTPUTS, INPUTS / PIECES] in `DTYPE`: one piece of the inputs of the tile that `tile` points to."""
    width: tl.constexpr = INPUTS // PIECES
    scale, offset = _scale_and_offset(tile, piece, PIECES, TRAITS)
    spans: tl.constexpr = scale.shape[1]
    words = _plane(tile, piece, PIECES, TRAITS.low_bits, TRAITS.field_bits)
    if TRAITS.bits > TRAITS.low_bits:
        high = _plane(tile + TRAITS.high_bits_at, piece, PIECES, TRAITS.bits - TRAITS.low_bits, TRAITS.field_bits)
        words |= high << TRAITS.low_bits
    if PAIRED:
        levels = tl.reshape(_paired_levels(words, DTYPE, TRAITS), [OUTPUTS, spans, width // 2 // spans])
        if TRAITS.offsets and TRAITS.bits == 8:
            offset += scale * 128
        pairs = _paired_fma(levels, _twice(scale, DTYPE), _twice(offset, DTYPE) if TRAITS.offsets else 0, DTYPE)
        result = _shifts(tl.reshape(pairs, [OUTPUTS, width // 2]), 16, 2).to(tl.int16).to(DTYPE, bitcast=True)
    else:
        codes = _shifts(words, TRAITS.field_bits, 32 // TRAITS.field_bits) & (2**TRAITS.bits - 1)
        result = (tl.reshape(_levels(codes, TRAITS), [OUTPUTS, spans, width // spans]) * scale + offset).to(DTYPE)
    return tl.reshape(result, [OUTPUTS, width])


@triton.jit
def _alternate(even, odd):
    """Two [OUTPUTS, n] tensors as one [OUTPUTS, 2 * n]."""
    return tl.reshape(tl.join(even, odd), [OUTPUTS, 2 * even.shape[1]])


@triton.jit
def _shifts(words, STEP: tl.constexpr, COUNT: tl.constexpr):
    """[OUTPUTS, COUNT * words]: each word shifted right by 0, by `STEP`, by twice that, and so on."""
    for level in tl.static_range(1, COUNT.bit_length()):
        words = _alternate(words, words >> (STEP * COUNT >> level))
    return words


@triton.jit
def _plane(plane, piece, PIECES: tl.constexpr, BITS: tl.constexpr, FIELD_BITS: tl.constexpr):
    """[OUTPUTS, words], with a plane's `BITS` bits of each code at the bottom of a field of `FIELD_BITS`."""
    count: tl.constexpr = INPUTS * BITS // 32
    if PIECES == 1:
        # The tile's halves are loaded one after the other, so that two rows do not share banks of shared memory.
        half = tl.arange(0, 2)[:, None, None] * (count // 2) + tl.arange(0, count // 2)
        words = tl.load(plane + tl.arange(0, OUTPUTS)[:, None] * count + half)
        words = tl.reshape(tl.permute(words, [1, 0, 2]), [OUTPUTS, count])
    else:
        words = _load(plane, piece, PIECES, count, tl.int32)
    if BITS < FIELD_BITS:
        words = _shifts(words, BITS, FIELD_BITS // BITS) & (2**BITS - 1) * (2**32 // (2**FIELD_BITS - 1))
    return words


@triton.jit
def _load(part, piece, PIECES: tl.constexpr, COUNT: tl.constexpr, DTYPE: tl.constexpr):
    """[OUTPUTS, values]: of the `COUNT` values that each row has in a part of a tile, those that serve a piece."""
    column = piece * COUNT // PIECES + tl.arange(0, (COUNT + PIECES - 1) // PIECES)
    return tl.load(part.to(tl.pointer_type(DTYPE)) + tl.arange(0, OUTPUTS)[:, None] * COUNT + column)


@triton.jit
def _scale_and_offset(tile, piece, PIECES: tl.constexpr, TRAITS: tl.constexpr):
    """Both [OUTPUTS, spans, 1] in float32, such that a weight is `scale * level + offset`."""
    stored: tl.constexpr = TRAITS.scale_type
    if TRAITS.block_terms == 2:
        wide: tl.constexpr = stored == tl.float32
        both = _load(tile + TRAITS.blocks_at, piece, PIECES, TRAITS.blocks, tl.int64 if wide else tl.int32)
        scale = both.to(tl.int32 if wide else tl.int16).to(stored, bitcast=True)
        offset = (both >> (32 if wide else 16)).to(tl.int32 if wide else tl.int16).to(stored, bitcast=True)
    else:
        scale = _load(tile + TRAITS.blocks_at, piece, PIECES, TRAITS.blocks, stored)
    scale = _by_group(scale.to(tl.float32), tile + TRAITS.group_scales_at, piece, PIECES, TRAITS)
    if TRAITS.offsets:
        offset = _by_group(offset.to(tl.float32), tile + TRAITS.group_offsets_at, piece, PIECES, TRAITS)
        if TRAITS.zero_points:
            offset *= -scale
    else:
        offset = tl.full(scale.shape, 0, tl.float32)
    if TRAITS.table_step != 0:
        scale *= TRAITS.table_step
    return scale[:, :, None], offset[:, :, None]


@triton.jit
def _by_group(of_blocks, part, piece, PIECES: tl.constexpr, TRAITS: tl.constexpr):
    """In a two-level format, each block's term times those of its groups."""
    if TRAITS.groups:
        codes = _load(part, piece, PIECES, TRAITS.groups, tl.int8)
        of_groups = _e4m3(codes.to(tl.int32)) if TRAITS.e4m3_groups else codes.to(tl.float32)
        of_groups = tl.reshape(of_groups, [OUTPUTS, of_blocks.shape[1], codes.shape[1] // of_blocks.shape[1]])
        of_blocks = tl.reshape(of_blocks[:, :, None] * of_groups, codes.shape)
    return of_blocks


@triton.jit
def _e4m3(codes):
    """Ampere has no FP8 type. With its exponent widened, a code is a float32 that is 2 ** 120 times too small."""
    return (codes << 24 >> 4 & ~0x780FFFFF).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def _levels(codes, TRAITS: tl.constexpr):
    if TRAITS.e4m3_codes:
        levels = _e4m3(codes)
    elif TRAITS.table_step != 0:
        negative = codes < 2**TRAITS.bits // 2
        sizes = tl.where(negative, tl.full([], TRAITS.negative_levels, tl.int64), TRAITS.positive_levels)
        size = (sizes >> (codes & 7) * 8).to(tl.int32) & 127
        levels = tl.where(negative, -size, size).to(tl.float32)
    else:
        levels = (codes - TRAITS.zero).to(tl.float32)
    return levels


@triton.jit
def _paired_levels(words, DTYPE: tl.constexpr, TRAITS: tl.constexpr):
    """[OUTPUTS, INPUTS / 2] pairs of levels. Those of 8-bit integers are `code - 128`, whatever the format's zero."""
    if TRAITS.e4m3_codes:
        signed = _alternate(_permute(words, words, 0x9180), _permute(words, words, 0xB3A2))
        small = signed << 4 & ~0x780F780F if tl.bfloat16 == DTYPE else signed << 7 & ~0x407F407F
        levels = _paired_fma(small, 0x7B807B80 if tl.bfloat16 == DTYPE else 0x5C005C00, 0, DTYPE)  # 2**120 or 2**8
    else:
        if TRAITS.table_step != 0:
            # A selector with its top bit set picks zero, so each table answers for its own half of the codes.
            minus = _look_up(TRAITS.negative_levels, words)
            plus = _look_up(TRAITS.positive_levels, words ^ ~0x77777777 if TRAITS.bits == 4 else words)
        elif TRAITS.bits == 8:
            plus = words & 0x7F7F7F7F
            minus = ~words & ~0x7F7F7F7F
        else:
            plus = words
            minus = TRAITS.zero
        levels = _alternate(_difference(plus, minus, 0x0504, DTYPE), _difference(plus, minus, 0x0706, DTYPE))
    return levels


@triton.jit
def _difference(plus, minus, SELECTOR: tl.constexpr, DTYPE: tl.constexpr):
    """Two bytes of `plus` less the same two of `minus`, as a pair of floats. `minus` may be one constant byte.

    Under the top byte of 128 in bfloat16, or of 1,024 in float16, a byte of up to 128 adds its own value. So the
    difference of two such floats is exactly that of their bytes, with no conversion.
    """
    top: tl.constexpr = 0x43 if tl.bfloat16 == DTYPE else 0x64
    minus_one: tl.constexpr = (0xBF80BF80 if tl.bfloat16 == DTYPE else 0xBC00BC00) - 2**32
    subtrahend = (top << 8 | minus) * 0x10001 if len(minus.shape) == 0 else _permute(top, minus, SELECTOR)
    return _paired_fma(subtrahend, minus_one, _permute(top, plus, SELECTOR), DTYPE)


@triton.jit
def _look_up(TABLE: tl.constexpr, words):
    """[OUTPUTS, 2 * words]: for each four bits of `words`, a byte of the 64-bit table."""
    return _permute(TABLE % 2**32, TABLE // 2**32, _shifts(words, 16, 2))


@triton.jit
def _twice(values, DTYPE: tl.constexpr):
    return values.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001


@triton.jit
def _permute(low, high, selector):
    """Four of the eight bytes, by the selector's low nibbles. A nibble's top bit takes that byte's sign instead."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1)


@triton.jit
def _paired_fma(a, b, c, DTYPE: tl.constexpr):
    fma: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if tl.bfloat16 == DTYPE else "fma.rn.f16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(fma, "=r,r,r,r", [a, b, c], tl.int32, True, 1)
