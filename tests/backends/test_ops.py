"""Each native kernel against its torch twin, on every instruction set that this machine can run."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import tiny
from torch.testing import assert_close

from dflash2.backends.cpu.ops import NativeOps, instruction_sets
from dflash2.backends.eager.ops import EagerOps
from dflash2.models.modules import Linear

TORCH = EagerOps()
ROOT = Path(__file__).parents[2]


@pytest.fixture(params=tiny.NATIVE)
def ops(request):
    return NativeOps(request.param)


def linear(ops, weight, bias=None):
    module = Linear(ops, weight.shape[1], weight.shape[0], bias=bias is not None)
    module.load({"weight": weight, "bias": bias}.get)
    return module


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (6, 64, 96), (13, 37, 45), (50, 130, 70)])
def test_matmuls_and_rows(ops, dtype, rows, inputs, outputs):
    first, second = (torch.randn(2, outputs, inputs) / inputs**0.5).to(dtype)
    x = torch.randn(rows, inputs)
    bias = torch.randn(outputs)
    residual = torch.randn(rows, outputs)

    def results(ops):
        maps = linear(ops, first, bias), linear(ops, second)
        return [*ops.linear(x, *maps), maps[0](x, residual), ops.swiglu(x, *maps)]

    assert_close(results(ops), results(TORCH))
    ids = torch.randint(outputs, (2, rows))
    assert torch.equal(linear(ops, first).rows(ids), first[ids].float())


@pytest.mark.parametrize("name", tiny.NATIVE)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (6, 64, 96), (13, 37, 45), (50, 130, 1100), (3, 4130, 40)]
)
def test_int8_matmuls_are_those_of_the_rounded_weights_and_activations(name, rows, inputs, outputs):
    ops = NativeOps(name, int8=True)
    weight = torch.randn(outputs, inputs) / inputs**0.5
    x = torch.randn(rows, inputs)
    bias = torch.randn(outputs)
    residual = torch.randn(rows, outputs)
    # Equal extremes side by side are where byte products would overflow.
    weight[0] = 1
    x[0] = -3
    weight[-1, :32] = 0
    x[-1, :32] = 0
    table = linear(ops, weight, bias)
    stored = table.rows(torch.arange(outputs))
    assert ((stored - weight).abs() <= weight.abs().amax(1, keepdim=True) / 240).all()

    groups = torch.nn.functional.pad(x, (0, -inputs % 32)).view(rows, -1, 32)
    pair_sums = groups.view(rows, -1, 16, 2).sum(-1)
    steps = torch.cat([groups, pair_sums], -1).abs().amax(-1, keepdim=True) / 127
    rounded = ((groups * (1 / steps)).nan_to_num(0).round() * steps).flatten(1)[:, :inputs]
    expected = rounded @ stored.T + bias
    assert_close(table(x, residual), expected + residual, rtol=1e-5, atol=1e-4)
    assert_close(ops.swiglu(x, table, table), torch.nn.functional.silu(expected) * expected, rtol=1e-4, atol=1e-4)
    assert torch.equal(table(x), torch.cat([table(row[None]) for row in x]))
    assert table(x * torch.nan).isnan().all()


@pytest.mark.skipif("avx512bf16" not in instruction_sets(), reason="the processor has no bfloat16 dot product")
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 2, 1), (6, 64, 96), (13, 38, 45), (50, 4130, 70)])
def test_bfloat16_dot_products_are_those_of_the_rounded_activations(rows, inputs, outputs):
    ops = NativeOps("avx512bf16")
    weight = (torch.randn(outputs, inputs) / inputs**0.5).bfloat16()
    x = torch.randn(rows, inputs)
    table = linear(ops, weight)
    assert_close(table(x), x.bfloat16().float() @ weight.float().T, rtol=1e-5, atol=1e-4)
    assert torch.equal(table(x), torch.cat([table(row[None]) for row in x]))
    assert table(x * torch.nan).isnan().all()
    weight[outputs // 2 :] *= 2
    ops.put_rows(table, outputs // 2, weight[outputs // 2 :].float())
    assert torch.equal(table.rows(torch.arange(outputs)), weight.float())

    exact = Linear(ops, inputs, outputs, exact=True)
    exact.load(lambda _: weight)
    assert_close(exact(x), x @ weight.float().T, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("k", "rank"), [(1, 1), (4, 12), (16, 128)])
def test_pair_scores(ops, k, rank):
    arguments = torch.randn(3, 5, rank), torch.randint(50, (3,)), torch.randint(50, (3, 5, k))
    codes = torch.randn(2, 50, rank).bfloat16().unbind()
    assert_close(ops.pair_scores(*arguments, codes), TORCH.pair_scores(*arguments, codes), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(("first", "count"), [(0, 70), (15, 1), (30, 5), (66, 4)])
def test_rows_are_replaced_in_place(ops, int8, first, count):
    ops = NativeOps(ops.name, int8=int8)
    weight = torch.randn(70, 40)
    rows = torch.randn(count, 40)
    table = linear(ops, weight)
    ids = torch.arange(70)
    ops.put_rows(table, first, rows)
    weight[first : first + count] = rows
    assert torch.equal(table.rows(ids), linear(ops, weight).rows(ids))


def test_every_half_precision_value_widens_exactly(ops):
    for dtype in (torch.float16, torch.bfloat16):
        values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]
        table = linear(ops, values)
        assert_close(table.rows(torch.arange(2**16)), values.float(), rtol=0, atol=0, equal_nan=True)
        assert_close(table(torch.ones(1, 1)).T, values.float(), rtol=0, atol=0, equal_nan=True)


def test_a_row_outside_the_table_is_not_read(ops):
    assert linear(ops, torch.ones(3, 4)).rows(torch.tensor([-1, 3, 2**40])).isnan().all()


def test_the_activation_holds_at_extremes(ops):
    x = torch.cat([torch.linspace(-120, 120, 4001), torch.tensor([-1e6, 1e6])])[:, None]
    one = torch.ones(1, 1)
    assert_close(
        ops.swiglu(x, linear(ops, one), linear(ops, one)), torch.nn.functional.silu(x) * x, rtol=1e-6, atol=1e-12
    )


@pytest.mark.parametrize("width", [2, 16, 40, 128])
def test_norm_and_rotary(ops, width):
    x = torch.randn(7, 3, width) * 30
    weight = torch.randn(width)
    assert_close(ops.rms_norm(x, weight, 1e-5), TORCH.rms_norm(x, weight, 1e-5))
    assert_close(ops.rms_norm(x, weight, 1e-5, x), TORCH.rms_norm(x, weight, 1e-5) + x)
    positions = torch.randint(200_000, (7,))
    frequencies = torch.rand(width // 2)
    rotation = TORCH.rotation(positions, frequencies, 1.2)
    assert_close(ops.rotation(positions, frequencies, 1.2), rotation)
    assert_close(ops.rotate(x, rotation), TORCH.rotate(x, rotation))


@pytest.mark.parametrize("cap", [0, 20])
def test_logits_are_scaled_and_capped(ops, cap):
    x = torch.logspace(-6, 6, 3 * 3001).view(3, -1) * torch.randn(3001).sign()
    assert_close(ops.soft_cap(x, 0.2, cap), TORCH.soft_cap(x.double(), 0.2, cap).float(), rtol=1e-6, atol=0)
    assert ops.soft_cap(x * torch.nan, 0.2, cap).isnan().all()


@pytest.mark.parametrize(("taps", "group_size"), [(1, 4), (2, 16), (3, 6), (7, 48)])
@pytest.mark.parametrize("side", [0, 1])
def test_convolution(ops, taps, group_size, side):
    x = torch.randn(3, 5, 48)
    base = torch.randn(2, taps, 48)
    arguments = x, base, torch.randn(3, 5, 2, taps, 48 // group_size), side, torch.randn_like(x) if side else None
    assert_close(ops.convolve(*arguments), TORCH.convolve(*arguments))


@pytest.mark.parametrize(("width", "k"), [(1, 1), (16, 16), (37, 5), (5003, 16)])
def test_top_k_breaks_ties_by_index(ops, width, k):
    for x in (
        torch.randn(2, 3, width) - 5,
        torch.randint(4, (2, 3, width)).float(),
        torch.full((1, width), -torch.inf),
    ):
        values, indices = x.sort(descending=True, stable=True)
        assert_close(ops.top_k(x, k), (values[..., :k], indices[..., :k]))


def test_a_row_is_the_same_to_the_bit_in_any_batch_and_on_any_threads(ops):
    module = linear(ops, torch.randn(200, 300).bfloat16())
    x = torch.randn(40, 300)
    together = module(x)
    threads = torch.get_num_threads()
    try:
        for rows in range(1, 30):
            torch.set_num_threads(1 + rows % 5)
            assert torch.equal(module(x[-rows:]), together[-rows:])
    finally:
        torch.set_num_threads(threads)


def test_a_replay_follows_its_inputs_and_outgrows_its_graph(ops):
    module = linear(ops, torch.randn(24, 24))
    weight = torch.randn(24)
    recordings = []

    def function(x):
        kept = module(x).view(-1, 2, 12)  # only a view of this buffer stays alive
        for _ in range(4):
            x = module(ops.rms_norm(x, weight, 1e-5), x)
        return [x, kept]

    replay = ops.capture(lambda x: recordings.append(len(x)) or function(x))
    for rows in (3, 1, 9, 700, 2):
        x = torch.randn(rows, 24)
        assert_close(replay(x), function(x), rtol=0, atol=0)
    assert len(recordings) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_one_openmp_runtime_is_loaded():
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    assert len([path for path in mapped if Path(path).name.startswith(("libgomp", "libomp", "libiomp"))]) == 1


@pytest.mark.interpreted
@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")),
    reason="needs g++-aarch64-linux-gnu and qemu-user",
)
def test_neon_agrees_with_the_portable_kernels_under_emulation(tmp_path):
    compiler = ["aarch64-linux-gnu-g++", "-std=c++17", "-ffp-contract=off", f"-I{ROOT / 'csrc'}"]
    table = ["-march=armv8.2-a+dotprod", "-c", ROOT / "csrc/kernels/table.cpp"]
    # The oracle runs only once, so it is not worth optimising.
    builds = [
        subprocess.Popen(
            [*compiler, level, f"-DDFLASH2_ISA={isa}", f"-DDFLASH2_{isa}", *table, f"-o{isa}.o"], cwd=tmp_path
        )
        for isa, level in {"neon": "-O3", "portable": "-O0"}.items()
    ]
    assert [build.wait() for build in builds] == [0, 0]
    sources = [ROOT / "tests/compare_kernels.cpp", ROOT / "csrc/program.cpp", "neon.o", "portable.o"]
    subprocess.run([*compiler, "-O1", "-DDFLASH2_HAS_neon", "-static", "-fopenmp", *sources], cwd=tmp_path, check=True)
    result = subprocess.run(["qemu-aarch64", "a.out"], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "neon agrees with portable, and is batch-invariant\n"
