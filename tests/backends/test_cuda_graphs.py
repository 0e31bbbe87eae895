"""The whole CUDA path without a GPU: Triton's interpreter runs the kernels, and a stand-in records and replays them."""

import gc
import shutil
from dataclasses import replace
from functools import partial
from unittest.mock import MagicMock, call

import pytest
import torch
from compat.common import RECORDINGS
from helpers import tiny
from helpers.loading import load_on_cpu
from helpers.triton import DEVICE  # before anything that imports Triton

from dflash2.backends.base import Routing
from dflash2.speculation.tree.proposer import TreeProposer

# isort: split
from helpers import graphs
from helpers.drafting import make_drafter, prune_tiny_heads
from helpers.graphs import FakeCapturer, HostWaits, NotCapturableError
from helpers.requests import text
from helpers.scripted import run, run_all, tokens_of
from helpers.targets import TAPS, assert_matches, chain, prefill
from torch.utils._pytree import tree_map_only
from triton.compiler.errors import CompilationError
from triton.runtime.interpreter import InterpretedFunction

from dflash2 import LLM, SamplingParams
from dflash2.backends.cuda import graph
from dflash2.backends.cuda.attention import TritonKVCache
from dflash2.backends.cuda.graph import GraphedFunction, GraphedOps
from dflash2.backends.segments import Segment
from dflash2.config.options import Speculation
from dflash2.engine.engine import Engine
from dflash2.loader import self_check
from dflash2.loader.drafter import LoadedDrafter, build_proposer
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.loader.target import load_target
from dflash2.models.experts import SparseMoe

CPU = torch.device("cpu")
GREEDY = SamplingParams(12, ignore_eos=True)
SAMPLED = replace(GREEDY, temperature=0.4, top_k=20, top_p=0.9, seed=3)
CHAIN = Speculation("chain")
TREE = Speculation("auto", width=7)

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="test_gpu.py runs the real thing")


@pytest.fixture
def recorded(monkeypatch):
    """Makes the CUDA backend the choice on the CPU. It is the list of the graphs that have been captured."""
    recorded = []
    monkeypatch.setenv("DFLASH2_KERNELS", "triton")
    monkeypatch.setattr(graph, "GraphCapturer", partial(FakeCapturer, graphs=recorded))
    monkeypatch.setattr(InterpretedFunction, "run", graphs.launch)
    monkeypatch.setattr(self_check, "PROMPT_LENGTH", 4)
    return recorded


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(self_check, "_first_mismatch", lambda *_: None)


@pytest.fixture
def no_kernels(monkeypatch, unchecked):
    """For counting launches and reads."""
    monkeypatch.setattr(graphs, "interpret", lambda *_, **__: None)


@pytest.fixture
def zeros(monkeypatch, no_kernels):
    """Kernels' outputs hold zeros, so that logits and scores are finite."""
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    model = tiny.random_model("qwen3", head_dim=16, num_hidden_layers=1, num_key_value_heads=1)
    return tiny.save_model(tmp_path_factory.mktemp("one-layer"), model)


def load(folder):
    return load_target(folder, "builtin", CPU, kv_cache_dtype="float32")


def proposer_for(name, target, speculation):
    """The release's tiny trained drafter."""
    return build_proposer(speculation, target, LoadedDrafter(DrafterFiles(RECORDINGS / f"{name}-drafter"), target))


@pytest.mark.interpreted
@pytest.mark.parametrize("name", ["dense", "hybrid"])
def test_chains_and_trees_give_the_tokens_of_plain_decoding(recorded, unchecked, monkeypatch, name):
    """Two requests at once. The tokens and the acceptance are those of the eager backend with the host's sampler."""
    monkeypatch.setattr(TreeProposer, "verified", lambda *_: None)  # only a CPU drafts from rejected rows
    requests = [(text(5), GREEDY), (text(3, 1), SAMPLED)]
    target = load(RECORDINGS / name)
    assert target.kernels == "triton"
    engines = [Engine(target, proposer_for(name, target, each)) for each in (CHAIN, TREE)]
    monkeypatch.setenv("DFLASH2_KERNELS", "torch")
    eager = load(RECORDINGS / name)
    plain = [tokens_of(run(eager, None, *request)) for request in requests]
    for engine, speculation in zip(engines, (CHAIN, TREE), strict=True):
        replies = run_all(engine, requests)
        assert list(map(tokens_of, replies)) == plain
        assert all(sum(update.accepted for update in updates) >= 4 for updates in replies)
        assert replies == run_all(Engine(eager, proposer_for(name, eager, speculation)), requests)
    assert sum(trace.replays for trace in recorded) > 1.5 * len(recorded)


