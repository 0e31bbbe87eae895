"""What can be shown of the GPU path without a GPU, and the benchmark at full size."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import tiny
from helpers.published import NATIVE, parse
from helpers.requests import text
from helpers.targets import TAPS, prefill

from dflash2.backends.eager.ops import EagerOps
from dflash2.checkpoint.safetensors import WeightFiles
from dflash2.config.fields import Fields
from dflash2.config.model import ModelConfig
from dflash2.config.published import published_drafter
from dflash2.core import Segment
from dflash2.errors import notices
from dflash2.models.decoder import LanguageModel
from dflash2.targets.builtin import BuiltinTarget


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


@pytest.fixture
def full_size():
    script = runpy.run_path(str(Path(__file__).parent.parent / "scripts" / "full_size.py"))
    yield script["main"].__globals__
    notices.filters.clear()


@pytest.mark.parametrize(("name", "billions"), [("qwen3-4b", 4.02), ("qwen3.5-4b", 4.21)])
def test_the_full_size_benchmark_has_the_published_sizes(full_size, name, billions):
    backbone = ModelConfig.parse(Fields(full_size["PAIRS"][name][0], name))
    shapes = LanguageModel(EagerOps(), backbone, tied=True).shapes().values()
    assert sum(torch.Size(shape).numel() for shape in shapes) / 1e9 == pytest.approx(billions, abs=0.01)
    drafter = full_size["PAIRS"][name][1] | full_size["VERSIONS"]["DFlash"] | {"num_target_layers": backbone.depth}
    ours = parse(drafter)
    published = parse(NATIVE[published_drafter(name).removeprefix("z-lab/")][0])
    assert replace(ours, backbone=replace(ours.backbone, max_positions=published.backbone.max_positions)) == published


def test_the_full_size_benchmark_times_passes_and_both_drafters(full_size, capsys):
    kind, settings = tiny.BUILTIN_FAMILIES["hybrid"]
    drafter = tiny.drafter_config(second=False)
    drafter |= drafter.pop("dflash_config")
    full_size.update(PAIRS={"tiny": (tiny.SIZES | settings | {"model_type": kind}, drafter)}, CYCLES=3)
    full_size["main"](["tiny", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert {1, 6, 16} <= {cost["tokens"] for cost in result["passes"]}
    assert [0 < own["draft"] < own["cycle"] for own in result["drafters"].values()] == [True, True]
    assert "Projected speedup" in full_size["report"](result)
