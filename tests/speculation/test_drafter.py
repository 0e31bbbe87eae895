"""Our drafter against the authors' package on random weights, and the proposers around it."""

import random

import pytest
import torch
from helpers import authors, gguf_files, tiny
from helpers.drafting import (
    VARIANTS,
    authors_block,
    block_proposer,
    primed,
    prune_tiny_heads,
    request_for,
    without_int8,
)
from helpers.loading import load_on_cpu
from helpers.scripted import FunctionTarget, Scripted, run, run_all, tokens_of
from torch.testing import assert_close

from dflash2 import SamplingParams
from dflash2.config.options import Speculation
from dflash2.engine.contracts import Draft
from dflash2.engine.engine import Engine
from dflash2.loader.drafter import LoadedDrafter, build_proposer
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.models.modules import Linear
from dflash2.speculation.heads import pruned as pruned_vocabulary
from dflash2.speculation.proposers.network import PendingStates
from dflash2.weights import formats


@torch.inference_mode()
def authors_scores(drafter, text, logits, hidden, candidates):
    unary = logits.gather(1, candidates)[:, None].expand(-1, candidates.shape[1], -1)
    if hidden is None:
        return unary
    selector = drafter.candidate_selector
    before = torch.cat([torch.full_like(candidates[:1], text[-1]), candidates[:-1]])
    codes = selector.predecessor_codebook(before), selector.successor_codebook(candidates)
    return unary + torch.einsum("tjr,tkr,tr->tjk", *codes, selector.hidden_projection(hidden))


