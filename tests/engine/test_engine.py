"""Speculation against plain decoding: the same tokens, whatever is proposed and wherever a reply ends."""

import random

import pytest
import torch
from helpers import tiny
from helpers.requests import text
from helpers.scripted import FunctionTarget, Scripted, right_for, run, run_all, tokens_of

from dflash2 import ContextLengthError, DFlash2Error, SamplingParams
from dflash2.engine.contracts import MAX_DRAFT_NODES, Draft
from dflash2.engine.engine import Engine
from dflash2.engine.kv_cache.prefix_cache import KVLimits

PROMPT = [5, 80, 31, 7, 200, 9]
GREEDY = SamplingParams(max_tokens=31)
SAMPLED = SamplingParams(max_tokens=31, temperature=0.9, top_k=40, top_p=0.95, min_p=0.01, seed=3)
PENALISED = SamplingParams(max_tokens=31, repetition_penalty=1.3, presence_penalty=0.2, frequency_penalty=0.4)


@pytest.mark.parametrize(
    ("family", "kernels"), [("llama", tiny.NATIVE[0]), ("qwen2", "torch"), ("hybrid", "transformers")]
)
def test_plain_decoding_equals_transformers(saved, load, family, kernels):
    model, folder = saved(family)
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=31, do_sample=False, repetition_penalty=1.3)
    params = SamplingParams(max_tokens=31, repetition_penalty=1.3)
    assert PROMPT + tokens_of(run(load(folder, kernels), None, PROMPT, params, {tiny.END})) == expected[0].tolist()


@pytest.mark.parametrize("params", [GREEDY, SAMPLED, PENALISED], ids=["greedy", "sampled", "penalised"])
@pytest.mark.parametrize(
    ("family", "kernels"), [("llama", tiny.NATIVE[0]), ("qwen3-windowed", "torch"), ("hybrid", "transformers")]
)
def test_any_drafter_gives_plain_tokens_and_exactly_its_right_tokens_count(saved, load, family, kernels, params):
    target = load(saved(family)[1], kernels)
    plain = tokens_of(run(target, None, PROMPT, params))
    for right in range(6):  # from always wrong to perfect
        updates = run(target, right_for(right, PROMPT + plain), PROMPT, params)
        assert tokens_of(updates) == plain
        assert {(len(update.tokens), update.accepted) for update in updates[1:-1]} == {(right + 1, right)}
    rng = random.Random(0)
    at_random = Scripted(lambda _: Draft.chain(rng.choices(range(tiny.VOCAB), k=5)))
    assert tokens_of(run(target, at_random, PROMPT, params)) == plain


@pytest.mark.parametrize("kernels", tiny.NATIVE)
@pytest.mark.parametrize("seed", range(6))
def test_random_trees_batches_and_chunks_change_nothing(saved, load, kernels, seed):
    rng = random.Random(seed)
    target = load(saved(rng.choice(["llama", "qwen3-windowed"]))[1], kernels)
    requests = [
        ([i, *rng.choices(range(tiny.VOCAB), k=rng.randrange(60))], rng.choice([GREEDY, SAMPLED, PENALISED]))
        for i in range(7)
    ]
    texts = [prompt + tokens_of(run(target, None, prompt, params)) for prompt, params in requests]

    def tree(request):
        ahead = texts[request.tokens[0]][len(request.tokens) :] + [0] * 20
        tokens = []
        parents = []
        depths = {-1: 0}
        for node in range(rng.randrange(20)):
            parents.append(rng.randrange(max(-1, node - 3), node))
            depths[node] = depths[parents[-1]] + 1
            tokens.append(ahead[depths[node] - 1] if rng.random() < 0.6 else rng.randrange(tiny.VOCAB))
        return Draft(tokens, parents)

    engine = Engine(target, Scripted(tree), max_requests=rng.randint(1, 7), prefill_rows=rng.randint(1, 40))
    results = run_all(engine, requests)
    assert [prompt + tokens_of(updates) for (prompt, _), updates in zip(requests, results, strict=True)] == texts
    assert sum(update.accepted for updates in results for update in updates) > 50


