"""The gated delta rule, one row after another. `RecurrentStates` describes a slot and the journal.

`batch` is a `Batch` with the fields of `DeltaPlan`, and `SIZES` is a `DeltaSizes`.
"""

import triton
import triton.language as tl

from dflash2.backends.cuda.kernels.card import wait_for_inputs
from dflash2.backends.cuda.kernels.rowwise import softplus

ROWS, PATH_COUNT, JOURNAL, STATES, CONV_INPUTS, PATHS, STEPS = map(tl.constexpr, range(7))


@triton.jit(do_not_specialize=["layer", "rows"])
def convolve(
    batch,
    x,
    dt,
    conv,
    A,
    dt_bias,
    conv_bias,
    qkv,
    out,
    layer,
    rows,
    SIZES: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid: (blocks of rows, query, key and value heads). Writes `qkv`, and all of the journal but the deltas."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    planned = row < tl.load(batch + ROWS)
    head = tl.program_id(1)
    value_head = head - 2 * SIZES.key_heads
    dim = tl.arange(0, BLOCK_D)[None, :]
    in_head = dim < tl.where(value_head < 0, SIZES.key_dim, SIZES.value_dim)
    channel = tl.where(value_head < 0, head * SIZES.key_dim, 2 * SIZES.keys + value_head * SIZES.value_dim) + dim
    inside = planned & in_head

    state = tl.load(batch + tl.load(batch + STATES) + row, planned, 0).to(tl.pointer_type(tl.float32))
    state_end = state + layer * SIZES.state + SIZES.conv_state + channel
    sources = batch + tl.load(batch + CONV_INPUTS) + row * SIZES.kernel_size
    entry = tl.load(batch + JOURNAL).to(tl.pointer_type(tl.float32)) + (row * SIZES.layers + layer) * SIZES.entry
    wait_for_inputs()
    total = tl.full([BLOCK_R, BLOCK_D], 0, tl.float32)
    taps: tl.constexpr = SIZES.kernel_size
    for tap in tl.static_range(taps):
        source = tl.load(sources + tap, planned, 0)
        value = tl.load(x + source * SIZES.channels + channel, inside & (source >= 0), 0).to(tl.float32)
        value += tl.load(state_end + source * SIZES.channels, inside & (source < 0), 0)
        total += value * tl.load(conv + tap * SIZES.channels + channel, in_head, 0)
    if conv_bias is not None:
        total += tl.load(conv_bias + channel, in_head, 0)
    total *= tl.sigmoid(total)

    tl.store(entry + channel, value, inside)  # the last tap reads the row's own input
    if value_head < 0:
        if not SIZES.mamba:
            total *= tl.rsqrt(tl.sum(total * total, 1)[:, None] + 1e-6)
        tl.store(entry + SIZES.channels - SIZES.keys + channel, total, inside & (head >= SIZES.key_heads))
    else:
        step = tl.load(dt + row * SIZES.value_heads + value_head, planned, 0).to(tl.float32)
        step = softplus(step + tl.load(dt_bias + value_head))
        tl.store(entry + SIZES.log_decays_at + value_head, tl.load(A + value_head) * step, planned)
        tl.store(out + row * SIZES.values + channel - 2 * SIZES.keys, 0, ~planned & (row < rows) & in_head)
    tl.store(qkv + row * SIZES.channels + channel, total, inside)


@triton.jit
def _head_layout(SIZES: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr):
    """For a grid of (blocks of value channels, value heads, any): its channels among all keys and all values, its part
    of a layer's state, and a mask for keys and for values."""
    head = tl.program_id(1)
    k = tl.arange(0, BLOCK_K)[:, None]
    v = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    key = head // (SIZES.value_heads // SIZES.key_heads) * SIZES.key_dim + k
    cell = SIZES.conv_state + (head * SIZES.key_dim + k) * SIZES.value_dim + v
    return key, head * SIZES.value_dim + v, cell, k < SIZES.key_dim, v < SIZES.value_dim


@triton.jit
def _row_inputs(qkv, raw_beta, journal, row, layout, SIZES: tl.constexpr):
    key, value, _, is_key, is_value = layout
    inputs = qkv + row * SIZES.channels
    return (
        tl.load(inputs + key, is_key, 0),
        tl.load(inputs + SIZES.keys + key, is_key, 0),
        tl.load(inputs + 2 * SIZES.keys + value, is_value, 0),
        tl.load(raw_beta + row * SIZES.value_heads + tl.program_id(1)),
        tl.load(journal + row * (SIZES.layers * SIZES.entry) + SIZES.log_decays_at + tl.program_id(1)),
    )


@triton.jit(do_not_specialize=["layer"])
def delta_rule(
    batch, qkv, raw_beta, A, D, out, layer, SIZES: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr
):
    """Grid: (blocks of value channels, value heads, any). Writes the outputs, and the journal's deltas.

    Each path from a root to a leaf starts from the slot's state. Paths that share a row write the same values for it.
    """
    layout = _head_layout(SIZES, BLOCK_K, BLOCK_V)
    _, value, cell, is_key, is_value = layout
    journal = tl.load(batch + JOURNAL).to(tl.pointer_type(tl.float32)) + layer * SIZES.entry
    for path in range(tl.program_id(2), tl.load(batch + PATH_COUNT).to(tl.int32), tl.num_programs(2)):
        bounds = batch + tl.load(batch + PATHS) + path
        steps = batch + tl.load(batch + STEPS) + tl.load(bounds)
        length = (tl.load(bounds + 1) - tl.load(bounds)).to(tl.int32)
        row = tl.load(steps)
        next_row = tl.load(steps + 1)
        slot = tl.multiple_of(tl.load(batch + tl.load(batch + STATES) + row).to(tl.pointer_type(tl.float32)), 16)
        state = tl.load(slot + layer * SIZES.state + cell, is_key & is_value, 0)
        wait_for_inputs()
        inputs = _row_inputs(qkv, raw_beta, journal, row, layout, SIZES)
        for step in range(length):
            query, key, target, beta, log_decay = inputs
            inputs = _row_inputs(qkv, raw_beta, journal, next_row, layout, SIZES)  # they arrive while this row runs
            state *= tl.exp(log_decay)
            if SIZES.mamba:
                delta = log_decay / tl.load(A + tl.program_id(1)) * target
            else:
                delta = tl.sigmoid(beta.to(tl.float32)) * (target - tl.sum(state * key, 0)[None, :])
            state += key * delta
            result = tl.sum(state * query, 0)[None, :]
            result = result + tl.load(D + tl.program_id(1)) * target if SIZES.mamba else result * SIZES.key_dim**-0.5
            tl.store(journal + row * (SIZES.layers * SIZES.entry) + SIZES.deltas_at + value, delta, is_value)
            tl.store(out + row * SIZES.values + value, result, is_value)
            row = next_row
            next_row = tl.load(steps + step + 2)


@triton.jit(do_not_specialize=["length"])
def advance(
    slot,
    journal,
    path,
    length,
    SIZES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    """Grid: (blocks of value channels, value heads, layers). Applies the journal's rows on `path` to the slot."""
    wait_for_inputs()
    key, value, cell, is_key, is_value = _head_layout(SIZES, BLOCK_K, BLOCK_V)
    slot += tl.program_id(2) * SIZES.state
    journal += tl.program_id(2) * SIZES.entry
    state = tl.load(slot + cell, is_key & is_value, 0)
    for step in range(length):
        entry = journal + tl.load(path + step) * (SIZES.layers * SIZES.entry)
        update = tl.load(entry + SIZES.channels + key, is_key, 0) * tl.load(
            entry + SIZES.deltas_at + value, is_value, 0
        )
        state = state * tl.exp(tl.load(entry + SIZES.log_decays_at + tl.program_id(1))) + update
    tl.store(slot + cell, state, is_key & is_value)

    channel = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * BLOCK_C + tl.arange(0, BLOCK_C)
    inside = channel < SIZES.channels
    history: tl.constexpr = SIZES.kernel_size - 1
    for tap in tl.static_range(history):
        source = length + tap - history  # on the path, or if negative, from the end of the conv state
        row = journal + tl.load(path + source, source >= 0, 0) * (SIZES.layers * SIZES.entry)
        kept = tl.load((row if source >= 0 else slot + (length + tap) * SIZES.channels) + channel, inside)
        tl.store(slot + tap * SIZES.channels + channel, kept, inside)
