"""The random-weight GGUF files that stand in for large models in benchmarks."""

import math
import runpy
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from dflash2 import LLM, SamplingParams

script = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts/llama_cpp/random_model.py")))


def parameters(specs):
    return sum(math.prod(spec.shape) for spec in specs)


def test_qwen3_8_has_the_published_files_tensors():
    model = script.MODELS["qwen3.8-27b"]
    _, target = script.target(model, 64)
    assert Counter(spec.type.name for spec in target) == {"Q4_K": 439, "Q6_K": 67, "F32": 360}
    assert sum(map(script.stored_bytes, target)) == pytest.approx(16.8e9, abs=0.05e9)
    _, drafter = script.drafter(model, 64)
    assert (len(drafter), parameters(drafter)) == (81, 1_924_404_480)


def test_the_other_models_have_the_published_sizes():
    assert parameters(script.target(script.MODELS["qwen3-30b-a3b"], 48)[1]) == 30_532_122_624
    muse = script.MODELS["muse-glimmer-30b"]
    assert parameters(script.target(muse, 52)[1]) == pytest.approx(28e9, abs=0.5e9)  # its file's size label
    assert parameters(script.drafter(muse, 52)[1]) == 2_772_159_744


@pytest.mark.parametrize(("name", "layers"), [("qwen3.8-27b", 4), ("muse-glimmer-30b", 4), ("qwen3-30b-a3b", 2)])
def test_a_narrow_copy_runs_with_its_drafter_and_does_not_repeat_itself(tmp_path, name, layers):
    model = script.MODELS[name]._replace(vocab=512, hidden=256, feed_forward=256)
    script.write(tmp_path / "model.gguf", model.architecture, model, *script.target(model, layers))
    script.write(tmp_path / "drafter.gguf", "dflash", model, *script.drafter(model, layers))
    llm = LLM(tmp_path / "model.gguf", tmp_path / "drafter.gguf", strategy="chain")
    assert len(set(llm.generate("Hello", SamplingParams(8, temperature=0)).token_ids)) > 5
