"""The paged KV cache and attention over it, on both backends and every instruction set that this machine can run."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import tiny
from torch.testing import assert_close

from dflash2.backends.cpu.ops import NativeOps
from dflash2.backends.eager.ops import EagerOps
from dflash2.backends.kv_cache import AttentionShape, Visibility
from dflash2.backends.segments import KV_BLOCK_SIZE, Segment

BACKENDS = [*tiny.NATIVE, "torch"]
DTYPES = [torch.float32, torch.float16]
HEADS = 6
KV_HEADS = 2


def new_cache(backend, dtype, head_dim, seen=Visibility()):  # noqa: B008 (frozen)
    """Of two layers. The tests use the second."""
    sizes = {"num_heads": HEADS, "num_kv_heads": KV_HEADS, "head_dim": head_dim}
    layers = [AttentionShape(**sizes), AttentionShape(seen.causal, seen.window, **sizes)]
    return (EagerOps(kv_dtype=dtype) if backend == "torch" else NativeOps(backend, kv_dtype=dtype)).cache(layers)


def random_inputs(rows, head_dim):
    return [torch.randn(rows, heads, head_dim) for heads in (HEADS, KV_HEADS, KV_HEADS)]


def run(cache, segments, *inputs):
    cache.plan(segments)
    return cache(1, *inputs)


def fill(cache, blocks, keys, values):
    cache.plan([Segment(0, len(keys), blocks=blocks)])
    cache.store(1, keys, values)


def random_segment(rng, blocks, start, may_branch):
    """A chain or a tree, and a path from its root."""
    rows = rng.randint(1, rng.choice([3, 40]))
    parents = [-1, *(rng.randrange(max(0, row - 3), row) for row in range(1, rows))]
    path = [rng.randrange(rows)]
    if not may_branch or rng.random() < 0.3:
        return Segment(0, rows, blocks=blocks, start=start), range(path[0] + 1)
    while path[0]:
        path.insert(0, parents[path[0]])
    return Segment(0, rows, parents, blocks=blocks, start=start), path


@pytest.fixture
def set_threads():
    threads = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_eager_op_is_attention_over_the_accepted_rows(dtype):
    cache = new_cache("torch", dtype, 8)
    rng = random.Random(0)
    blocks = rng.sample(range(30), 30)
    history = [torch.empty(0, heads, 8) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    outputs = []
    for _ in range(20):
        segment, path = random_segment(rng, blocks, len(history[0]), may_branch=True)
        inputs = random_inputs(segment.rows, 8)
        outputs.append(run(cache, [segment], *inputs)[list(path)])
        cache.keep_path(segment, path)
        history = [torch.cat([old, new[list(path)]]) for old, new in zip(history, inputs, strict=True)]
    queries, *cached = (each.transpose(0, 1) for each in history)
    rounded = [each.to(dtype).float() for each in cached]
    expected = F.scaled_dot_product_attention(queries, *rounded, is_causal=True, enable_gqa=True)
    assert_close(torch.cat(outputs), expected.transpose(0, 1))


@pytest.mark.parametrize("backend", tiny.NATIVE)
@pytest.mark.parametrize(("head_dim", "dtype"), [(6, DTYPES[0]), (12, DTYPES[1]), (64, DTYPES[1]), (80, DTYPES[0])])
@pytest.mark.parametrize("seen", [Visibility(), Visibility(window=3), Visibility(False), Visibility(False, 600)])
def test_the_kernels_agree_with_the_eager_op(backend, head_dim, dtype, seen):
    caches = [new_cache(name, dtype, head_dim, seen) for name in (backend, "torch")]
    rng = random.Random(head_dim)
    ids = rng.sample(range(64), 64)
    tables = [ids[:32], ids[32:]]
    starts = [0, 620]
    _, *context = random_inputs(starts[1], head_dim)
    for cache in caches:
        for block in ids:  # what a block held before must not matter
            cache.write_block(block, torch.full([cache.block_bytes], 255, dtype=torch.uint8))
        fill(cache, tables[1], *context)
    for _ in range(8):
        order = rng.sample([0, 1], 2)
        segments, paths = zip(*[random_segment(rng, tables[i], starts[i], seen.causal) for i in order], strict=True)
        inputs = random_inputs(sum(segment.rows for segment in segments), head_dim)
        assert_close(*[(cache.plan(segments), cache(1, *inputs)) for cache in caches])
        for i, segment, path in zip(order, segments, paths, strict=True):
            starts[i] += len(path)
            for cache in caches:
                cache.keep_path(segment, path)


@pytest.mark.parametrize("backend", tiny.NATIVE)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seen", [Visibility(), Visibility(window=700)])
def test_a_long_context_gives_the_same_bits_in_any_blocks_and_batch_and_on_any_threads(
    backend, dtype, seen, set_threads
):
    rng = random.Random(0)
    start = 1100
    _, *context = random_inputs(start, 40)
    inputs = random_inputs(40, 40)
    cache = new_cache(backend, dtype, 40, seen)
    set_threads(1)
    fill(cache, range(36), *context)
    expected = run(cache, [Segment(0, 40, blocks=range(36), start=start)], *inputs)
    for threads in (1, 3, 4):
        set_threads(threads)
        blocks = rng.sample(range(1, 50), 36)
        fill(cache, blocks, *context)
        done = 0
        while done < 8:
            tree, path = random_segment(rng, blocks, start + done, may_branch=True)
            path = list(path)[:20]
            rows = random_inputs(tree.rows + 2, 40)
            for new, known in zip(rows, inputs, strict=True):
                new[path] = known[done : done + len(path)]
            result = run(cache, [tree, Segment(1, 2, blocks=[0])], *rows)
            assert torch.equal(result[path], expected[done : done + len(path)])
            cache.keep_path(tree, path)
            done += len(path)


@pytest.mark.parametrize("backend", BACKENDS)
def test_float16_rounds_to_nearest_and_saturates(backend):
    """A lone token attends only to itself, so its output is its value as it was stored."""
    halves = torch.arange(0x7C00, dtype=torch.int16).view(torch.float16).float()
    ties = (halves[1:] + halves[:-1]) / 2
    beyond = torch.tensor([65520, 1e9, torch.inf, torch.nan])
    sizes = torch.cat([halves, ties, ties.nextafter(halves[1:]), ties.nextafter(halves[:-1]), beyond])
    values = F.pad(torch.stack([sizes, -sizes]), (0, -len(sizes) % 512)).view(KV_HEADS, -1, 512).transpose(0, 1)
    keys = torch.full(values.shape, 1e6)
    cache = new_cache(backend, torch.float16, 512)
    stored = [
        run(cache, [Segment(0, 1, blocks=[0])], torch.ones(1, HEADS, 512), key[None], value[None].contiguous())
        for key, value in zip(keys, values, strict=True)
    ]
    expected = values.clamp(-65504, 65504).half().float()
    assert_close(torch.cat(stored)[:, :: HEADS // KV_HEADS], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_blocks_can_be_shared_copied_and_moved_to_another_cache(backend, dtype):
    cache, other = (new_cache(backend, dtype, 32) for _ in range(2))
    assert cache.block_bytes == 2 * 2 * KV_HEADS * 32 * KV_BLOCK_SIZE * dtype.itemsize
    with torch.inference_mode():
        fill(cache, [3, 1], *random_inputs(40, 32)[1:])
    cache.copy_block(1, 9)
    for source, destination in ((3, 0), (1, 5)):
        data = cache.read_block(source)
        assert data.shape == (cache.block_bytes,)
        other.write_block(destination, data)
        data.zero_()
    inputs = random_inputs(3, 32)
    original, copied = (Segment(0, 3, blocks=[3, last], start=40) for last in (1, 9))
    expected = run(other, [original._replace(blocks=[0, 5])], *inputs)
    assert torch.equal(run(cache, [original, copied], *(torch.cat([x, x]) for x in inputs)), expected.repeat(2, 1, 1))


@pytest.mark.parametrize("backend", BACKENDS)
def test_rows_outside_the_block_table_are_refused(backend):
    cache = new_cache(backend, torch.float32, 8)
    for start in (-1, KV_BLOCK_SIZE - 1):
        with pytest.raises(ValueError, match="do not fit in 1 blocks"):
            cache.plan([Segment(0, 2, blocks=[0], start=start)])
    with pytest.raises(ValueError, match="no path"):
        cache.keep_path(Segment(0, 2, blocks=[0]), [0, 2])