def test_a_proposer_is_given_the_features_of_exactly_the_kept_tokens(saved, target):
    text = PROMPT + tokens_of(run(target, None, PROMPT, GREEDY))

    def decoy_first(request):
        first, second = [*text[len(request.tokens) :], 0][:2]
        return Draft([first ^ 1, first, second ^ 1, second], [-1, -1, 1, 1])

    proposer = Scripted(decoy_first)
    seen = []
    proposer.taps = (1,)
    proposer.observe = lambda _, features: seen.append(features)
    assert len(run(target, proposer, PROMPT, GREEDY, prefill_rows=4)) == 11
    expected = saved("llama")[0](torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states[2][0]
    torch.testing.assert_close(torch.cat(seen), expected, rtol=1e-4, atol=1e-3)


def test_drafts_are_pruned_to_what_fits():
    tree = Draft([10, 11, 12, 13, 14, 15], [-1, -1, 1, 0, 0, 3])
    assert tree.pruned(2, branches=True) == Draft([10, 11, 12, 13, 14], [-1, -1, 1, 0, 0])
    assert tree.pruned(9, branches=False) == Draft([10, 13, 15], [-1, 0, 1])
    assert len(Draft.chain(range(500)).pruned(500, branches=True).tokens) == MAX_DRAFT_NODES


@pytest.mark.parametrize("end", [30, 31])
@pytest.mark.parametrize("offset", range(14))
def test_either_end_token_ends_the_reply_at_any_offset(end, offset):
    text = [1, *range(2, 2 + offset), end, *range(20, 29)]
    target = FunctionTarget.reciting(text, 32)
    updates = run(target, right_for(5, text), [1], GREEDY, end_tokens={30, 31})
    assert (tokens_of(updates), updates[-1].finish_reason) == (text[1 : offset + 2], "stop")
    assert not target.slots


@pytest.mark.parametrize(("stop_at", "kept", "reason"), [(3, 3, "stop"), (5, 5, "stop"), (6, 5, "length")])
def test_a_stop_counts_only_within_the_limit(stop_at, kept, reason):
    text = list(range(20))  # the prompt, the token from prefill, then a block of six
    target = FunctionTarget.reciting(text, 32)
    params = SamplingParams(max_tokens=1 + 5)
    _, block = run(target, right_for(5, text), [0], params, end_tokens={1 + stop_at})
    assert (block.tokens, block.finish_reason) == (text[2 : 2 + kept], reason)


@pytest.mark.parametrize(("family", "kernels"), [("llama", tiny.NATIVE[0]), ("gpt2", "transformers")])
@pytest.mark.parametrize(("free", "max_tokens"), [(100, 1), (1, 9), (2, 9), (4, 9), (8, 10**12)])
def test_the_edges_of_the_limit_and_the_context(saved, load, family, kernels, free, max_tokens):
    target = load(saved(family)[1], kernels)
    params = SamplingParams(max_tokens=max_tokens)
    prompt = torch.randint(tiny.VOCAB, (target.context_length - free,)).tolist()
    plain = tokens_of(run(target, None, prompt, params))
    updates = run(target, right_for(5, prompt + plain), prompt, params)
    assert (tokens_of(updates), updates[-1].finish_reason) == (plain, "length")
    assert len(plain) == min(free, max_tokens)


@pytest.mark.parametrize(
    ("prompt", "error", "message"),
    [
        ([], DFlash2Error, "empty"),
        ([1] * 256, ContextLengthError, "256 tokens.*holds 256"),
        ([1, tiny.VOCAB], DFlash2Error, "token 260.*0 to 259"),
        ([-1], DFlash2Error, "token -1"),
    ],
)
def test_bad_prompts_are_refused(target, prompt, error, message):
    with pytest.raises(error, match=message):
        Engine(target, None).submit(prompt, GREEDY)


def test_a_cancelled_or_failed_request_frees_its_slot():
    target = FunctionTarget.reciting(list(range(30)), 32)
    engine = Engine(target, None, max_requests=2)
    first, second, third = (engine.submit([0], GREEDY) for _ in range(3))
    assert [update.request_id for update in engine.step()] == [first, second]
    engine.cancel(first)
    assert [update.request_id for update in engine.step()] == [second, third]
    target.function = None
    assert engine.step() == []  # whose fault a shared pass is, is not known yet
    for _ in (second, third):
        with pytest.raises(TypeError):
            engine.step()
    assert not target.slots
    assert engine.step() == []


def test_a_limit_on_the_rows_of_a_pass_holds_and_changes_no_token(target, monkeypatch):
    requests = [(text(30, seed), GREEDY) for seed in range(3)]
    expected = [tokens_of(run(target, None, *request)) for request in requests]
    sizes = []
    usual = target.forward
    monkeypatch.setattr(
        target, "forward", lambda rows, taps: sizes.append(sum(each.rows for each in rows)) or usual(rows, taps)
    )
    engine = Engine(target, Scripted(lambda _: Draft.chain([1] * 9)), limits=KVLimits(pass_rows=12))
    assert list(map(tokens_of, run_all(engine, requests))) == expected
    assert max(sizes) == 12
