"""Matmuls for few rows, which read each weight once, at its stored size.

A `matrix` is a tuple of pointers: the fields of `QuantisedRows`, or one pointer to floats. Its `TRAITS` are a
`weights.Traits`.
"""

import triton
import triton.language as tl

_TINY = tl.constexpr(2.0**-26)


@triton.jit
def _plane(row, word, inside, BITS: tl.constexpr, COUNT: tl.constexpr):
    """The `COUNT` fields of each little-endian word of a bit plane, along the last axis, and the bit each starts at."""
    unit: tl.constexpr = tl.uint32 if BITS * COUNT == 32 else tl.uint16 if BITS * COUNT == 16 else tl.uint8
    packed = tl.load(row.to(tl.pointer_type(unit)) + word, inside, 0).to(tl.int32)
    start = tl.arange(0, COUNT)[None, None, None, :] * BITS
    return (packed >> (start & 16)) & (2**BITS - 1 << (start & 15)), start & 15


@triton.jit
def _tiny_float(field, start):
    """The field's value times `_TINY`. Read as a denormal float, it needs neither a shift nor a slow conversion."""
    return field.to(tl.float32, bitcast=True) * (250 - start << 23).to(tl.float32, bitcast=True)


@triton.jit
def _e4m3(top_byte):
    """Ampere has no FP8 type. With its exponent widened, a code is a float32 that is 2 ** 120 times too small."""
    return (top_byte >> 4 & ~0x780FFFFF).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def _top_byte(values, index, inside):
    """A byte, at the top of an int32. Loading it as a byte would make Triton choose a slower layout for the product."""
    return tl.load(values.to(tl.pointer_type(tl.int32)) + (index >> 2), inside, 0) << (
        24 - (index.to(tl.int32) & 3) * 8
    )


