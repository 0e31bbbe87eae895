"""Matmuls for few rows, which read each weight once, at its stored size.

A matrix is a pointer to floats, with `TRAITS` None, or to the words of a `TritonMatrix`. Shapes are arguments, so one
kernel serves all the matrices of a format.
"""

import triton
import triton.language as tl

from dflash2.backends.cuda.kernels.card import dot, prefetch, wait_for_inputs
from dflash2.backends.cuda.kernels.formats import INPUTS, OUTPUTS, dequantise_tile

# Epilogues. With SWIGLU two matrices give one output. RESIDUAL adds `other`, and GATED multiplies by its SiLU.
PLAIN, SWIGLU, RESIDUAL, GATED = map(tl.constexpr, range(4))
_PREFETCHED_LINES = tl.constexpr(256)  # of 128 bytes


@triton.jit(do_not_specialize=["first", "count"], do_not_specialize_on_alignment=["ids"])
def dequantise(matrix, ids, out, inputs, first, count, TRAITS: tl.constexpr):
    """Grid: (tiles of outputs, or `ids`; tiles of inputs). Writes the rows in `ids`, or `count` from `first` on."""
    wait_for_inputs()
    index = tl.program_id(0).to(tl.int64)
    own = tl.arange(0, OUTPUTS)[:, None]
    if ids is None:
        start = first + index * OUTPUTS
        row = index * OUTPUTS + own
        wanted = row < count
    else:
        start = tl.load(ids + index)
        row = index + 0 * own
        wanted = own == start % OUTPUTS
    tile = matrix + (start // OUTPUTS * tl.num_programs(1) + tl.program_id(1)) * TRAITS.words
    column = tl.program_id(1) * INPUTS + tl.arange(0, INPUTS)[None, :]
    weights = dequantise_tile(tile, 0, 1, out.dtype.element_ty, TRAITS, False)
    tl.store(out + row * inputs + column, weights, wanted & (column < inputs))


@triton.jit
def _interleave(values, RUN: tl.constexpr):
    """[rows, INPUTS] in an order in which each thread of a tensor core gets a run of neighbouring inputs.

    It then needs only that run's codes and scales. The order changes no sum, since both operands take it.
    """
    rows: tl.constexpr = values.shape[0]
    return tl.reshape(tl.permute(tl.reshape(values, [rows, 2, 4, 32 // RUN, RUN]), [0, 1, 3, 2, 4]), [rows, INPUTS])


@triton.jit
def _product(x, matrix, inputs, outputs, row, rows, tile, first, stop, TRAITS: tl.constexpr, TILING: tl.constexpr):
    """[OUTPUTS, rows]: one tile of outputs, summed over the steps of inputs from `first` up to `stop`.

    The weights are the left operand, so that the warps divide them and each dequantises only its own.
    """
    column = tl.arange(0, TILING.inputs)
    if TRAITS is None:
        output = tl.minimum(tile * OUTPUTS + tl.arange(0, OUTPUTS), outputs - 1)
        matrix += output[:, None].to(tl.int64) * inputs + column[None, :]
    else:
        matrix += tile.to(tl.int64) * tl.cdiv(inputs, INPUTS) * TRAITS.words
        if TILING.paired and TILING.gather:
            run: tl.constexpr = TILING.run
            column = column // 128 * 128 + column // run % 4 * 32 + column % 128 // (4 * run) * run + column % run
            column = tl.max_contiguous(tl.multiple_of(column, run), run)
    x += row[:, None] * inputs + column[None, :]
    total = tl.full([OUTPUTS, row.shape[0]], 0, tl.float32)
    for step in range(first, stop):
        start = step * TILING.inputs
        inside = (start + column[None, :] < inputs) | TILING.even
        values = tl.load(x + start, (row[:, None] < rows) & inside, 0)
        if TRAITS is None:
            weights = tl.load(matrix + start, inside, 0)
        elif TILING.paired:
            weights = _interleave(
                dequantise_tile(matrix + step * TRAITS.words, 0, 1, values.dtype, TRAITS, True), TILING.run
            )
            if not TILING.gather:
                values = _interleave(values, TILING.run)
        else:
            pieces: tl.constexpr = INPUTS // TILING.inputs
            whole = step // pieces
            weights = dequantise_tile(
                matrix + whole * TRAITS.words, step - whole * pieces, pieces, values.dtype, TRAITS, False
            )
        total = dot(weights.to(values.dtype), tl.trans(values), total)
    return total


@triton.jit
def _item(items, index):
    item = items[0]
    for i in tl.static_range(1, len(items)):
        item = items[i] if index == i else item
    return item


@triton.jit
def _locate(tile, widths, swiglu):
    """Which matrix has this tile of the launch, and which of its own tiles that is. SwiGLU's two matrices alternate."""
    which = 0
    own = tile
    for i in tl.static_range(len(widths) - 1):
        later = (which == i) & (own >= tl.cdiv(widths[i], OUTPUTS))
        which += later.to(tl.int32)
        own -= later * tl.cdiv(widths[i], OUTPUTS)
    return tl.where(swiglu, tile % 2, which), tl.where(swiglu, tile // 2, own)


@triton.jit
def _sum_parts(partials, tile, steps, work, wanted, AT_ONCE: tl.constexpr):
    """The parts of a tile, added in a fixed order. Other programs wrote them, so the loads bypass the L1 cache."""
    first = ((tile * steps + 1) * tl.num_programs(0) - 1) // work
    last = ((tile + 1) * steps * tl.num_programs(0) - 1) // work
    total = tl.full(partials.shape, 0, tl.float32)
    for start in tl.range(first, last + 1, AT_ONCE, num_stages=1):
        for i in tl.static_range(AT_ONCE):
            part = partials + (tile + start + i) * partials.numel
            total += tl.load(part, wanted & (start + i <= last), 0, cache_modifier=".cg")
    return total


@triton.jit(do_not_specialize=["rows", "tiles", "biased", "epilogue"])
def matmul(
    x,
    matrices,
    widths,
    biases,
    outputs,
    other,
    partials,
    arrivals,
    inputs,
    rows,
    tiles,
    biased,
    epilogue,
    TRAITS: tl.constexpr,
    TILING: tl.constexpr,
):
    """Grid: (programs, blocks of rows). The tuples have an item for each matrix, and `biased` has a bit.

    The steps of all tiles are divided evenly among the programs (stream-K). Those that share a tile write to
    `partials` and count their steps in `arrivals`. The last one adds the parts, and sets the count back to zero.
    """
    steps = tl.cdiv(inputs, TILING.inputs)
    work = tiles * steps
    at = tl.program_id(0) * work // tl.num_programs(0)
    end = (tl.program_id(0) + 1) * work // tl.num_programs(0)
    swiglu = epilogue == SWIGLU
    earliest, its_tile = _locate(at // steps, widths, swiglu)
    _prefetch(_item(matrices, earliest), inputs, _item(widths, earliest), its_tile, at % steps, TRAITS, TILING)
    wait_for_inputs()

    row = tl.program_id(1) * TILING.rows + tl.arange(0, TILING.rows)
    wanted = row[None, :] < rows
    partials += tl.program_id(1) * (tiles + tl.num_programs(0)) * (OUTPUTS * TILING.rows)
    partials += tl.arange(0, OUTPUTS)[:, None] + tl.arange(0, TILING.rows)[None, :] * OUTPUTS
    while at < end:
        tile = at // steps
        first = at % steps
        count = tl.minimum(steps - first, end - at)
        at += count
        which, own = _locate(tile, widths, swiglu)
        width = _item(widths, which)
        total = _product(x, _item(matrices, which), inputs, width, row, rows, own, first, first + count, TRAITS, TILING)
        output = own * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
        if (biased >> which & 1 != 0) & (first == 0):
            total += tl.load(_item(biases, which) + output, output < width, 0)

        finished = count == steps
        if swiglu | ~finished:
            tl.store(partials + (tile + tl.program_id(0)) * partials.numel, total, wanted)
            tl.debug_barrier()  # all threads have stored before one of them says so
            counter = arrivals + tl.program_id(1) * tiles + tl.where(swiglu, own, tile)
            finished = tl.atomic_add(counter, count, sem="acq_rel") + count == steps + steps * swiglu
            if finished:
                tl.store(counter, 0)
                total = _sum_parts(partials, tl.where(swiglu, 2 * own, tile), steps, work, wanted, TILING.parts)
                if swiglu:
                    total *= tl.sigmoid(total) * _sum_parts(partials, 2 * own + 1, steps, work, wanted, TILING.parts)
        if finished:
            index = row[None, :] * width + output
            inside = wanted & (output < width)
            given = tl.load(other + index, inside & (epilogue >= RESIDUAL), 0).to(tl.float32)
            total = total * given * tl.sigmoid(given) if epilogue == GATED else total + given
            tl.store(_item(outputs, which) + index, total, inside)


@triton.jit
def _prefetch(matrix, inputs, outputs, tile, first, TRAITS: tl.constexpr, TILING: tl.constexpr):
    """Some lines of 128 bytes, from the step `first` of a tile on."""
    line = tl.arange(0, _PREFETCHED_LINES)
    if TRAITS is None:
        output = tl.minimum(tile * OUTPUTS + line % OUTPUTS, outputs - 1).to(tl.int64)
        column = first * TILING.inputs + line // OUTPUTS * (1024 // matrix.dtype.element_ty.primitive_bitwidth)
        prefetch(matrix + output * inputs + tl.minimum(column, inputs - 1))
    else:
        words = tl.cdiv(inputs, INPUTS) * TRAITS.words
        last = tl.cdiv(outputs, OUTPUTS).to(tl.int64) * words - 1
        prefetch(
            matrix
            + tl.minimum(tile.to(tl.int64) * words + first * TILING.inputs // INPUTS * TRAITS.words + line * 32, last)
        )


@triton.jit(do_not_specialize=["rows", "choices"])
def grouped_matmul(
    x, matrix, bias, order, bounds, out, inputs, outputs, rows, choices, TRAITS: tl.constexpr, TILING: tl.constexpr
):
    """Grid: (tiles that an expert's `outputs` touch, experts). Those of an expert that no row chose end at once."""
    wait_for_inputs()
    expert = tl.program_id(1)
    tile = expert * outputs // OUTPUTS + tl.program_id(0)
    output = tile * OUTPUTS - expert * outputs + tl.arange(0, OUTPUTS)[:, None]
    first = tl.load(bounds + expert)
    end = tl.load(bounds + expert + 1)
    while (first < end) & (tile * OUTPUTS < (expert + 1) * outputs):
        position = first + tl.arange(0, TILING.rows)
        choice = tl.load(order + position, position < end, rows * choices).to(tl.int32)
        steps = tl.cdiv(inputs, TILING.inputs)
        stacked = outputs * tl.num_programs(1)
        total = _product(x, matrix, inputs, stacked, choice // choices, rows, tile, 0, steps, TRAITS, TILING)
        inside = (position[None, :] < end) & (output >= 0) & (output < outputs)
        if bias is not None:
            total += tl.load(bias + expert * outputs + output, (output >= 0) & (output < outputs), 0)
        tl.store(out + choice[None, :] * outputs + output, total, inside)
        first += TILING.rows