@pytest.mark.interpreted
@pytest.mark.parametrize("family", ["muse", "qwen3-moe", "hybrid-experts"])
def test_every_path_of_a_tree_has_the_logits_of_transformers(recorded, unchecked, saved, family):
    """The second pass replays the first one's graph, after a commit of the later branch."""
    model, folder = saved(family)
    target = load(folder)
    assert target.kernels == "triton"
    context = text(7)
    slot, _ = prefill(target, context)
    for seed in (1, 2):
        tokens = text(4, seed)
        (output,) = target.forward([Segment.of(slot, tokens, (-1, 0, 0, 2))], TAPS)
        for path in ([0, 1], [0, 2, 3]):
            assert_matches(model, context + [tokens[row] for row in path], output, path)
        target.commit(slot, path)
        context += [tokens[row] for row in path]
    assert recorded[-1].replays == 2


@pytest.mark.parametrize("requests", [1, 16])
@pytest.mark.parametrize(
    ("name", "speculation", "params"),
    [("dense", CHAIN, GREEDY), ("hybrid", CHAIN, SAMPLED), ("dense", Speculation("auto"), SAMPLED)],
)
def test_a_cycle_waits_for_the_device_twice(recorded, zeros, monkeypatch, name, speculation, params, requests):
    """Once for the drafts, and once for the target's tokens. Every replay is also traced again and compared."""
    prune_tiny_heads(monkeypatch)
    target = load(RECORDINGS / name)
    engine = Engine(target, proposer_for(name, target, speculation), prefill_rows=999)
    for seed in range(requests):
        engine.submit(text(30, seed), replace(params, max_tokens=99))
    engine.step()
    for _ in range(3):  # into a second block of the KV cache
        with HostWaits() as waits:
            updates = engine.step()
        assert len(updates) == requests
        assert any(update.drafted for update in updates)
        assert len(waits.calls) == 2, waits.calls


@pytest.mark.parametrize("kind", ["mtp", "dspark"])
def test_drafters_that_go_token_by_token_wait_no_more_often(recorded, zeros, saved, tmp_path, kind):
    model = shutil.copytree(saved("hybrid")[1], tmp_path / "model")
    draft = make_drafter(kind, model, tmp_path / "drafter")
    loaded = load_on_cpu(model, draft, backend="builtin", drafting=True)
    engine = Engine(loaded.target, build_proposer(CHAIN, loaded.target, loaded.drafter_or_mtp))
    engine.submit(text(3), SAMPLED)
    engine.step()
    with HostWaits() as waits:
        assert engine.step()[0].drafted > 3
    assert len(waits.calls) == 2, waits.calls


@pytest.mark.parametrize(("kind", "kernels"), [("dflash2", "triton"), ("mtp", "torch")])
def test_a_float16_target_takes_drafts_from_a_float32_drafter(
    recorded, zeros, saved, tmp_path, monkeypatch, kind, kernels
):
    """As most AWQ and GPTQ checkpoints run on a GPU. The drafter shares their LM head."""
    monkeypatch.setenv("DFLASH2_KERNELS", kernels)
    monkeypatch.setattr("dflash2.loader.target.choose_dtype", lambda *_: torch.float16)
    model = shutil.copytree(saved("hybrid")[1], tmp_path / "model")
    draft = make_drafter(kind, model, tmp_path / "drafter")
    loaded = load_on_cpu(model, draft, backend="builtin", drafting=True)
    engine = Engine(loaded.target, build_proposer(CHAIN, loaded.target, loaded.drafter_or_mtp))
    engine.submit(text(3), GREEDY)
    engine.step()
    assert engine.step()[0].drafted > 3


