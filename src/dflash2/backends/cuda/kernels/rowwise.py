"""Norms, RoPE and gates, and the drafter's convolution and selector."""

import triton
import triton.language as tl

from dflash2.backends.cuda.kernels.card import dot, wait_for_inputs


@triton.jit(do_not_specialize=["rows"])
def rms_norm(
    x,
    weight,
    residual,
    gates,
    out,
    rows,
    eps,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    channel = tl.arange(0, BLOCK_D)[None, :]
    inside = (row < rows) & (channel < WIDTH)
    weights = tl.load(weight + channel + (row % GROUPS * WIDTH if GROUPS > 1 else 0), channel < WIDTH).to(tl.float32)
    wait_for_inputs()
    values = tl.load(x + row * WIDTH + channel, inside, 0).to(tl.float32)
    if gates is not None:
        raw = tl.load(gates + row * WIDTH + channel, inside, 0).to(tl.float32)
        weights *= raw * tl.sigmoid(raw)
    result = values * tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps) * weights
    if residual is not None:
        result += tl.load(residual + row * WIDTH + channel, inside, 0)
    tl.store(out + row * WIDTH + channel, result, inside)


@triton.jit(do_not_specialize=["rows"])
def norm_and_rotate(
    inputs,
    weights,
    outputs,
    rotation,
    rows,
    HEADS: tl.constexpr,
    EPS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid: (blocks of heads, tensors). The tuples have an item for each tensor; one with no norm has weight None."""
    wait_for_inputs()
    head = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    channel = tl.arange(0, BLOCK_D)[None, :]
    partner = tl.where(channel < PAIRS, channel + PAIRS, channel - PAIRS)
    for i in tl.static_range(len(HEADS)):
        if tl.program_id(1) == i:
            inside = (head < rows * HEADS[i]) & (channel < DIM)
            rotated = inside & (channel < 2 * PAIRS)
            own = tl.load(inputs[i] + head * DIM + channel, inside, 0).to(tl.float32)
            other = tl.load(inputs[i] + head * DIM + partner, rotated, 0).to(tl.float32)
            angle = rotation + head // HEADS[i] * (2 * PAIRS) + channel % PAIRS
            cos = tl.load(angle, rotated, 1).to(tl.float32)
            sin = tl.load(angle + PAIRS, rotated, 0).to(tl.float32)
            if weights[i] is not None:
                scale = tl.rsqrt(tl.sum(own * own, 1)[:, None] / DIM + EPS[i])
                own *= scale * tl.load(weights[i] + channel, channel < DIM, 0).to(tl.float32)
                other *= scale * tl.load(weights[i] + partner, channel < 2 * PAIRS, 0).to(tl.float32)
            tl.store(
                outputs[i] + head * DIM + channel, own * cos + tl.where(channel < PAIRS, -sin, sin) * other, inside
            )


@triton.jit
def softplus(x):
    small = tl.exp(-tl.abs(x))  # if it is very small, 1 + small would round its digits away
    return tl.maximum(x, 0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))


@triton.jit
def gate(x, gates, out, size, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr):
    wait_for_inputs()
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    raw = tl.load(gates + index, index < size, 0).to(tl.float32)
    values = tl.load(x + index, index < size, 0).to(tl.float32)
    if ACTIVATION == "silu":
        opened = raw * tl.sigmoid(raw)
    elif ACTIVATION == "sigmoid":
        opened = tl.sigmoid(raw)
    elif ACTIVATION == "gelu":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        opened = raw * tl.sigmoid(1.5957691216 * (raw + 0.044715 * raw * raw * raw))
    elif ACTIVATION == "relu":
        opened = tl.maximum(raw, 0)
    elif ACTIVATION == "softplus":
        opened = softplus(raw)
    else:
        opened = tl.minimum(raw, 7) * tl.sigmoid(1.702 * tl.minimum(raw, 7))
        values = tl.minimum(tl.maximum(values, -7), 7) + 1
    tl.store(out + index, opened * values, index < size)


@triton.jit(do_not_specialize=["side"])
def convolve(
    x,
    base,
    dynamic,
    residual,
    out,
    size,
    side,
    KV_BLOCK_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    HIDDEN: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    wait_for_inputs()
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    row = index // HIDDEN
    channel = index % HIDDEN
    total = tl.full([BLOCK], 0, tl.float32)
    for tap in tl.static_range(TAPS):
        shared = dynamic + ((row * 2 + side) * TAPS + tap) * GROUPS + channel // (HIDDEN // GROUPS)
        weight = tl.load(base + (side * TAPS + tap) * HIDDEN + channel).to(tl.float32) + tl.load(shared, inside, 0)
        total += weight * tl.load(x + index - tap * HIDDEN, inside & (row % KV_BLOCK_SIZE >= tap), 0)
    if residual is not None:
        total += tl.load(residual + index, inside, 0)
    tl.store(out + index, total, inside)


@triton.jit(do_not_specialize=["drafts"])
def pair_scores(
    gates,
    anchors,
    candidates,
    predecessor_codes,
    successor_codes,
    out,
    drafts,
    K: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid: (blocks * drafts,)."""
    wait_for_inputs()
    position = tl.program_id(0)
    k = tl.arange(0, BLOCK_K)
    first = position % drafts == 0
    anchor = tl.load(anchors + position // drafts)
    before = tl.where(first, anchor, tl.load(candidates + (position - 1) * K + k, (k < K) & ~first, 0))
    after = tl.load(candidates + position * K + k, k < K, 0)
    scores = tl.full([BLOCK_K, BLOCK_K], 0, tl.float32)
    for start in range(0, RANK, BLOCK_D):
        channel = start + tl.arange(0, BLOCK_D)[None, :]
        predecessors = tl.load(predecessor_codes + before[:, None] * RANK + channel, channel < RANK, 0).to(tl.float32)
        successors = tl.load(successor_codes + after[:, None] * RANK + channel, channel < RANK, 0).to(tl.float32)
        predecessors *= tl.load(gates + position * RANK + channel, channel < RANK, 0).to(tl.float32)
        scores = dot(predecessors, tl.trans(successors), scores)
    tl.store(out + (position * K + k[:, None]) * K + k[None, :], scores, (k[:, None] < K) & (k[None, :] < K))