@pytest.mark.parametrize("kernels", [*tiny.KERNELS, "transformers"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_candidates_scores_and_paths_match_the_authors(saved, load, tmp_path, variant, kernels):
    # Gemma scales its embeddings, and a drafter must get them unscaled.
    model, folder = saved("gemma2" if kernels == "transformers" else "qwen2")
    target = load(folder, kernels)
    drafter = tiny.save_drafter(tmp_path, VARIANTS[variant])
    proposer = block_proposer(drafter, target)
    theirs = authors.load(drafter)
    texts = [torch.randint(tiny.VOCAB, (length,)).tolist() for length in (2, 30, 110)]
    requests = [primed(target, proposer, text) for text in texts]
    lattice = proposer.lattice(requests)
    drafts = proposer.propose(requests)

    for text, candidates, scores, draft in zip(texts, *lattice, drafts, strict=True):
        logits, path, hidden = authors_block(theirs, model, text)
        assert draft.tokens == path.tolist()
        unary = logits.gather(1, candidates)
        assert_close(unary, logits.topk(candidates.shape[1]).values, rtol=1e-4, atol=1e-4)
        assert_close(scores, authors_scores(theirs, text, logits, hidden, candidates), rtol=1e-3, atol=1e-3)


@pytest.fixture
def compact_folder(drafter_folder):
    return tiny.make_compact(drafter_folder)


@pytest.mark.parametrize("kernels", [tiny.NATIVE[0], "torch", "transformers"])
def test_one_drafter_gives_one_lattice_in_both_layouts(saved, load, compact_folder, tmp_path, kernels):
    model, folder = saved("llama")
    target = load(folder, kernels)
    text = torch.randint(tiny.VOCAB, (20,)).tolist()
    expanded = tiny.expand(compact_folder, model.get_input_embeddings().weight, tmp_path / "expanded")
    proposers = [block_proposer(drafter, target) for drafter in (compact_folder, expanded)]
    assert_close(*[each.lattice([primed(target, each, text)]) for each in proposers], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kernels", [tiny.NATIVE[0], "torch"])
def test_the_pruned_head_scores_frequent_tokens_and_the_requests_own(
    saved, load, compact_folder, tmp_path, monkeypatch, kernels
):
    model, folder = saved("llama")
    target = load(folder, kernels)
    monkeypatch.setattr("dflash2.speculation.heads.pruned._DYNAMIC_ENTRIES", 90)
    without_int8(monkeypatch)
    proposer = block_proposer(compact_folder, target, as_published=False)
    files = DrafterFiles(compact_folder)
    theirs = authors.load(tiny.expand(compact_folder, model.get_input_embeddings().weight, tmp_path / "expanded"))
    frequent = files.frequent_tokens().tolist()
    for _ in range(4):  # new dynamic entries replace the old ones
        text = torch.randint(tiny.VOCAB, (50,)).tolist()
        (candidates,), (scores,) = proposer.lattice([primed(target, proposer, text, chunk=49)])
        logits, _, hidden = authors_block(theirs, model, text)
        least = logits[:, sorted({*frequent, text[-1]})].topk(16).values[:, -1:]
        assert (logits.gather(1, candidates) > least - 0.01 * logits.abs().max()).all()
        assert set(candidates.flatten().tolist()) & (set(text) - set(frequent))
        expected = authors_scores(theirs, text, logits, hidden, candidates)
        assert (scores - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(("vocab_size", "count"), [(260, 0), (49_152, 8192), (151_936, 25_322), (248_320, 32_768)])
def test_the_default_frequent_tokens_are_the_lowest_ids(vocab_size, count):
    tokens = pruned_vocabulary.default_frequent_tokens(vocab_size)
    assert tokens.tolist() == list(range(count)) if count else tokens is None


@pytest.mark.parametrize("kernels", [tiny.NATIVE[0], "torch"])
def test_a_drafter_without_a_list_is_pruned_unless_the_text_has_other_tokens(
    saved, load, drafter_folder, monkeypatch, kernels
):
    entries = prune_tiny_heads(monkeypatch)
    without_int8(monkeypatch)
    target = load(saved("llama")[1], kernels)
    drafter = LoadedDrafter(DrafterFiles(drafter_folder), target)
    covered = [*range(40), 200]
    foreign = list(range(100, 200))
    for text, scored in [(covered, entries), (foreign, set(range(tiny.VOCAB)))]:
        pruned = drafter.proposer(as_published=False)
        full = drafter.proposer(as_published=True)
        (candidates,), (scores,) = pruned.lattice([primed(target, pruned, text, chunk=200)])
        (all_candidates,), (all_scores,) = full.lattice([primed(target, full, text, chunk=200)])
        assert set(candidates.flatten().tolist()) <= scored
        # Every position's best candidates of the whole head are there, if they are scored at all.
        for own, best in zip(candidates.tolist(), all_candidates[:, :12].tolist(), strict=True):
            assert scored.intersection(best) <= set(own)
    assert torch.equal(scores, all_scores)


def test_a_quantised_drafter_runs_as_stored_through_a_pruned_copy_of_a_quantised_head(tmp_path, monkeypatch):
    prune_tiny_heads(monkeypatch)
    folder = tiny.save_model(tmp_path / "model", tiny.random_model("llama", **gguf_files.WIDE))
    config = tiny.drafter_config(own={"selector_rank": 256}, **gguf_files.WIDE)
    drafter = gguf_files.of_drafter(tiny.save_drafter(tmp_path / "drafter", config), folder)
    model = gguf_files.of_model(folder).quantise(["Q6_K"], random=True).write(tmp_path / "model.gguf")
    loaded = load_on_cpu(model, drafter.quantise(["Q4_K"], random=True).write(tmp_path / "drafter.gguf"))
    proposer = loaded.drafter.proposer(as_published=False)
    linears = [module for module in proposer._drafter.layers.modules() if isinstance(module, Linear)]
    assert {linear.weight.format for linear in linears} == {formats.Q4_K}

    vocabulary = proposer._scorer.vocabulary
    assert vocabulary.update([request_for([*range(20), 250])])
    assert 250 in vocabulary.tokens
    hidden = torch.randn(3, vocabulary.head.in_features)
    expected = hidden @ loaded.drafter.head.rows(vocabulary.tokens).T
    assert (vocabulary.head(hidden) - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("seed", range(5))
def test_pending_states_behave_as_a_list_of_rows(seed):
    rng = random.Random(seed)
    pending = PendingStates()
    expected = []
    for _ in range(100):
        rows = torch.rand(rng.randint(1, 9), 2)
        pending.append(rows)
        expected += rows.tolist()
        count = rng.randint(1, len(expected))
        if rng.random() < 0.5:
            assert pending.pop(count).tolist() == expected[:count]
            del expected[:count]
        assert pending.rows == len(expected)


def test_hidden_states_that_were_never_captured_count_as_zeros(target, drafter_folder):
    features = torch.randn(29, 2 * tiny.HIDDEN)
    features[10:] = 0
    lattices = []
    for captured in (10, 29):
        proposer = block_proposer(drafter_folder, target)
        request = request_for(range(30))
        proposer.open(request)
        proposer.observe(request, features[:captured])
        lattices += map(vars, proposer.candidates([request]))
    assert_close(*lattices)


@pytest.mark.parametrize("strategy", ["auto", "chain", "tree", "lookup"])
def test_each_strategy_gives_plain_tokens_in_a_batch(target, compact_folder, strategy):
    proposer = build_proposer(Speculation(strategy), target, LoadedDrafter(DrafterFiles(compact_folder), target))
    settings = [SamplingParams(40), SamplingParams(40, 0.8, seed=1), SamplingParams(40, frequency_penalty=-2)]
    requests = [(torch.randint(tiny.VOCAB, (3 + 50 * i,)).tolist(), params) for i, params in enumerate(settings)]
    results = run_all(Engine(target, proposer, prefill_rows=17), requests)
    assert [tokens_of(updates) for updates in results] == [tokens_of(run(target, None, *each)) for each in requests]
    if strategy in ("auto", "lookup"):  # the negative penalty makes the text repeat
        assert len(results[2]) < 25


def test_scores_that_are_not_finite_are_reported_and_change_nothing(target, drafter_folder, caplog):
    tiny.edit_tensors(drafter_folder / "model.safetensors", lambda t: t["fc.weight"].fill_(torch.inf))
    request = [1, 2, 3], SamplingParams(12, 1.0, seed=0)
    assert run(target, block_proposer(drafter_folder, target), *request) == run(target, None, *request)
    assert caplog.text.count("not finite") == 1


def test_a_useless_drafter_is_reported_once_with_likely_causes(target, drafter_folder, caplog):
    run(target, block_proposer(drafter_folder, target), [1, 2, 3], SamplingParams(200, 5.0, seed=0))
    (warning,) = caplog.messages
    assert all(words in warning for words in ("tokens a pass", "by position: 1:", "target_layer_ids"))


def test_one_short_reply_over_and_over_is_no_proof(caplog):
    text = list(range(10))
    engine = Engine(FunctionTarget.reciting(text, 32), Scripted(lambda _: Draft.chain([31], drafter=True)))
    assert len(run_all(engine, [([0], SamplingParams(9))] * 20)) == 20
    assert not caplog.messages


def test_a_good_drafter_is_not(caplog):
    text = list(range(30)) * 20
    good = Scripted(lambda request: Draft.chain(text[len(request.tokens) :][:2], drafter=True))
    assert len(run(FunctionTarget.reciting(text, 32), good, [0], SamplingParams(301))) == 101
    assert not caplog.messages
