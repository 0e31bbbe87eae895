"""The GGUF files with random weights on which llama.cpp is compared."""

import importlib
import math
from collections import Counter
from pathlib import Path

import pytest


@pytest.fixture
def random_model(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts/llama_cpp")
    return importlib.import_module("random_model")


def test_the_random_27b_has_the_published_files_tensors(random_model):
    model = random_model.MODELS["qwen3.8-27b"]
    _, target = random_model.target(model, 64)
    assert Counter(spec.type.name for spec in target) == {"Q4_K": 439, "Q6_K": 67, "F32": 360}
    assert sum(map(random_model.stored_bytes, target)) == pytest.approx(16.8e9, abs=0.05e9)
    _, drafter = random_model.drafter(model, 64)
    assert (len(drafter), sum(math.prod(spec.shape) for spec in drafter)) == (81, 1_924_404_480)