def test_the_count_sees_logits_that_go_to_the_host(recorded, zeros, one_layer):
    engine = Engine(load(one_layer), None)
    for seed in range(3):
        engine.submit(text(2, seed), replace(GREEDY, logprobs=1))
    with HostWaits() as waits:
        engine.step()
    assert waits.calls == ["cpu"] * 3


@pytest.mark.parametrize("rows", [1, 8])
def test_a_dense_layer_takes_at_most_twelve_launches(recorded, no_kernels, one_layer, saved, rows):
    for folder in (one_layer, saved("qwen3")[1]):
        target = load(folder)
        target.forward([chain(target.open(rows), text(rows))], ())
    one, four = (len(trace.launches) for trace in recorded)
    assert 4 <= (four - one) / (tiny.LAYERS - 1) <= 12


def test_one_graph_serves_a_bucket_and_gets_each_calls_inputs():
    recorded = []
    function = GraphedFunction(lambda x: [x * 2 + 1], FakeCapturer(CPU, recorded))
    for rows in (5, 8, 6, 9, 5, 1000):
        x = torch.randn(rows, 3)
        assert torch.equal(function(x)[0], x * 2 + 1)
    assert [(len(trace.outputs[0]), trace.replays) for trace in recorded] == [(8, 4), (16, 1)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x * len(x.tolist()),
        lambda x: x + torch.tensor([1.0]),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
    ],
)
def test_the_stand_in_refuses_what_a_cuda_graph_cannot_hold(function):
    with pytest.raises(NotCapturableError):
        GraphedFunction(lambda x: [function(x)], FakeCapturer(CPU, []))(torch.ones(2))


def test_the_stand_in_keeps_the_addresses_that_it_recorded():
    tables = [torch.ones(1)]
    lax, strict = (
        GraphedFunction(lambda x: [x * tables[-1]], FakeCapturer(CPU, [], strict=each)) for each in (False, True)
    )
    assert lax(torch.ones(1)) == strict(torch.ones(1)) == [1]
    tables.append(torch.zeros(1))
    assert lax(torch.ones(1)) == [1]
    with pytest.raises(NotCapturableError, match="changed"):
        strict(torch.ones(1))


