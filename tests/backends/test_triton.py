"""Every Triton kernel against the eager op. compile_triton.py compiles them for real GPUs."""

import random
from types import SimpleNamespace

import pytest
import torch
from helpers.quantised import FORMATS, from_rows, random_matrix, random_rows
from helpers.triton import DEVICE, on_device, tl, triton
from torch.testing import assert_close

from dflash2.backends.base import ACTIVATIONS, Routing
from dflash2.backends.cuda import matmul
from dflash2.backends.cuda.attention import AttentionPlan
from dflash2.backends.cuda.card import Card
from dflash2.backends.cuda.kernels.formats import dequantise_tile
from dflash2.backends.cuda.ops import TritonOps
from dflash2.backends.eager.ops import EagerOps
from dflash2.backends.kv_cache import AttentionShape, Visibility
from dflash2.backends.recurrent import DeltaWeights, GatedDeltaShape
from dflash2.backends.segments import KV_BLOCK_SIZE, Segment, blocks_for
from dflash2.models.experts import Mlp
from dflash2.models.modules import RmsNorm
from dflash2.models.spec import MlpSpec

pytestmark = on_device
EAGER = EagerOps(DEVICE)
# The interpreter has no arithmetic in bfloat16.
HALF = torch.float16 if DEVICE == "cpu" else torch.bfloat16


@pytest.fixture(scope="module")
def ops():
    return TritonOps(DEVICE, torch.float32)


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


def close(actual, expected, dtype=torch.float32):
    """To within some roundings in `dtype`, of the largest value."""
    assert actual.dtype == dtype
    tolerance = 2e-5 if dtype == torch.float32 else 3 * torch.finfo(dtype).eps
    assert_close(actual.float(), expected.float(), rtol=0, atol=tolerance * float(expected.abs().max()))


def maps(ops, weight, *, bias=False):
    """One linear map for `ops`, and the same in floats for the eager backend."""
    floats = weight if isinstance(weight, torch.Tensor) else weight.dequantise()
    bias = ops.cast(randn(len(weight))) if bias else None
    return SimpleNamespace(weight=ops.load_matrix(weight), bias=bias), SimpleNamespace(
        weight=EAGER.cast(floats), bias=None if bias is None else bias.float()
    )


def with_padding(tensor, rows=2):
    return torch.cat([tensor, torch.full_like(tensor[:1], torch.nan).expand(rows, *tensor.shape[1:])])


def random_tree(rng, rows):
    return [-1, *(rng.randrange(max(0, row - rng.choice([1, 3, 64])), row) for row in range(1, rows))]


