"""The gated delta rule, in chunks of rows. `RecurrentStates` describes a slot and the journal.

`batch` is a `Batch` with the fields of `DeltaPlan`, and `SIZES` is a `DeltaSizes`. Products are "tf32x3", which runs
on tensor cores with nearly the precision of float32.
"""

import triton
import triton.language as tl

ROWS, SEGMENT_COUNT, JOURNAL, STATES, CONV_INPUTS, TREE_MASKS, SEGMENTS = map(tl.constexpr, range(7))
_CHUNK = tl.constexpr(16)


@triton.jit(do_not_specialize=["layer", "rows"])
def convolve(
    batch,
    x,
    dt,
    conv,
    A,
    dt_bias,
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
    total = tl.full([BLOCK_R, BLOCK_D], 0, tl.float32)
    taps: tl.constexpr = SIZES.kernel_size
    for tap in tl.static_range(taps):
        source = tl.load(sources + tap, planned, 0)
        value = tl.load(x + source * SIZES.channels + channel, inside & (source >= 0), 0).to(tl.float32)
        value += tl.load(state_end + source * SIZES.channels, inside & (source < 0), 0)
        total += value * tl.load(conv + tap * SIZES.channels + channel, in_head, 0)
    total *= tl.sigmoid(total)

    entry = tl.load(batch + JOURNAL).to(tl.pointer_type(tl.float32)) + (row * SIZES.layers + layer) * SIZES.entry
    tl.store(entry + channel, value, inside)  # the last tap reads the row's own input
    if value_head < 0:
        total *= tl.rsqrt(tl.sum(total * total, 1)[:, None] + 1e-6)
        tl.store(entry + SIZES.channels - SIZES.keys + channel, total, inside & (head >= SIZES.key_heads))
    else:
        step = tl.load(dt + row * SIZES.value_heads + value_head, planned, 0).to(tl.float32)
        step += tl.load(dt_bias + value_head)
        # Softplus. For a small exponential, 1 + small would round its digits away.
        small = tl.exp(-tl.abs(step))
        step = tl.maximum(step, 0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
        tl.store(entry + SIZES.log_decays_at + value_head, tl.load(A + value_head) * step, planned)
        tl.store(out + row * SIZES.values + channel - 2 * SIZES.keys, 0, ~planned & (row < rows) & in_head)
    tl.store(qkv + row * SIZES.channels + channel, total, inside)


@triton.jit
def _head_layout(SIZES: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr):
    """For a grid of (any, value heads, blocks of value channels): its channels among all keys and all values, its part
    of a layer's state, and a mask for each."""
    head = tl.program_id(1)
    k = tl.arange(0, BLOCK_K)
    v = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    key = head // (SIZES.value_heads // SIZES.key_heads) * SIZES.key_dim + k[None, :]
    cell = SIZES.conv_state + (head * SIZES.key_dim + k[:, None]) * SIZES.value_dim + v
    is_value = v < SIZES.value_dim
    is_cell = (k[:, None] < SIZES.key_dim) & is_value
    return key, k[None, :] < SIZES.key_dim, head * SIZES.value_dim + v, is_value, cell, is_cell


@triton.jit
def _advanced(state, keys, deltas, log_decay):
    """The state after a chunk of a path."""
    index = tl.arange(0, _CHUNK)
    to_end = tl.sum(tl.where(index[None, :] > index[:, None], log_decay[None, :], 0), 1)
    return tl.dot(tl.trans(keys), deltas * tl.exp(to_end)[:, None], state * tl.exp(tl.sum(log_decay)), "tf32x3")


@triton.jit
def _decays(on_path, log_decay, later):
    """The decay from each ancestor in a chunk to each row, and the log decay from the start of that chunk.

    `later` is each row's log decay after the chunk. A difference of two sums from the root would lose precision.
    """
    index = tl.arange(0, _CHUNK)
    path = tl.where(on_path, log_decay[None, :], 0)
    after = tl.dot(path, (index[:, None] > index[None, :]).to(tl.float32), input_precision="tf32x3")
    return tl.where(on_path, tl.exp(after + later[:, None]), 0), later + tl.sum(path, 1)


@triton.jit
def _overlaps(own, exists, their_keys, they_exist, SIZES: tl.constexpr):
    """The products of a chunk's queries, and of its keys, with some keys. All at once would not fit in registers."""
    of_queries = tl.full([_CHUNK, _CHUNK], 0, tl.float32)
    of_keys = tl.full([_CHUNK, _CHUNK], 0, tl.float32)
    for start in range(0, SIZES.key_dim, 32):
        k = start + tl.arange(0, 32)[None, :]
        inside = k < SIZES.key_dim
        theirs = tl.trans(tl.load(their_keys + k, they_exist & inside, 0))
        of_queries = tl.dot(tl.load(own + k, exists & inside, 0), theirs, of_queries, "tf32x3")
        of_keys = tl.dot(tl.load(own + SIZES.keys + k, exists & inside, 0), theirs, of_keys, "tf32x3")
    return of_queries, of_keys


@triton.jit
def _inverse(system):
    """Of the identity plus `system` below its diagonal, by doubling the inverted blocks along the diagonal."""
    i = tl.arange(0, _CHUNK)[:, None]
    j = tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & (i ^ j == 1), -system, 0))
    for level in tl.static_range(1, 4):
        between = tl.where((i > j) & ((i ^ j) >> level == 1), system, 0)
        inverse -= tl.dot(tl.dot(inverse, between, input_precision="tf32x3"), inverse, input_precision="tf32x3")
    return inverse