@pytest.fixture
def cuda(monkeypatch):
    """A mock of `torch.cuda`, which also notes when the workspaces of cuBLAS are cleared."""
    cuda = MagicMock()
    for name in ("CUDAGraph", "current_stream", "stream", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", cuda.clear_workspaces, raising=False)
    monkeypatch.setattr(graph, "_capture_stream", lambda _: MagicMock())
    return cuda


def test_a_capture_gets_all_free_memory_and_a_cublas_workspace_of_its_own(cuda):
    graph.GraphCapturer(CPU)(cuda.step)
    names = [name.removeprefix("CUDAGraph().") for name, *_ in cuda.mock_calls if "stream" not in name]
    before = ["step", "CUDAGraph", "clear_workspaces", "empty_cache"]
    assert names == [*before, "capture_begin", "step", "capture_end", "clear_workspaces"]


def test_later_captures_do_not_join_the_pool_of_one_that_failed(cuda):
    cuda.CUDAGraph.side_effect = _, first, second = [MagicMock() for _ in range(3)]
    record = graph.GraphCapturer(CPU)
    with pytest.raises(torch.OutOfMemoryError):
        record(MagicMock(side_effect=[[], torch.OutOfMemoryError]))
    assert gc.isenabled()
    record(list)
    record(list)
    pools = [each.capture_begin.call_args for each in (first, second)]
    assert pools == [call(pool, capture_error_mode="thread_local") for pool in (None, first.pool())]


def plant_wrong_norm(monkeypatch):
    usual = GraphedOps.rms_norm
    monkeypatch.setattr(GraphedOps, "rms_norm", lambda ops, x, weight, _, *rest: usual(ops, x, weight, 0.01, *rest))


def plant_chains_for_trees(monkeypatch):
    monkeypatch.setattr("dflash2.backends.cuda.attention.tree_masks", lambda segment: [-1] * segment.rows)


def plant_lost_commit(monkeypatch):
    monkeypatch.setattr(TritonKVCache, "_move_rows", lambda *_: None)


def plant_stale_inputs(monkeypatch):
    """The graph keeps reading the inputs that it was captured with."""
    usual = FakeCapturer.__call__

    def record_on_copies(recorder, step):
        return usual(recorder, partial(step.func, *tree_map_only(torch.Tensor, torch.clone, step.args)))

    monkeypatch.setattr(FakeCapturer, "__call__", record_on_copies)


def plant_failing_capture(monkeypatch):
    monkeypatch.setattr(FakeCapturer, "__call__", lambda *_: 1 / 0)


def plant_failing_compile(monkeypatch):
    def compile(*_):
        raise CompilationError("source", None) from CompilationError("source", None, "no such instruction")

    monkeypatch.setattr(GraphedOps, "rms_norm", compile)


def notices_in(caplog):
    return [record.getMessage() for record in caplog.records if "CUDA" in record.getMessage()]


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("plant", "fault"),
    [
        (plant_wrong_norm, "of prefill differ"),
        (plant_chains_for_trees, "of a draft tree differ"),
        (plant_lost_commit, "of a batch differ"),
        (plant_stale_inputs, "of a batch differ"),
        (plant_failing_capture, "ZeroDivisionError"),
        (plant_failing_compile, "CompilationError: no such instruction"),
    ],
)
def test_a_planted_fault_gives_one_notice_and_the_eager_path(
    recorded, one_layer, tmp_path, monkeypatch, caplog, plant, fault
):
    drafter = tiny.save_drafter(tmp_path, tiny.drafter_config(own={"target_layer_ids": [0]}, num_target_layers=1))
    plant(monkeypatch)
    tokens = LLM(one_layer, drafter, device="cpu").generate("Hi", GREEDY).token_ids
    (notice,) = notices_in(caplog)
    assert fault in notice
    monkeypatch.setenv("DFLASH2_KERNELS", "torch")
    assert tokens == LLM(one_layer, strategy="plain", device="cpu").generate("Hi", GREEDY).token_ids


@pytest.mark.interpreted
def test_the_check_of_experts_passes_a_tied_router_and_catches_a_wrong_sum(recorded, tmp_path, monkeypatch, caplog):
    model = tiny.random_model("qwen3-moe", num_hidden_layers=1, num_key_value_heads=1)
    model.model.layers[0].mlp.gate.weight.zero_()
    folder = tiny.save_model(tmp_path, model)
    forward = SparseMoe.forward

    def with_other_rounding(moe, x, residual):
        if moe.ops.name == "torch":
            return forward(moe, x, residual)
        logits = moe.gate(x) + 1e-6 * x[:, : moe.gate.out_features]
        return moe.ops.experts(x, logits, moe.experts, Routing(2, True), residual)

    monkeypatch.setattr(SparseMoe, "forward", with_other_rounding)
    assert load(folder).kernels == "triton"
    assert notices_in(caplog) == []
    usual = GraphedOps.experts
    monkeypatch.setattr(
        GraphedOps, "experts", lambda *args: usual(*args[:4], args[4]._replace(normalise=False), *args[5:])
    )
    assert load(folder).kernels == "torch"
    assert "of prefill differ" in notices_in(caplog)[0]


@pytest.mark.interpreted
def test_sound_kernels_pass_the_check_and_a_wrong_one_costs_only_the_drafter(recorded, monkeypatch, caplog):
    target = load(RECORDINGS / "hybrid")
    files = DrafterFiles(RECORDINGS / "hybrid-drafter")
    assert target.kernels == LoadedDrafter(files, target).model.ops.name == "triton"
    assert notices_in(caplog) == []
    monkeypatch.setattr(GraphedOps, "convolve", lambda ops, x, *_: x)
    assert LoadedDrafter(files, target).model.ops.name == "torch"
    assert len(notices_in(caplog)) == 1
