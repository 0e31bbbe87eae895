"""Compile every Triton kernel for real GPUs, as the largest published models launch it. No GPU is needed:

    TRITON_INTERPRET=0 ./test tests/compile_triton.py

The models run on meta tensors, and each launch stops after compiling.
"""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
import triton
from helpers import published
from helpers.meta import META, loaded, meta_matrix
from helpers.quantised import FORMATS
from triton.backends.compiler import GPUTarget

from dflash2.backends.cuda import attention, matmul
from dflash2.backends.cuda.ops import TritonOps
from dflash2.backends.segments import Segment
from dflash2.models.decoder import LanguageModel
from dflash2.models.experts import SparseMoe
from dflash2.models.spec import ExpertsSpec, MlpSpec
from dflash2.speculation.drafter.network import Drafter

# For each architecture: its processors, and the shared memory that a kernel may take. What is compiled for an A100 is
# held to the limit of the 24 GB cards of its family, which is lower.
GPUS = {80: (108, 99 * 1024), 90: (132, 227 * 1024)}
MAX_SPILLED_BYTES = 1024  # of one thread's registers


@pytest.fixture(params=GPUS, ids="sm_{}".format)
def ops(request, monkeypatch, tmp_path):
    """Ops whose launches compile for the architecture. At the end, every kernel must be within its limits."""
    assert not triton.knobs.runtime.interpret, "set TRITON_INTERPRET=0"
    processors, shared_memory = GPUS[request.param]
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
        get_current_device=lambda: request.param,
        get_current_stream=lambda device: 0,
    )
    kernels = set()

    def compile_only(kernel, grid):
        assert 0 < grid[0] < 2**31
        assert all(0 < size < 2**16 for size in grid[1:])
        return lambda *args, **kwargs: kernels.add(kernel.warmup(*args, grid=grid, **kwargs))

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "__getitem__", compile_only)
    for module in (attention, matmul):
        monkeypatch.setattr(module, "processors", lambda device: processors)
    with torch.inference_mode():
        yield TritonOps(META, torch.bfloat16)
    assert kernels
    for kernel in kernels:
        (tmp_path / "cubin").write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "cubin"], text=True
        )
        spilled = int(re.search(r"STACK:(\d+)", usage)[1])
        if kernel.name in ("matmul", "dequantise"):  # they read codes as denormal floats
            assert not re.search(r"(mul|fma)\S*\.ftz", kernel.asm["ptx"])
        assert kernel.metadata.shared <= shared_memory, kernel.name
        assert spilled <= MAX_SPILLED_BYTES, kernel.name


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


class Caches:
    def __init__(self, ops, config, segments):
        self.attention = ops.cache(config.attention_layers)
        self.positions = self.attention.plan(segments)
        if config.recurrent_layers:
            self.recur = ops.states(config.recurrent_layers)
            self.recur.open(0)
            self.recur.plan(segments)

    def __call__(self, *arguments):
        return self.attention(*arguments)


@pytest.mark.parametrize(("name", "quantised"), [("Qwen3-4B", False), ("Qwen3.8-27B", True)])
def test_a_target_prefills_verifies_and_commits(ops, name, quantised):
    config = published.target(name, layers=4)
    model = loaded(LanguageModel(ops, config, tied=False), quantised=quantised)
    for rows, parents in [(512, None), (8, [-1, 0, 0, 1, 2, 4, 5, 6])]:
        segment = Segment(0, rows, parents, blocks=range(64), start=1000)
        caches = Caches(ops, config, [segment])
        hidden, *_ = model.model(empty(rows, dtype=torch.int64), caches.positions, caches, ())
    model.lm_head(hidden)
    caches.attention.keep_path(segment, [0, 2, 4])
    if config.recurrent_layers:
        caches.recur.commit(0, [0, 2, 4])


@pytest.mark.parametrize("name", ["Qwen3-4B-DFlash-b16", "Qwen3.8-27B-DFlash2"])
def test_a_drafter_drafts(ops, name):
    config = published.parse(published.NATIVE[name][0])
    drafter = loaded(Drafter(ops, config), quantised=False)
    drafter.context(empty(5, drafter.fc.in_features), empty(5, dtype=torch.int64))
    caches = Caches(ops, config.backbone, [Segment(0, config.block_size, blocks=range(128), start=3000)])
    hidden = drafter(empty(1, config.block_size, config.target_width), caches.positions[None], caches)[:, 1:]
    candidates = empty(1, config.block_size - 1, config.head.candidates, dtype=torch.int64)
    drafter.head.pair_scores(hidden, empty(1, dtype=torch.int64), candidates)


@pytest.mark.parametrize(
    ("format", "rows"),
    [
        ("Q3_K", 1),
        ("Q6_K", 128),
        ("IQ4_XS", 1),
        ("zero-point4", 1),
        ("nvfp4", 1),
        ("fp8", 1),
        (None, 128),
    ],
)
def test_the_other_traits_of_formats_and_the_largest_tiles(ops, format, rows):
    weight = meta_matrix(FORMATS[format], 5120, 17408) if format else empty(5120, 17408)
    ops.linear(
        empty(rows, 17408), SimpleNamespace(weight=ops.load_matrix(weight), bias=None), residual=empty(rows, 5120)
    )


@pytest.mark.parametrize("quantised", [False, True])
def test_the_experts_of_qwen3_30b_a3b(ops, quantised):
    spec = ExpertsSpec(MlpSpec(768, "silu"), count=128, active=8, routing="softmax of the top k")
    experts = loaded(SparseMoe(ops, 2048, spec), quantised=quantised)
    for rows in (1, 512):
        experts(empty(rows, 2048), empty(rows, 2048))


def test_the_norm_before_the_residual_of_muse_glimmer(ops):
    ops.rms_norm(empty(8, 6656), empty(6656), 1e-5, empty(8, 6656))


def test_the_largest_tiles_in_float32(ops):
    """A model that is stored in float32 computes in it."""
    ops.swiglu(
        empty(128, 5120, dtype=torch.float32), *[SimpleNamespace(weight=empty(17408, 5120).float(), bias=None)] * 2
    )
    config = published.target("Qwen3.8-27B", layers=4)
    cache = TritonOps(META, torch.float32, torch.float16).cache(config.attention_layers)
    cache.plan([Segment(0, 512, blocks=range(16))])
    cache(0, *(empty(512, heads, 256, dtype=torch.float32) for heads in (24, 4, 4)))
