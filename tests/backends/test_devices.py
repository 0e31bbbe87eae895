"""What can be shown of the GPU path without a GPU, and the benchmark at full size."""

import runpy
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers.loading import with_cards
from helpers.published import NATIVE, parse
from helpers.requests import text
from helpers.targets import ROUNDING, TAPS, prefill
from torch.testing import assert_close

from dflash2 import LLM, DFlash2Error, SamplingParams
from dflash2.backends.eager import attention
from dflash2.backends.eager.ops import EagerOps
from dflash2.backends.segments import Segment
from dflash2.backends.select import choose_device, choose_dtype
from dflash2.cli import main
from dflash2.loader.drafter import _drafting_ops
from dflash2.loader.published import published_drafter
from dflash2.models.decoder import LanguageModel
from dflash2.models.families import family_of
from dflash2.models.targets.builtin import BuiltinTarget
from dflash2.util.fields import Fields
from dflash2.weights.safetensors import WeightFiles


@pytest.mark.parametrize("family", ["qwen3-windowed", "hybrid"])
def test_a_pass_and_its_commit_read_nothing_back_from_the_device(saved, family):
    """On the meta device, reading a value raises, and so does mixing in a CPU tensor."""
    folder = saved(family)[1]
    target = BuiltinTarget(
        Fields.read(folder / "config.json"), WeightFiles.of_model(folder), EagerOps("meta", torch.bfloat16)
    )
    slot, _ = prefill(target, text(9))
    other = target.open(9)
    output, _ = target.forward([Segment.of(slot, [1, 2, 3], [-1, 0, 0]), Segment.of(other, text(5))], TAPS)
    target.commit(slot, [0, 2])
    assert output.logits.is_meta
    assert output.logits.dtype == output.features.dtype == torch.bfloat16


@pytest.mark.parametrize("family", ["qwen3-windowed", "llama"])
def test_eager_attention_suits_the_fused_kernels_and_bounds_its_scores(saved, load, monkeypatch, family):
    calls = []

    def attend(queries, keys, values, mask):
        assert queries.shape[:2] == keys.shape[:2]  # no call needs `enable_gqa`
        calls.append(queries.shape[:3].numel() * keys.shape[2])
        return usual(queries, keys, values, mask)

    model, folder = saved(family)
    expected = model(torch.tensor([text(90)])).logits[0, -1]
    usual = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    monkeypatch.setattr(attention, "_MAX_SCORES", 4000)
    assert_close(prefill(load(folder, "torch"), text(90))[1].logits[0], expected, **ROUNDING)
    assert 2000 < max(calls) <= 4000


def test_a_cuda_device_is_chosen_by_number_and_never_gets_cudnns_attention(monkeypatch):
    chosen = []
    with_cards(monkeypatch, ["sm_86"], major=8, minor=6)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    assert [choose_device("cuda:1")] == chosen == [torch.device("cuda", 1)]
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    with pytest.raises(DFlash2Error, match="cuda:0 to cuda:1"):
        LLM("unread", device="cuda:2")
    for name in ("cuda:", "cuda:-1", "cuda:01", "cuda:999", "cpu:1"):
        with pytest.raises(DFlash2Error, match="device cannot be"):
            LLM("unread", device=name)


def test_the_command_line_takes_a_numbered_device(capsys):
    assert main(["generate", "Hi", "--device", "cuda:1"]) != 0
    assert "finds no cuda device" in capsys.readouterr().err


def test_without_triton_there_is_one_notice_and_the_eager_path(saved, drafter_folder, monkeypatch, caplog):
    monkeypatch.setenv("DFLASH2_KERNELS", "triton")
    monkeypatch.setitem(sys.modules, "dflash2.backends.cuda.graph", None)
    assert len(LLM(saved("llama")[1], drafter_folder).generate("Hi", SamplingParams(3)).token_ids) == 3
    assert caplog.text.count("needs a working Triton") == 1