@triton.jit
def _dequantise(matrix, output, start, TRAITS: tl.constexpr, BLOCK_K: tl.constexpr):
    """[outputs, BLOCK_K] in float32, for the inputs from `start` on. Past the end of a row they are finite."""
    # The axes are output, span, word and code. A span is the inputs that share a scale.
    count: tl.constexpr = 4 if TRAITS.bits == 8 else 8
    row = output[:, None, None, None]
    span = start // TRAITS.span + tl.arange(0, BLOCK_K // TRAITS.span)[None, :, None, None]
    word = span * (TRAITS.span // count) + tl.arange(0, TRAITS.span // count)[None, None, :, None]
    inside = (span < TRAITS.spans) | (TRAITS.inputs % BLOCK_K == 0)

    block = row * TRAITS.blocks + span // (TRAITS.block_size // TRAITS.span)
    scale = tl.load(matrix[1] + block, inside, 0).to(tl.float32)
    offset = tl.load(matrix[2] + block, inside, 0).to(tl.float32) if matrix[2] is not None else 0.0
    if matrix[3] is not None:
        group_scale = _top_byte(matrix[3], row * TRAITS.spans + span, inside)
        scale *= _e4m3(group_scale) if TRAITS.e4m3_groups else (group_scale >> 24).to(tl.float32)
    if matrix[4] is not None:
        offset *= (_top_byte(matrix[4], row * TRAITS.spans + span, inside) >> 24).to(tl.float32)
    if TRAITS.zero_points:
        offset *= -scale

    planes = matrix[0] + row * (TRAITS.plane_bytes * TRAITS.bits)
    codes, bit = _plane(planes, word, inside, TRAITS.low_bits, count)
    if TRAITS.e4m3_codes:
        weights = _e4m3(codes << (24 - bit)) * scale
    elif TRAITS.table_step > 0:
        half = tl.where(codes >> bit < 8, tl.full([], TRAITS.table_low, tl.int64), TRAITS.table_high)
        level = (half >> (codes >> bit & 7) * 8).to(tl.int32) << 24 >> 24
        weights = level.to(tl.float32) * (scale * TRAITS.table_step)
    else:
        levels = _tiny_float(codes, bit)
        if TRAITS.bits > TRAITS.low_bits:
            planes += TRAITS.plane_bytes * TRAITS.low_bits
            high, bit = _plane(planes, word, inside, TRAITS.bits - TRAITS.low_bits, count)
            levels += _tiny_float(high, bit - TRAITS.low_bits)
        weights = levels * (scale * (1 / _TINY)) + (offset - scale * TRAITS.zero)
    return tl.reshape(weights, [output.shape[0], BLOCK_K])


@triton.jit(do_not_specialize=["first", "count"])
def dequantise(matrix, ids, out, first, count, TRAITS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    """Grid: (blocks of inputs, blocks of rows). Writes `count` rows: those in `ids`, or else those from `first` on."""
    index = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    output = first + tl.minimum(index, count - 1)
    if ids is not None:
        output = tl.load(ids + output)
    start = tl.program_id(0) * BLOCK_K
    column = start + tl.arange(0, BLOCK_K)[None, :]
    weights = _dequantise(matrix, output, start, TRAITS, BLOCK_K)
    tl.store(
        out + index[:, None] * TRAITS.inputs + column, weights, (index[:, None] < count) & (column < TRAITS.inputs)
    )


@triton.jit
def _product(x, matrix, row, rows, output, TRAITS: tl.constexpr, SHARE: tl.constexpr, BLOCK_K: tl.constexpr):
    """[outputs, rows], summed over this program's `SHARE` of the inputs.

    The weights are the left operand, so that the warps divide them and each dequantises only its own.
    """
    output = tl.minimum(output, TRAITS.outputs - 1).to(tl.int64)
    first = tl.program_id(1) * SHARE
    total = tl.full([output.shape[0], row.shape[0]], 0, tl.float32)
    for step in range((tl.minimum(SHARE, TRAITS.inputs - first) + BLOCK_K - 1) // BLOCK_K):
        start = first + step * BLOCK_K
        column = start + tl.arange(0, BLOCK_K)[None, :]
        inside = (column < TRAITS.inputs) | (TRAITS.inputs % BLOCK_K == 0)
        values = tl.load(x + row[:, None] * TRAITS.inputs + column, (row[:, None] < rows) & inside, 0)
        if TRAITS.bits:
            weights = _dequantise(matrix, output, start, TRAITS, BLOCK_K)
        else:
            weights = tl.load(matrix[0] + output[:, None] * TRAITS.inputs + column, inside, 0)
        total = tl.dot(weights.to(values.dtype), tl.trans(values), total, "tf32x3")
    return total


@triton.jit
def _sum_splits(partial, wanted, STRIDE: tl.constexpr, SPLITS: tl.constexpr):
    """Other programs wrote these, so the loads bypass this processor's cache."""
    total = tl.load(partial, wanted, 0, cache_modifier=".cg")
    for split in tl.static_range(1, SPLITS):
        total += tl.load(partial + split * STRIDE, wanted, 0, cache_modifier=".cg")
    return total


@triton.jit(do_not_specialize=["rows"])
def matmul(
    inputs,
    matrices,
    biases,
    outputs,
    residual,
    partials,
    arrivals,
    rows,
    TRAITS: tl.constexpr,
    TILES: tl.constexpr,
    SWIGLU: tl.constexpr,
    SPLITS: tl.constexpr,
    SHARE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Grid: (tiles of outputs, splits of the inputs, blocks of rows). Matrix i has the tiles from `TILES[i]` on.

    The programs that share a tile, or with `SWIGLU` a tile of both matrices, write to `partials` and count themselves
    in `arrivals`. The last one adds the parts in a fixed order, and sets the count back to zero.
    """
    row = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)
    wanted = row[None, :] < rows
    size: tl.constexpr = BLOCK_N * BLOCK_M
    element = tl.arange(0, BLOCK_N)[:, None] + tl.arange(0, BLOCK_M)[None, :] * BLOCK_N
    for i in tl.static_range(len(TRAITS)):
        if (tl.program_id(0) >= TILES[i]) & (tl.program_id(0) < TILES[i + 1]):
            traits: tl.constexpr = TRAITS[i]
            output = (tl.program_id(0) - TILES[i]) * BLOCK_N + tl.arange(0, BLOCK_N)
            exists = output < traits.outputs
            total = _product(inputs[i], matrices[i], row, rows, output, traits, SHARE, BLOCK_K)
            if biases[i] is not None:
                total += tl.load(biases[i] + output, exists & (tl.program_id(1) == 0), 0)[:, None]

            last = True
            if SWIGLU or SPLITS > 1:
                tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
                tl.store(partials + (tile * SPLITS + tl.program_id(1)) * size + element, total, wanted)
                if SWIGLU:
                    tile -= TILES[i]
                tl.debug_barrier()  # all threads have stored before one of them says so
                last = tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == SPLITS * (1 + SWIGLU) - 1
                if last:
                    tl.store(arrivals + tile, 0)
                    partial = partials + tile * (SPLITS * size) + element
                    total = _sum_splits(partial, wanted, size, SPLITS)
                    if SWIGLU:
                        total *= tl.sigmoid(total) * _sum_splits(
                            partial + TILES[1] * SPLITS * size, wanted, size, SPLITS
                        )

            index = row[None, :] * traits.outputs + output[:, None]
            inside = exists[:, None] & wanted & last
            if residual is not None:
                total += tl.load(residual + index, inside, 0)
            tl.store(outputs[i] + index, total, inside)


@triton.jit(do_not_specialize=["rows"])
def grouped_matmul(
    x,
    matrix,
    order,
    bounds,
    out,
    rows,
    TRAITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Grid: (tiles of an expert's outputs, 1, experts). The programs of an expert that no row chose end at once."""
    expert = tl.program_id(2)
    output = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    first = tl.load(bounds + expert)
    end = tl.load(bounds + expert + 1)
    while first < end:
        position = first + tl.arange(0, BLOCK_M)
        choice = tl.load(order + position, position < end, rows * CHOICES)
        total = _product(x, matrix, choice // CHOICES, rows, expert * OUTPUTS + output, TRAITS, TRAITS.inputs, BLOCK_K)
        inside = (position[None, :] < end) & (output[:, None] < OUTPUTS)
        tl.store(out + choice[None, :] * OUTPUTS + output[:, None], total, inside)
        first += BLOCK_M
