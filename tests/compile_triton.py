"""Compile every Triton kernel for real GPUs, as the largest published models launch it. No GPU is needed:

    TRITON_INTERPRET=0 ./test tests/compile_triton.py

The models run on meta tensors, and each launch stops after compiling.
"""

import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from helpers import published, qwen27b
from helpers.cards import CARDS, pretend
from helpers.meta import META, loaded, meta_matrix
from helpers.quantised import FORMATS

from dflash2.backends.cuda.graph import GraphedOps
from dflash2.backends.cuda.ops import TritonOps
from dflash2.backends.segments import Segment, blocks_for
from dflash2.engine.contracts import Request
from dflash2.loader import self_check
from dflash2.models.decoder import LanguageModel
from dflash2.models.experts import SparseMoe
from dflash2.models.spec import ExpertsSpec, MlpSpec
from dflash2.speculation.drafter.network import Drafter

MAX_SPILLED_BYTES = 1024  # of one thread's registers
TUNED = ["sm_86", "sm_90"]


@pytest.fixture
def ops(card, monkeypatch, tmp_path):
    """Ops whose launches compile for the card. At the end, every kernel must be within its limits."""
    kernels = pretend(monkeypatch, card)
    with torch.inference_mode():
        ops = TritonOps(META, torch.float16 if card == "sm_75" else torch.bfloat16)
        ops.kernels = kernels
        yield ops
    assert kernels
    for kernel in kernels:
        assert kernel.metadata.shared <= CARDS[card][2], kernel.name
        if "cubin" in kernel.asm:
            spilled = int(re.search(r"STACK:(\d+)", dumped(kernel, "-res-usage", tmp_path))[1])
        else:
            spilled = 4 * int(re.search(r"vgpr_spill_count: +(\d+)", kernel.asm["amdgcn"])[1])
        assert spilled <= MAX_SPILLED_BYTES * (1 if card in TUNED else 4), kernel.name


def dumped(kernel, option, folder):
    (folder / "cubin").write_bytes(kernel.asm["cubin"])
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    return subprocess.check_output([tool, option, folder / "cubin"], text=True, env={"PATH": str(tool.parent)})


def multiply(ops, format, rows):
    weight = meta_matrix(FORMATS[format], 5120, 17408) if format else empty(5120, 17408, dtype=ops.dtype)
    ops.linear(empty(rows, 17408, dtype=ops.dtype), SimpleNamespace(weight=ops.load_matrix(weight), bias=None))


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


@pytest.mark.parametrize(
    ("card", "name", "quantised"), [*((card, "Qwen3.8-27B", True) for card in CARDS), ("sm_90", "Qwen3-4B", False)]
)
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


@pytest.mark.parametrize("card", ["sm_75", "sm_86", "gfx1100"])
def test_a_drafter_drafts(ops, card):
    """Beside a float16 target on Turing, it computes in float32."""
    ops = TritonOps(META, torch.float32, torch.float16, int8=True) if card == "sm_75" else ops
    config = published.parse(published.NATIVE["Qwen3.8-27B-DFlash2"][0])
    drafter = loaded(Drafter(ops, config), quantised=False)
    drafter.context(empty(5, drafter.fc.in_features), empty(5, dtype=torch.int64))
    caches = Caches(ops, config.backbone, [Segment(0, config.block_size, blocks=range(128), start=3000)])
    hidden = drafter(empty(1, config.block_size, config.target_width, dtype=ops.dtype), caches.positions[None], caches)[
        :, 1:
    ]
    candidates = empty(1, config.block_size - 1, config.head.candidates, dtype=torch.int64)
    drafter.head.pair_scores(hidden, empty(1, dtype=torch.int64), candidates)


@pytest.mark.parametrize("card", CARDS)
def test_the_largest_tiles(ops):
    for format in ("Q8_0", None):
        multiply(ops, format, 128)


@pytest.mark.parametrize("card", ["sm_86"])
@pytest.mark.parametrize("format", ["zero-point4", "nvfp4", "fp8"])
def test_the_other_traits_of_formats(ops, format):
    multiply(ops, format, 1)


