"""The 27B on a 24 GB card, on meta tensors: what is served, and what is refused before the download."""

import re

import pytest
import torch
from helpers import qwen27b
from helpers.meta import META, held_bytes
from helpers.triton import DEVICE  # noqa: F401 (it skips this module without Triton)

from dflash2.backends.cuda.ops import TritonOps
from dflash2.config.options import ModelOptions
from dflash2.config.serving import ServeSettings
from dflash2.engine.scheduler import affordable_rows
from dflash2.errors import FitError
from dflash2.loader.fit import Needs
from dflash2.server.memory_plan import MemoryPlan
from dflash2.speculation.policy.auto import AutoProposer
from dflash2.speculation.tree.proposer import Sources

CARD = torch.device("cuda")
FILE_SIZES = {"unsloth": 16.46e9, "ggml_org": 18.97e9}


@pytest.fixture(scope="module", params=FILE_SIZES)
def loaded(request):
    """A target, its proposer, the bytes that both hold, and what their headers say they need."""
    recipe = getattr(qwen27b, request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "dflash2.loader.drafter._drafting_ops", lambda _, int8: TritonOps(META, torch.bfloat16, int8=int8)
        )
        patch.setattr("dflash2.speculation.heads.pruned.PrunedVocabulary.refill", lambda *_: None)
        target = qwen27b.target(TritonOps(META, torch.bfloat16), recipe)
        drafter = qwen27b.drafter(target)
        proposer = drafter.proposer(as_published=False)
    assert 1 < held_bytes(target.model) / FILE_SIZES[request.param] < 1.03
    pruned = proposer._scorer.vocabulary
    held = sum(map(held_bytes, (target.model, proposer._drafter, pruned.head))) + pruned.codes.nbytes
    needs = Needs.of(qwen27b.CONFIG, qwen27b.target_weights(target.ops, recipe).size, drafter.files, ModelOptions())
    target.device = CARD
    return request.param, target, AutoProposer(Sources(proposer, lookup=True), on_gpu=True), held, needs


def with_free(monkeypatch, before_loading, held):
    monkeypatch.setattr("dflash2.loader.fit.memory_limit", lambda _: before_loading)
    for module in ("server.memory_plan", "engine.scheduler"):
        monkeypatch.setattr(f"dflash2.{module}.memory_limit", lambda _: before_loading - held)


def test_a_24_gb_card_serves_a_long_context(loaded, monkeypatch):
    name, target, proposer, held, needs = loaded
    for free, context in {"unsloth": [(24.9e9, 65536), (23.9e9, 49152)], "ggml_org": [(23.9e9, 16384)]}[name]:
        with_free(monkeypatch, free, held)
        needs.check(CARD, context)
        plan = MemoryPlan.make(target, proposer, ServeSettings(), context)
        assert plan.context == context
        assert held + plan.total_bytes < free - 0.29e9
        by_default = MemoryPlan.make(target, proposer, ServeSettings())
        assert by_default.context > context / 2
        assert held + by_default.total_bytes < free - 0.55e9


@pytest.mark.parametrize("free", [22.5e9, 23.9e9, 33e9])
def test_the_context_that_a_refusal_names_is_served(loaded, monkeypatch, free):
    _, target, proposer, held, needs = loaded
    with_free(monkeypatch, free, held)
    served = []
    for refuse in (
        lambda: needs.check(CARD, 250000),
        lambda: MemoryPlan.make(target, proposer, ServeSettings(), 250000),
    ):
        with pytest.raises(FitError) as refusal:
            refuse()
        context = int(re.search(r"Use --context (\d+)", str(refusal.value))[1])
        served.append(MemoryPlan.make(target, proposer, ServeSettings(), context).context)
    assert 0 <= served[1] - served[0] < 3000


def test_without_room_for_the_drafter_the_refusal_names_lookup(loaded, monkeypatch):
    *_, needs = loaded
    with_free(monkeypatch, needs.weights + 1.5e9, 0)
    with pytest.raises(FitError, match="Use strategy lookup"):
        needs.check(CARD)


def test_a_pass_shrinks_with_the_free_memory(loaded, monkeypatch):
    rows = []
    for free in (1e9, 4e9, 7e9, 60e9):
        with_free(monkeypatch, free, 0)
        rows.append(affordable_rows(loaded[1], 16))
    assert rows[:3] == [64, 128, 192]
    assert rows[3] > 1000
