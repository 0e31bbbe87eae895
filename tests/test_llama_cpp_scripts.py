"""The parts of the comparisons with llama.cpp that need no llama.cpp."""

import importlib
import io
import math
import struct
from argparse import Namespace
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import gguf_files
from helpers.scripted import FunctionTarget


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts/llama_cpp")
    return importlib.import_module


def test_the_random_27b_has_the_published_files_tensors(script):
    random_27b = script("random_27b")
    _, target = random_27b.target(64)
    assert Counter(spec.type.name for spec in target) == {"Q4_K": 439, "Q6_K": 67, "F32": 360}
    assert sum(map(random_27b.stored_bytes, target)) == pytest.approx(16.8e9, abs=0.05e9)
    _, drafter = random_27b.drafter(64)
    assert (len(drafter), sum(math.prod(spec.shape) for spec in drafter)) == (81, 1_924_404_480)


def test_the_reference_is_written_as_llama_perplexity_reads_it(script):
    logits = torch.randn(9, 5) * 3
    target = FunctionTarget(lambda tokens: logits[len(tokens)], 5)
    chunk = [0, 1, 2, 3, 4, 3, 2, 1]
    file = io.BytesIO()
    list(script("kl_divergence").logit_pairs(target, target, [chunk], file))
    data = file.getvalue()
    assert struct.unpack_from("<8s11i", data) == (b"_logits_", 8, 5, 1, *chunk)
    rows = np.frombuffer(data, [("scale", "<f4"), ("offset", "<f4"), ("levels", "<u2", 6)], offset=52)
    stored = rows["scale"][:, None] * rows["levels"][:, :5] + rows["offset"][:, None]
    np.testing.assert_allclose(stored, logits[5:8].log_softmax(-1), atol=2e-4)


def test_costs_sets_each_of_our_figures_against_llama_cpps_better_setting(script, saved, drafter_folder, tmp_path):
    costs = script("costs")
    folder = saved("llama")[1]
    model = gguf_files.of_model(folder).write(tmp_path / "model.gguf")
    draft = gguf_files.of_drafter(drafter_folder, folder).write(tmp_path / "drafter.gguf")
    options = Namespace(model=model, draft=draft, widths=[1, 6], context=8, prefill=8, decode=2, repeats=2)
    ours = costs.time_dflash2(options)
    assert ours.keys() >= {costs.PREFILL, costs.DECODE, costs.DRAFT, costs.STEP, costs.pass_name(6)}

    rounds = {
        "dflash2": [{"a": 1, "b": 3}],
        "on": [{"a": 2, "b": 9}],
        "off": [{"a": 4, "b": 5}, {"a": 4, "b": 6}, {"a": 4, "b": 100}],
    }
    assert costs.report(rounds).splitlines()[2:] == ["| a | 1 | 2 | on | 0.50 |", "| b | 3 | 6 | off | 0.50 |"]


def test_long_context_reports_ratios_to_our_speeds_and_the_speed_kept(script, target):
    long_context = script("long_context")
    assert min(long_context.time_dflash2(target, [[1, 2], list(range(40))], 3)) > 0
    row = long_context.report("peer", long_context.Speeds(10, 2, 8), long_context.Speeds(30, 8, 10))
    assert row == "| peer | 10.0 (ours: 3.00x) | 2.0 (ours: 4.00x) | 8.0 (ours: 1.25x) | 25% |"
