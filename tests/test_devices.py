"""What can be shown of the GPU path without a GPU, and the benchmark at full size."""

import functools
import json
import random
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import tiny
from helpers.published import NATIVE, parse
from helpers.requests import answer, text
from helpers.scripted import Scripted, run, run_all, tokens_of
from helpers.targets import TAPS, prefill
from torch._dynamo.testing import CompileCounter
from torch.testing import assert_close

from dflash2 import SamplingParams
from dflash2.backends.eager.ops import EagerOps
from dflash2.checkpoint.safetensors import WeightFiles
from dflash2.config.fields import Fields
from dflash2.config.model import ModelConfig
from dflash2.config.published import published_drafter
from dflash2.core import Draft, Segment
from dflash2.engine.engine import Engine
from dflash2.errors import notices
from dflash2.kv_cache.prefix_cache import KVBudget
from dflash2.models.decoder import LanguageModel
from dflash2.targets import compiled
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
def load_compiled(load, monkeypatch):
    """Load with the compiled decode step and small buckets. `backend` is torch.compile's, or None to run eagerly."""

    def load_compiled(folder, backend):
        with monkeypatch.context() as patch:
            patch.setenv("DFLASH2_COMPILE", "1")
            patch.setattr(
                torch, "compile", functools.partial(torch.compile, backend=backend) if backend else lambda f, **_: f
            )
            return load(folder)

    monkeypatch.setattr(compiled, "WIDTHS", (1, 8))
    monkeypatch.setattr(compiled, "LEAST_CONTEXT", 64)
    yield load_compiled
    torch._dynamo.reset()


@pytest.mark.parametrize("family", ["qwen3-windowed", "hybrid"])
def test_the_compiled_step_is_one_graph_for_every_tree_length_and_slot(saved, load, load_compiled, family):
    counter = CompileCounter()
    rng = random.Random(0)
    targets = load_compiled(saved(family)[1], counter), load(saved(family)[1], "torch")
    for length in (3, 20):
        (slot,) = {prefill(target, text(length))[0] for target in targets}
        for rows in (2, 8, 5, 3, 7):
            parents = [-1, *(rng.randrange(max(0, row - 2), row) for row in range(1, rows))]
            segment = Segment.of(slot, text(rows, length + rows), parents)
            path = [rows - 1]
            while path[0]:
                path.insert(0, parents[path[0]])
            assert_close(*(target.forward([segment], TAPS) for target in targets), rtol=1e-4, atol=1e-3)
            for target in targets:
                target.commit(slot, path)
    assert counter.frame_count == 1


@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_the_static_kv_cache_follows_its_slot_through_buckets_batches_and_rewinds(saved, load, load_compiled, family):
    static = load_compiled(saved(family)[1], None)
    plain = load(saved(family)[1])
    proposer = Scripted(lambda request: Draft.chain(request.tokens[-1:] * (len(request.tokens) % 3)))
    engine = Engine(static, proposer, budget=KVBudget(prefix_entries=1), prefill_rows=16)
    requests = [(text(40), SamplingParams(40)), (text(5, 1), SamplingParams(9))]
    assert list(map(tokens_of, run_all(engine, requests))) == [tokens_of(run(plain, None, *each)) for each in requests]
    later = text(40)[:36] + text(30, 2)
    params = SamplingParams(9)
    updates = answer(engine, later, params)
    assert tokens_of(updates) == tokens_of(run(plain, None, later, params))
    assert updates[0].cached > 16
    assert sorted(static._stages) == [64, 128]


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