@pytest.mark.parametrize(("has_bfloat16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_float16_targets_drafter_keeps_its_stored_size_if_the_card_can(monkeypatch, has_bfloat16, dtype):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16)
    target = EagerOps("cuda:0", torch.float16)
    assert _drafting_ops(target).dtype == dtype


@pytest.mark.parametrize(
    ("card", "hip", "built", "driven"),
    [
        ({"major": 6, "minor": 1}, None, ["sm_75", "sm_80", "compute_120"], False),
        ({"major": 8, "minor": 9}, None, ["sm_75", "sm_86", "sm_90a"], True),
        ({"major": 12, "minor": 0}, None, ["sm_80", "sm_90"], False),
        ({"major": 12, "minor": 0}, None, ["sm_80", "compute_90"], True),
        ({"gcnArchName": "gfx942:sramecc+"}, "7.0", ["gfx942", "gfx1100"], True),
        ({"gcnArchName": "gfx1010"}, "7.0", ["gfx942", "gfx1100"], False),
    ],
)
def test_auto_passes_over_a_card_that_torch_cannot_drive(monkeypatch, caplog, card, hip, built, driven):
    with_cards(monkeypatch, built, **card)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert {choose_device("auto").type for _ in range(2)} == {"cuda" if driven else "cpu"}
    assert caplog.text.count("cannot drive the Card") == (not driven)
    if not driven:
        with pytest.raises(DFlash2Error, match="Install a build of torch"):
            choose_device("cuda")


def test_a_card_without_bfloat16_computes_in_float16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    assert choose_dtype(torch.device("cuda"), torch.bfloat16, 1) == torch.float16


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA"), MemoryError(), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")],
    ids=repr,
)
@pytest.mark.parametrize("stage", ["__init__", "forward"])
def test_running_out_of_memory_is_one_clear_message(saved, monkeypatch, capsys, error, stage):
    monkeypatch.setattr(BuiltinTarget, stage, Mock(side_effect=error))
    assert main(["generate", "Hi", "--model", str(saved("llama")[1]), "--strategy", "plain"]) == 1
    assert capsys.readouterr().err.startswith("error: The device ran out of memory. Close other programs")
    with pytest.raises(DFlash2Error, match="ran out of memory"):
        LLM(saved("llama")[1], strategy="plain").generate("Hi")


@pytest.fixture
def full_size():
    return runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "full_size.py"))


def test_the_full_size_benchmark_has_the_published_sizes(full_size):
    name = "qwen3-4b"
    backbone = family_of(Fields(full_size["PAIRS"][name][0], name)).config()
    shapes = LanguageModel(EagerOps(), backbone, tied=True).shapes().values()
    assert sum(torch.Size(shape).numel() for shape in shapes) / 1e9 == pytest.approx(4.02, abs=0.01)
    drafter = full_size["PAIRS"][name][1] | {"architectures": ["DFlashDraftModel"], "num_target_layers": backbone.depth}
    ours = parse(drafter)
    published = parse(NATIVE[published_drafter(name).removeprefix("z-lab/")][0])
    assert replace(ours, backbone=replace(ours.backbone, max_positions=published.backbone.max_positions)) == published


def test_the_27b_has_the_published_size_and_fits_a_24_gb_card(full_size):
    weights = full_size["random_weights"]("qwen3.8-27b", torch.device("cpu"))
    assert sum(torch.Size(weights.shape(name)).numel() for name in weights.names) / 1e9 == pytest.approx(26.9, abs=0.05)
    assert weights.size < 16e9
    values = weights.read("model.layers.0.linear_attn.in_proj_a.weight").dequantise()
    assert (float(values.mean()), float(values.std())) == pytest.approx((0, 0.02), abs=0.003)


def test_the_gpu_report_can_be_rehearsed_on_the_cpu(monkeypatch, capsys):
    scripts = Path(__file__).parents[2] / "scripts"
    monkeypatch.syspath_prepend(scripts)
    monkeypatch.setattr("sys.argv", ["gpu_report.py", "tiny-hybrid", "--device", "cpu"])
    runpy.run_path(str(scripts / "gpu_report.py"), run_name="__main__")
    report = capsys.readouterr().out
    assert all(part in report for part in ("Cost by width", "plain steps", "A training step"))