@pytest.mark.parametrize("card", TUNED)
@pytest.mark.parametrize("format", qwen27b.UD_SHARES)
def test_a_weight_takes_at_most_seven_instructions(ops, format, tmp_path):
    """In the innermost loop with a product, of a pass of eight rows. A thread takes 128 weights in each round."""
    multiply(ops, format, 8)
    (kernel,) = ops.kernels
    code = [
        (int(at, 16), text) for at, text in re.findall(r"/\*(\w{4,5})\*/ +(.*?);", dumped(kernel, "-sass", tmp_path))
    ]
    jumps = [(int(jump[1], 16), at) for at, text in code if (jump := re.search(r"BRA.*0x(\w+)", text))]
    loops = [[text for at, text in code if first <= at <= last] for first, last in jumps]
    assert 2 < min(len(loop) for loop in loops if any("MMA" in text for text in loop)) / 128 <= 7


@pytest.mark.parametrize("card", ["sm_86"])
@pytest.mark.parametrize("quantised", [False, True])
def test_the_experts_of_qwen3_30b_a3b(ops, quantised):
    spec = ExpertsSpec(MlpSpec(768, "silu"), count=128, active=8, normalise=True)
    experts = loaded(SparseMoe(ops, 2048, spec), quantised=quantised)
    for rows in (1, 512):
        experts(empty(rows, 2048), empty(rows, 2048))


@pytest.mark.parametrize("card", ["sm_86"])
def test_the_norm_before_the_residual_of_muse_glimmer(ops):
    ops.rms_norm(empty(8, 6656), empty(6656), 1e-5, empty(8, 6656))


@pytest.mark.parametrize("card", ["sm_86"])
def test_the_largest_tiles_in_float32(ops):
    """A model that is stored in float32 computes in it."""
    ops.swiglu(
        empty(128, 5120, dtype=torch.float32), *[SimpleNamespace(weight=empty(17408, 5120).float(), bias=None)] * 2
    )
    config = published.target("Qwen3.8-27B", layers=4)
    cache = TritonOps(META, torch.float32, torch.float16).cache(config.attention_layers)
    cache.plan([Segment(0, 512, blocks=range(16))])
    cache(0, *(empty(512, heads, 256, dtype=torch.float32) for heads in (24, 4, 4)))


def test_the_27b_needs_few_kernels_and_all_are_compiled_at_load(monkeypatch):
    """Nothing is really compiled here: each new kernel is only counted."""
    pretend(monkeypatch, "sm_86")
    compiled = set()
    monkeypatch.setattr(triton.JITFunction, "_do_compile", lambda kernel, key, *_: compiled.add((kernel, key)))
    monkeypatch.setattr(GraphedOps, "capture", lambda ops, function: function)
    monkeypatch.setattr(self_check, "_first_mismatch", lambda results, *_: bool(list(results)) and None)
    monkeypatch.setattr(
        torch.Tensor, "tolist", lambda x, usual=torch.Tensor.tolist: [*range(len(x))] if x.is_meta else usual(x)
    )
    monkeypatch.setenv("DFLASH2_KERNELS", "triton")
    target = self_check.checked_target(qwen27b.target(GraphedOps(META, torch.bfloat16), qwen27b.unsloth))
    proposer = qwen27b.drafter(target).proposer(as_published=False)
    assert target.kernels == proposer.storage.layout[:6] == "triton"
    at_load = set(compiled)
    assert 30 < len(at_load) <= 80

    with torch.inference_mode():
        for rows in (1, 2, 3, 5, 8, 15, 17, 32, 33, 64, 127, 129, 512):
            tree = [-1] + [0] * (rows - 1) if rows <= 64 else range(-1, rows - 1)
            slot = target.open(2 * rows)
            for parents, path in ((None, range(rows)), (tree, sorted({0, rows - 1}))):
                (output,) = target.forward([Segment.of(slot, [1] * rows, parents)], proposer.taps)
                target.commit(slot, path)
            requests = [
                Request([rows * 400] * (rows + 1), 999, None, i, list(range(blocks_for(999)))) for i in range(rows % 19)
            ]
            for request in requests:
                proposer.open(request)
                proposer.observe(request, output.features)
            if requests:
                proposer.lattice(requests)
    assert compiled == at_load
