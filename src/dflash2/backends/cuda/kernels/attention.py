"""Paged attention. A block of the KV cache is [layers, 2, KV_BLOCK_SIZE, kv_heads, head_dim].

Block tables hold addresses. `batch` is a `Batch` with the fields of `AttentionPlan`.
"""

import triton
import triton.language as tl

from dflash2.backends import segments
from dflash2.backends.cuda.kernels.card import dot, wait_for_inputs

ROWS, TILE_COUNT, SPLITS, POSITIONS, SLOT_MAPPING, TREE_MASKS, TILES, BLOCK_TABLES = map(tl.constexpr, range(8))
_TILE_FIELDS = tl.constexpr(6)
_BLOCK_SIZE = tl.constexpr(segments.KV_BLOCK_SIZE)
_LARGEST_FLOAT16 = tl.constexpr(65504.0)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row that has seen no key yet gives no NaN


@triton.jit(do_not_specialize=["layer"])
def store(
    batch, keys, values, layer, KV: tl.constexpr, WIDTH: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr
):
    """Grid: (blocks of rows, keys and values). `WIDTH` is kv_heads * head_dim."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)
    channel = tl.arange(0, BLOCK_D)[None, :]
    planned = row < tl.load(batch + ROWS)
    inside = planned[:, None] & (channel < WIDTH)
    slot = tl.load(batch + tl.load(batch + SLOT_MAPPING) + row, planned, 0).to(tl.pointer_type(KV))
    if WIDTH % 8 == 0:
        slot = tl.multiple_of(slot, 16)
    wait_for_inputs()
    source = keys if tl.program_id(1) == 0 else values
    new = tl.load(source + row[:, None] * WIDTH + channel, inside).to(tl.float32)
    if tl.float16 == KV:  # an infinity would end in NaN
        new = tl.clamp(new, -_LARGEST_FLOAT16, _LARGEST_FLOAT16, tl.PropagateNan.ALL)
    tl.store(slot[:, None] + (2 * layer + tl.program_id(1)) * (_BLOCK_SIZE * WIDTH) + channel, new, inside)


@triton.jit(do_not_specialize=["count"])
def move_rows(moves, count, KV: tl.constexpr, WIDTH: tl.constexpr, BLOCK_D: tl.constexpr):
    """Grid: (layers * 2,). `moves` is [count, 2]: source and destination addresses, in the order of a path."""
    wait_for_inputs()
    channel = tl.arange(0, BLOCK_D)
    offset = tl.program_id(0) * (_BLOCK_SIZE * WIDTH) + channel
    for move in range(count):
        row = tl.load(tl.load(moves + 2 * move).to(tl.pointer_type(KV)) + offset, channel < WIDTH)
        tl.store(tl.load(moves + 2 * move + 1).to(tl.pointer_type(KV)) + offset, row, channel < WIDTH)
        tl.debug_barrier()  # the next destination may be this source


@triton.jit(do_not_specialize=["layer"])
def attend(
    batch,
    queries,
    sinks,
    out,
    partials,
    log_sums,
    layer,
    KV: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid: (at least tiles * splits, kv_heads). A tile is a few rows of a segment, with all the queries of a KV head.

    If the context is split, each part goes to `partials`, [splits, rows, heads, head_dim], for `merge`.
    """
    splits = tl.load(batch + SPLITS).to(tl.int32)
    if tl.program_id(0) >= tl.load(batch + TILE_COUNT) * splits:
        return
    split = tl.program_id(0) % splits
    tile = batch + tl.load(batch + TILES) + tl.program_id(0) // splits * _TILE_FIELDS
    table = batch + tl.load(batch + BLOCK_TABLES) + tl.load(tile)
    context = tl.load(tile + 1).to(tl.int32)
    segment_row = tl.load(tile + 2)
    segment_rows = tl.load(tile + 3).to(tl.int32)
    tile_start = tl.load(tile + 4).to(tl.int32)
    tile_stop = tl.load(tile + 5).to(tl.int32)

    query = tl.arange(0, BLOCK_M)
    wanted = tile_start + query // GROUP < tile_stop
    row = tl.minimum(tile_start + query // GROUP, tile_stop - 1)  # within the segment
    head = ((segment_row + row) * KV_HEADS + tl.program_id(1)) * GROUP + query % GROUP
    channel = tl.arange(0, BLOCK_D)[None, :]
    positions = batch + tl.load(batch + POSITIONS) + segment_row
    position = tl.load(positions + row).to(tl.int32)
    ancestors = tl.load(batch + tl.load(batch + TREE_MASKS) + segment_row + row)

    first = tl.maximum(tl.min(position) - WINDOW + 1, 0) if WINDOW else 0
    stop = context + (tile_stop if CAUSAL else segment_rows)
    share = ((stop - first - 1) // (splits * BLOCK_N) + 1) * BLOCK_N
    first += split * share
    stop = tl.minimum(stop, first + share)

    wait_for_inputs()
    q = tl.load(queries + head[:, None] * DIM + channel, channel < DIM, 0)
    width: tl.constexpr = KV_HEADS * DIM
    largest = tl.full([BLOCK_M], _NO_SCORE, tl.float32)
    total = tl.full([BLOCK_M], 0, tl.float32)
    if sinks is not None:  # noqa: SIM102 (the first is decided by the compiler)
        if split == 0:
            largest = tl.load(sinks + tl.program_id(1) * GROUP + query % GROUP)
            total += 1
    result = tl.full([BLOCK_M, BLOCK_D], 0, tl.float32)
    for start in range(first, stop, BLOCK_N):
        key = start + tl.arange(0, BLOCK_N)
        # Past the end, the last key is read again: what follows it in its block may be NaN.
        stored = tl.minimum(key, stop - 1)
        block = tl.multiple_of(tl.load(table + stored // _BLOCK_SIZE).to(tl.pointer_type(KV)), 16)
        token = block + (2 * layer * _BLOCK_SIZE + stored % _BLOCK_SIZE) * width + tl.program_id(1) * DIM
        k = tl.load(token[:, None] + channel, channel < DIM, 0).to(q.dtype)
        v = tl.load(token[:, None] + _BLOCK_SIZE * width + channel, channel < DIM, 0).to(q.dtype)
        scores = dot(q, tl.trans(k), None) * DIM**-0.5

        new = key - context  # the key's row in the segment
        if WINDOW:
            key_position = tl.where(new < 0, key, tl.load(positions + new, (new >= 0) & (key < stop), 0).to(tl.int32))
            scores = tl.where(tl.abs(position[:, None] - key_position[None, :]) < WINDOW, scores, float("-inf"))
        if start + BLOCK_N > tl.minimum(context, stop):
            on_path = (ancestors[:, None] >> tl.minimum(tl.maximum(new, 0), 63)[None, :]) & 1 != 0
            if CAUSAL:
                on_path &= new[None, :] <= row[:, None]
            scores = tl.where(on_path & (key < stop)[None, :], scores, float("-inf"))

        before = largest
        largest = tl.maximum(before, tl.max(scores, 1))
        weights = tl.exp(scores - largest[:, None])
        rescale = tl.exp(before - largest)
        total = total * rescale + tl.sum(weights, 1)
        result = dot(weights.to(q.dtype), v, result * rescale[:, None])

    total = tl.maximum(total, 1)  # it is 0 for a split with no visible key, and at least 1 otherwise
    result /= total[:, None]
    inside = wanted[:, None] & (channel < DIM)
    if splits == 1:
        tl.store(out + head[:, None] * DIM + channel, result, inside)
    else:
        part = split * tl.load(batch + ROWS) * (KV_HEADS * GROUP) + head
        tl.store(partials + part[:, None] * DIM + channel, result, inside)
        tl.store(log_sums + part, largest + tl.log(total), wanted)


@triton.jit(do_not_specialize=["rows"])
def merge(
    batch,
    out,
    partials,
    log_sums,
    rows,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid: (blocks of heads,). Joins the parts of a split context, and writes zeros for padding rows."""
    splits = tl.load(batch + SPLITS)
    planned = tl.load(batch + ROWS) * HEADS
    head = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)
    channel = tl.arange(0, BLOCK_D)[None, :]
    result = tl.full([BLOCK_R, BLOCK_D], 0, tl.float32)
    wait_for_inputs()
    if splits > 1:
        split = tl.arange(0, BLOCK_S)[:, None]
        part = split * planned + head[None, :]
        written = (split < splits) & (head < planned)[None, :]
        log_sum = tl.load(log_sums + part, written, _NO_SCORE)
        weights = tl.exp(log_sum - tl.max(log_sum, 0)[None, :])
        parts = tl.load(
            partials + part[:, :, None] * DIM + channel[None], written[:, :, None] & (channel[None] < DIM), 0
        )
        result = tl.sum(parts * weights[:, :, None], 0) / tl.sum(weights, 0)[:, None]
    missing = ((splits > 1) | (head >= planned)) & (head < rows * HEADS)
    tl.store(out + head[:, None] * DIM + channel, result, missing[:, None] & (channel < DIM))