@triton.jit(do_not_specialize=["layer"])
def delta_rule(batch, qkv, raw_beta, out, layer, SIZES: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr):
    """Grid: (any, value heads, blocks of value channels). Writes the outputs, and the journal's deltas.

    A chain carries a copy of the state from chunk to chunk. A tree reads its earlier chunks back from the journal.
    """
    key, is_key, value, is_value, cell, is_cell = _head_layout(SIZES, BLOCK_K, BLOCK_V)
    first_key = tl.program_id(1) // (SIZES.value_heads // SIZES.key_heads) * SIZES.key_dim
    index = tl.arange(0, _CHUNK)
    journal = tl.load(batch + JOURNAL).to(tl.pointer_type(tl.float32)) + layer * SIZES.entry
    stride: tl.constexpr = SIZES.layers * SIZES.entry
    for segment in range(tl.program_id(0), tl.load(batch + SEGMENT_COUNT).to(tl.int32), tl.num_programs(0)):
        fields = batch + tl.load(batch + SEGMENTS) + 2 * segment
        first = tl.load(fields)
        rows = tl.load(fields + 1).to(tl.int32)
        tree_masks = batch + tl.load(batch + TREE_MASKS)
        is_chain = tl.load(tree_masks + first) == -1
        slot = tl.multiple_of(tl.load(batch + tl.load(batch + STATES) + first).to(tl.pointer_type(tl.float32)), 16)
        state = tl.load(slot + layer * SIZES.state + cell, is_cell, 0)

        for start in range(0, rows, _CHUNK):
            row = first + start + index
            exists = start + index < rows
            inputs = qkv + row[:, None] * SIZES.channels
            values = tl.load(inputs + 2 * SIZES.keys + value, exists[:, None] & is_value, 0)
            beta = tl.sigmoid(tl.load(raw_beta + row * SIZES.value_heads + tl.program_id(1), exists, 0).to(tl.float32))
            log_decay = tl.load(journal + row * stride + SIZES.log_decays_at + tl.program_id(1), exists, 0)
            ancestors = tl.load(tree_masks + row, exists, 0)[:, None]

            on_path = (ancestors >> ((start + index) % 64)[None, :] & 1 != 0) & (index[None, :] <= index[:, None])
            decay, from_start = _decays(on_path, log_decay, tl.full([_CHUNK], 0, tl.float32))
            recalled = tl.full([_CHUNK, BLOCK_V], 0, tl.float32)  # what each row's key finds in the state before it
            result = tl.full([_CHUNK, BLOCK_V], 0, tl.float32)
            for back in range(0, tl.where(is_chain, 0, start), _CHUNK):
                earlier = start - _CHUNK - back + index
                entry = journal + (first + earlier) * stride
                their_deltas = tl.load(entry[:, None] + SIZES.deltas_at + value, is_value, 0)
                their_log_decay = tl.load(entry + SIZES.log_decays_at + tl.program_id(1))
                weights, from_start = _decays(ancestors >> earlier[None, :] & 1 != 0, their_log_decay, from_start)
                their_keys = entry[:, None] + SIZES.channels + first_key
                of_queries, of_keys = _overlaps(inputs + first_key, exists[:, None], their_keys, True, SIZES)
                recalled = tl.dot(weights * of_keys, their_deltas, recalled, "tf32x3")
                result = tl.dot(weights * of_queries, their_deltas, result, "tf32x3")
            keys = tl.load(inputs + SIZES.keys + key, exists[:, None] & is_key, 0)
            recalled += tl.exp(from_start)[:, None] * tl.dot(keys, state, input_precision="tf32x3")
            queries = tl.load(inputs + key, exists[:, None] & is_key, 0)
            result += tl.exp(from_start)[:, None] * tl.dot(queries, state, input_precision="tf32x3")

            own = inputs + first_key
            of_queries, of_keys = _overlaps(own, exists[:, None], own + SIZES.keys, exists[:, None], SIZES)
            inverse = _inverse(beta[:, None] * decay * of_keys)
            deltas = tl.dot(inverse, beta[:, None] * (values - recalled), input_precision="tf32x3")
            result = tl.dot(decay * of_queries, deltas, result, "tf32x3")
            tl.store(
                out + row[:, None] * SIZES.values + value, result * SIZES.key_dim**-0.5, exists[:, None] & is_value
            )
            tl.store(journal + row[:, None] * stride + SIZES.deltas_at + value, deltas, exists[:, None] & is_value)
            tl.debug_barrier()  # other threads read these deltas back
            if is_chain & (start + _CHUNK < rows):
                state = _advanced(state, keys, deltas, log_decay)


@triton.jit(do_not_specialize=["length"])
def advance(slot, journal, path, length, SIZES: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr):
    """Grid: (layers, value heads, blocks of value channels). Applies the journal's rows on `path` to the state."""
    key, is_key, value, is_value, cell, is_cell = _head_layout(SIZES, BLOCK_K, BLOCK_V)
    layer = tl.program_id(0)
    state = tl.load(slot + layer * SIZES.state + cell, is_cell, 0)
    for start in range(0, length, _CHUNK):
        step = start + tl.arange(0, _CHUNK)
        exists = step < length
        entry = journal + (tl.load(path + step, exists, 0) * SIZES.layers + layer) * SIZES.entry
        keys = tl.load(entry[:, None] + SIZES.channels + key, exists[:, None] & is_key, 0)
        deltas = tl.load(entry[:, None] + SIZES.deltas_at + value, exists[:, None] & is_value, 0)
        state = _advanced(state, keys, deltas, tl.load(entry + SIZES.log_decays_at + tl.program_id(1), exists, 0))
    tl.store(slot + layer * SIZES.state + cell, state, is_cell)