def random_path(rng, segment):
    if not segment.parents:
        return range(rng.randint(segment.rows // 2 + 1, segment.rows))
    path = [rng.randrange(segment.rows // 2, segment.rows)]
    while path[0]:
        path.insert(0, segment.parents[path[0]])
    return path


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_multiplied_and_looked_up_at_its_stored_size(ops, name):
    rng = random.Random(name)
    weight = random_matrix(FORMATS[name], rng.randint(1, 64), rng.choice([256, 288, 300, 512]))
    ours, theirs = maps(ops, weight)
    x = randn(rng.randint(1, 16), weight.shape[1])
    close(ops.linear(x, ours)[0], EAGER.linear(x, theirs)[0])
    ids = torch.randint(len(weight), (2, 3)).to(DEVICE)
    close(ops.take_rows(ours, ids), theirs.weight[ids])
    assert torch.equal(EAGER.take_rows(ours, ids), theirs.weight[ids])
    whole_tiles = random_matrix(FORMATS[name], 64, 1024)
    assert 1 <= ops.load_matrix(whole_tiles).nbytes / whole_tiles.nbytes < 1.035


@triton.jit
def first_tile(matrix, out, TRAITS: tl.constexpr):
    weights = dequantise_tile(matrix, 0, 1, out.dtype.element_ty, TRAITS, True)
    tl.store(out + tl.arange(0, 64)[:, None] * 256 + tl.arange(0, 256), weights)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", FORMATS)
def test_weights_that_are_made_in_pairs_are_off_by_a_rounding(ops, name, dtype):
    rows = random_rows(FORMATS[name], 64, 256)
    weight = from_rows(FORMATS[name], rows._replace(scales=rows.scales * 16))  # clear of float16's denormals
    matrix = ops.load_matrix(weight)
    out = torch.empty(64, 256, dtype=dtype, device=DEVICE)
    first_tile[(1,)](matrix.words, out, matrix.traits)
    close(out, weight.dequantise().to(DEVICE), dtype)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "Q6_K", "IQ4_XS"])
@pytest.mark.parametrize("rows", [1, 16])
def test_programs_that_share_tiles_multiply_in_half_precision(name, rows, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(matmul, "card", lambda: Card(processors=7, capability=86))
    ops = TritonOps(DEVICE, HALF)
    ours, theirs = zip(*(maps(ops, random_matrix(FORMATS[name], 130, 1024), bias=True) for _ in range(2)), strict=True)
    x = ops.cast(randn(rows, 1024))
    close(ops.swiglu(x, *ours), EAGER.swiglu(x.float(), *theirs), HALF)
    close(ops.linear(x, *ours)[1], EAGER.linear(x.float(), *theirs)[1], HALF)


@pytest.mark.parametrize(
    ("rows", "dtype"), [(1, HALF), (19, torch.float32), (70, HALF), (matmul.FEW_ROWS + 1, torch.float32)]
)
def test_joined_matmuls_mix_formats_with_biases_residuals_and_swiglu(rows, dtype, monkeypatch):
    monkeypatch.setattr(matmul, "DEQUANTISED_WEIGHTS", 1)
    ops = TritonOps(DEVICE, dtype)
    inputs = 320
    shuffled = random_matrix(FORMATS["Q4_K"], 70, inputs, torch.randperm(inputs))
    weights = [shuffled, torch.randn(70, inputs) / 16, random_matrix(FORMATS["Q6_K"], 9, inputs)]
    ours, theirs = zip(*(maps(ops, each, bias=index != 1) for index, each in enumerate(weights)), strict=True)
    x = ops.cast(randn(1, rows, inputs))
    for actual, expected in zip(ops.linear(x, *ours), EAGER.linear(x.float(), *theirs), strict=True):
        close(actual, expected, dtype)
    close(ops.swiglu(x, *ours[:2]), EAGER.swiglu(x.float(), *theirs[:2]), dtype)
    residual = ops.cast(randn(1, rows, 70))
    close(ops.linear(x, ours[1], residual=residual)[0], EAGER.linear(x.float(), theirs[1], residual=residual)[0], dtype)


@pytest.mark.parametrize(("rows", "dtype"), [(1, HALF), (21, torch.float32)])
def test_experts_mix_formats_and_ignore_padding(rows, dtype):
    ops = TritonOps(DEVICE, dtype)
    weights = {
        "gate_proj": random_matrix(FORMATS["Q4_K"], 4 * 40, 72, torch.randperm(72)),
        "up_proj": torch.randn(4 * 40, 72) / 8,
        "down_proj": random_matrix(FORMATS["Q6_K"], 4 * 72, 40),
    }
    ours, theirs = (Mlp(each, 72, MlpSpec(40, "silu"), 4) for each in (ops, EAGER))
    for experts in (ours, theirs):
        experts.load(lambda name: weights[name.removesuffix(".weight")])
    x = ops.cast(randn(rows, 72))
    logits = randn(rows, 4) + torch.tensor([0, 9, -9, 0], device=DEVICE)  # one expert has every row, and one has none
    padded = with_padding(x)
    actual = ops.experts(padded, with_padding(logits), ours, Routing(2, False), padded)
    close(actual[:rows], EAGER.experts(x.float(), logits, theirs, Routing(2, False), x.float()), dtype)


def test_rows_are_replaced_and_looked_up_in_shuffled_columns(ops):
    ours, theirs = maps(ops, random_matrix(FORMATS["Q8_0"], 20, 64, torch.randperm(64)))
    new = randn(3, 64)
    ops.put_rows(ours, 5, new)
    EAGER.put_rows(theirs, 5, new)
    assert_close(ops.take_rows(ours, torch.arange(20).to(DEVICE)), theirs.weight, rtol=0, atol=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_norms_and_gates(ops, dtype):
    x, gates = (30 * randn(2, 3, 7, 200)).to(dtype)
    weight = randn(200)
    close(ops.rms_norm(x, weight, 0.5), EAGER.rms_norm(x.float(), weight, 0.5), dtype)
    close(ops.rms_norm(x, weight, 0.5, gates / 30), EAGER.rms_norm(x.float(), weight, 0.5) + gates / 30, dtype)
    norm = RmsNorm(EAGER, 200, 0.5)
    norm.load(lambda _: weight)
    flat = gates.flatten(-2) / 9
    close(ops.norm_and_gate(x, norm, flat), EAGER.norm_and_gate(x.float(), norm, flat.float()), dtype)
    for activation in ACTIVATIONS:
        close(ops.gate(x, gates / 9, activation), EAGER.gate(x.float(), (gates / 9).float(), activation), dtype)


@pytest.mark.parametrize(("head_dim", "pairs", "normed"), [(24, 12, True), (32, 4, True), (16, 8, False)])
def test_queries_and_keys_are_normed_and_rotated(ops, head_dim, pairs, normed):
    heads = randn(2, 3, 6, head_dim), randn(2, 3, 2, head_dim)
    norms = [RmsNorm(EAGER, head_dim, eps) if normed else None for eps in (0.1, 0.3)]
    for norm in filter(None, norms):
        norm.load(lambda _: randn(head_dim))
    rotation = ops.rotation(torch.randint(999, (2, 3)).to(DEVICE), randn(pairs), 1.2)
    assert_close(ops.norm_and_rotate(heads, norms, rotation), EAGER.norm_and_rotate(heads, norms, rotation))


@pytest.mark.parametrize(("block_size", "taps"), [(8, 2), (2, 3)])
def test_the_drafters_convolution(ops, block_size, taps):
    x, residual = randn(2, 3, block_size, 48)
    arguments = x, randn(2, taps, 48), randn(3, block_size, 2, taps, 4)
    close(ops.convolve(*arguments, 0), EAGER.convolve(*arguments, 0))
    close(ops.convolve(*arguments, 1, residual), EAGER.convolve(*arguments, 1, residual))


@pytest.mark.parametrize(("k", "rank"), [(16, 128), (5, 70)])
def test_the_selectors_scores(ops, k, rank):
    entries = torch.randint(50, (2,)).to(DEVICE), torch.randint(50, (2, 3, k)).to(DEVICE)
    arguments = randn(2, 3, rank), *entries, randn(2, 50, rank).bfloat16().unbind()
    close(ops.pair_scores(*arguments), EAGER.pair_scores(*arguments))


def attention_config(seen, heads=6, kv_heads=2, head_dim=24):
    sizes = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": head_dim}
    return [AttentionShape(**sizes), AttentionShape(seen.causal, seen.window, **sizes)]


@pytest.mark.parametrize(
    "seen",
    [Visibility(), Visibility(window=5), Visibility(window=70), Visibility(False), Visibility(False, 6)],
    ids=str,
)
@pytest.mark.parametrize("split", [False, True])
def test_attention_over_random_trees_and_block_tables(seen, split):
    """A lone segment splits its context. The second pass reads the paths that the first kept."""
    rng = random.Random(f"{seen}{split}")
    dtype, kv_dtype = rng.choice([(torch.float32, torch.float32), (torch.float32, torch.float16), (HALF, HALF)])
    config = attention_config(seen, *rng.choice([(6, 2, 24), (4, 1, 16), (2, 2, 32)]))
    caches = TritonOps(DEVICE, dtype, kv_dtype).cache(config), EagerOps(DEVICE, torch.float32, kv_dtype).cache(config)
    starts = [rng.randint(130, 260)] if split else [0, rng.randint(1, 40), KV_BLOCK_SIZE * 2]
    ids = rng.sample(range(40), 40)
    tables = [[ids.pop() for _ in range(blocks_for(start + 128))] for start in starts]
    for block in (block for table in tables for block in table):
        values = torch.randn(caches[0].block_bytes // kv_dtype.itemsize).to(kv_dtype)
        for cache in caches:
            cache.write_block(block, values.view(torch.uint8))

    for _ in range(2):
        sizes = [rng.randint(1, 16)] if split else rng.sample([1, rng.randint(2, 30), rng.choice([33, 64])], 3)
        segments = [
            Segment(0, rows, random_tree(rng, rows) if seen.causal and rng.random() < 0.8 else None, (), table, start)
            for rows, table, start in zip(sizes, tables, starts, strict=True)
        ]
        shape = config[0]
        heads = shape.num_heads, shape.num_kv_heads, shape.num_kv_heads
        inputs = [randn(sum(sizes), each, config[0].head_dim).to(dtype) for each in heads]
        assert_close(*(cache.plan(segments) for cache in caches))
        assert not split or caches[0].batch.data[AttentionPlan._fields.index("splits")] > 1
        sinks = randn(shape.num_heads) + 2 if seen.window else None
        actual = caches[0](1, *map(with_padding, inputs), sinks)
        close(actual, with_padding(caches[1](1, *(each.float() for each in inputs), sinks)).nan_to_num(0), dtype)
        for index, segment in enumerate(segments):
            path = random_path(rng, segment)
            starts[index] += len(path)
            for cache in caches:
                cache.keep_path(segment, path)
    for block in (block for table in tables for block in table):
        assert torch.equal(*(cache.read_block(block) for cache in caches))


def test_attention_ignores_unwritten_memory_and_clamps_to_float16():
    config = attention_config(Visibility(), 2, 1, 16)
    caches = [backend(DEVICE, torch.float32, torch.float16).cache(config) for backend in (TritonOps, EagerOps)]
    inputs = randn(70, 2, 16), randn(70, 1, 16), 1e5 * randn(70, 1, 16)
    for cache in caches:
        for block in range(3):
            cache.write_block(block, torch.full((cache.block_bytes,), 255, dtype=torch.uint8))
        cache.plan([Segment(0, 70, blocks=[2, 0, 1])])
    close(*(cache(1, *inputs) for cache in caches))


def test_the_pool_grows_without_moving_a_block(ops):
    cache = ops.cache(attention_config(Visibility()))
    cache.plan([Segment(0, 3, blocks=[1])])
    before = cache.batch.data.clone()
    cache.reserve(1000)
    cache.plan([Segment(0, 3, blocks=[1])])
    assert torch.equal(cache.batch.data, before)


def test_what_a_kernel_cannot_take_is_refused(ops):
    cache = ops.cache(attention_config(Visibility()))
    with pytest.raises(ValueError, match="at most 64 rows"):
        cache.plan([Segment(0, 65, [-1] + [0] * 64, blocks=range(3))])
    cache.plan([Segment(0, 3, blocks=[0])])
    with pytest.raises(ValueError, match="at least 3 rows"):
        cache(0, randn(2, 6, 24), randn(2, 2, 24), randn(2, 2, 24))
    with pytest.raises(ValueError, match=r"rows of \[8\]"):
        ops.linear(randn(2, 7), maps(ops, random_matrix(FORMATS["Q4_0"], 4, 8))[0])


@pytest.mark.parametrize(
    ("config", "dtype", "passes"),
    [
        # Each pass has a number of rows for each slot. A negative one is a prefill chunk.
        (GatedDeltaShape(1, 2, 12, 20, 4), torch.float32, [(-70, 1), (40, -2)]),
        (GatedDeltaShape(2, 2, 16, 8, 3), HALF, [(1, 2, 1, 5, -17), (8, 1, 1, 1, 3)]),
        (GatedDeltaShape(2, 4, 12, 10, 4, mamba=True), torch.float32, [(-9, 1), (12, -2)]),
        (GatedDeltaShape(1, 1, 20, 40, 2), torch.float32, [(-3,), (64,)]),
    ],
)
def test_the_delta_rule_and_its_commit_over_random_trees(config, dtype, passes):
    rng = random.Random(str(config))
    both = TritonOps(DEVICE, dtype).states([config] * 2), EAGER.states([config] * 2)
    for slot in range(len(passes[0])):
        state = randn(both[0].state_bytes // 4)
        for states in both:
            states.open(slot, state)
    weights = DeltaWeights(
        randn(config.kernel_size, config.channels), -randn(config.value_heads).abs() / 9, randn(config.value_heads)
    )
    if config.mamba:
        weights = weights._replace(conv_bias=randn(config.channels), D=randn(config.value_heads))
    for sizes in passes:
        segments = [
            Segment(slot, abs(rows), random_tree(rng, rows) if rows > 0 else None) for slot, rows in enumerate(sizes)
        ]
        for states in both:
            states.plan(segments)
        for layer in range(2):
            widths = config.channels, config.value_heads, config.value_heads
            inputs = [(3 * randn(sum(map(abs, sizes)), width)).to(dtype) for width in widths]
            actual = both[0](layer, *map(with_padding, inputs), weights)
            expected = both[1](layer, *(each.float() for each in inputs), weights)
            close(actual, with_padding(expected).nan_to_num(0), dtype)
        for segment in segments:
            path = random_path(rng, segment)
            for states in both:
                states.commit(segment.slot, path)
            close(*(states.slots[segment.slot] for states in both))


def test_the_delta_rule_is_stable_when_a_token_repeats(ops):
    """Equal keys, no decay and full updates make a chunk's triangular system as hard as it gets."""
    config = GatedDeltaShape(1, 1, 16, 16, 4)
    weights = DeltaWeights(randn(4, config.channels), -randn(1).abs(), randn(1))
    inputs = randn(1, config.channels).expand(48, -1), randn(48, 1) - 15, randn(48, 1) + 15
    results = []
    for states in (ops.states([config] * 2), EAGER.states([config] * 2)):
        states.open(0)
        states.plan([Segment(0, 48)])
        results.append(states(0, *inputs, weights))
    close(*results)
