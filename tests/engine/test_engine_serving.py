"""What a server asks of the engine: prefix reuse, logprobs, biases, constraints, and failures that stay alone."""

import numpy as np
import pytest
import torch
from helpers import tiny
from helpers.requests import GREEDY, answer, text
from helpers.scripted import FunctionTarget, Scripted, right_for, run, run_all, tokens_of

from dflash2 import DFlash2Error, SamplingParams
from dflash2.config.options import Speculation
from dflash2.engine.contracts import Draft
from dflash2.engine.engine import Engine
from dflash2.engine.kv_cache.prefix_cache import KVLimits
from dflash2.loader.drafter import LoadedDrafter, build_proposer
from dflash2.loader.drafter_files import DrafterFiles

PROMPT = [5, 80, 31, 7, 200, 9]


@pytest.mark.parametrize("kernels", [*tiny.KERNELS, "transformers"])
def test_later_turns_reuse_the_target_and_the_drafter_and_match_a_cold_run(saved, load, drafter_folder, kernels):
    target = load(saved("llama")[1], kernels)
    drafter = LoadedDrafter(DrafterFiles(drafter_folder), target)
    drafts = []

    def engine(limits):
        proposer = build_proposer(Speculation("chain"), target, drafter)
        propose = proposer.propose
        proposer.propose = lambda requests: [drafts.append(d.tokens) or d for d in propose(requests)]
        return Engine(target, proposer, limits=limits, prefill_rows=16)

    warm = engine(KVLimits(prefix_entries=2))
    prompt = text(30)
    cached = 0
    for turn in range(3):
        drafts.clear()
        updates = answer(warm, prompt)
        warm_drafts = list(drafts)
        drafts[:] = []
        assert tokens_of(updates) == tokens_of(answer(engine(KVLimits()), prompt))
        assert (updates[0].cached, warm_drafts) == (cached, drafts)
        cached = len(prompt) + 9  # the client changes the reply's end
        prompt = prompt + tokens_of(updates)[:9] + [tokens_of(updates)[9] ^ 1] + text(35, turn)


@pytest.mark.parametrize(("family", "kernels"), [("llama", tiny.NATIVE[0]), ("hybrid", "transformers")])
@pytest.mark.parametrize("stop", range(1, 7))
def test_a_block_cut_by_a_stop_is_filed_under_exactly_its_kept_tokens(saved, load, family, kernels, stop):
    target = load(saved(family)[1], kernels)
    whole = PROMPT + tokens_of(run(target, None, PROMPT, GREEDY))
    engine = Engine(target, right_for(5, whole), limits=KVLimits(prefix_entries=1))
    heard = iter(range(99))
    later = PROMPT + tokens_of(answer(engine, PROMPT, stops_at=lambda _: next(heard) == stop)) + [3, 4]
    updates = answer(engine, later)
    assert updates[0].cached == len(PROMPT) + stop
    assert tokens_of(updates) == tokens_of(run(target, None, later, GREEDY))


@pytest.mark.parametrize("family", ["hybrid", "phi3"])
def test_a_cache_that_cannot_be_cropped_resumes_from_a_state_saved_before_the_change(saved, load, family):
    target = load(saved(family)[1], "transformers")
    first = text(50)
    engine = Engine(target, Scripted(lambda _: Draft.chain([1, 2])), limits=KVLimits(prefix_entries=1), prefill_rows=16)
    answer(engine, first)
    for kept, cached in [(49, 49), (45, 32), (40, 32), (20, 16), (9, 0)]:
        prompt = first[:kept] + text(6, kept)
        updates = answer(engine, prompt)
        assert (updates[0].cached, tokens_of(updates)) == (cached, tokens_of(run(target, None, prompt, GREEDY)))


def test_a_common_opening_does_not_cost_another_conversation_its_prefix():
    engine = Engine(FunctionTarget.reciting([1], 300), None, limits=KVLimits(prefix_entries=3))
    one = PROMPT + text(40, 1)
    other = PROMPT + text(40, 2)
    assert [answer(engine, prompt)[0].cached for prompt in (one, other, one, other)] == [0, 6, 45, 45]


def test_replies_go_on_while_a_long_prompt_is_prefilled(target):
    engine = Engine(target, None, prefill_rows=12)
    engine.submit(text(100), GREEDY)
    short = engine.submit(PROMPT, GREEDY)
    assert [[update.request_id for update in engine.step()] for _ in range(9)] == [[short]] * 9


def test_a_request_may_go_without_speculation(target):
    whole = PROMPT + tokens_of(run(target, None, PROMPT, GREEDY))
    engine = Engine(target, right_for(5, whole), limits=KVLimits(prefix_entries=1))
    assert len(answer(engine, PROMPT)) == 3
    updates = answer(engine, PROMPT, speculate=False)
    assert (PROMPT + tokens_of(updates), len(updates), updates[0].cached) == (whole, 13, 0)


@pytest.mark.parametrize("right", [0, 2, 5])
def test_accepted_corrected_and_bonus_tokens_carry_the_targets_logprobs(saved, target, right):
    params = SamplingParams(13, 0.8, seed=1, frequency_penalty=1, logprobs=5)
    whole = PROMPT + tokens_of(run(target, None, PROMPT, params))
    updates = answer(Engine(target, right_for(right, whole)), PROMPT, params)
    expected = saved("llama")[0](torch.tensor([whole[:-1]])).logits[0, len(PROMPT) - 1 :].log_softmax(1)
    found = [logprobs for update in updates for logprobs in update.logprobs]
    assert updates[1].accepted == right
    for token, logprobs, row in zip(tokens_of(updates), found, expected, strict=True):
        assert list(logprobs.top) == row.topk(5).indices.tolist()
        assert [logprobs.chosen, *logprobs.top.values()] == pytest.approx(row[[token, *logprobs.top]], abs=1e-3)


def test_a_bias_bans_or_forces_a_token(target):
    first = tokens_of(run(target, None, PROMPT, GREEDY))[0]
    assert first not in tokens_of(run(target, None, PROMPT, SamplingParams(13, logit_bias={first: -100})))
    forced = run(target, right_for(5, PROMPT + [4] * 13), PROMPT, SamplingParams(13, 1, logit_bias={4: 100}))
    assert (tokens_of(forced), len(forced)) == ([4] * 13, 3)
    with pytest.raises(DFlash2Error, match="logit_bias holds token 260"):
        run(target, None, PROMPT, SamplingParams(logit_bias={260: 1}))
    with pytest.raises(DFlash2Error, match="logit_bias must be a mapping"):
        SamplingParams(logit_bias={"4": 1})


class Alternating:
    """Allows even and odd tokens in turn."""

    count = 0

    def allowed(self):
        return np.arange(tiny.VOCAB) % 2 == self.count % 2

    def advance(self, token):
        self.count += 1


@pytest.mark.parametrize("params", [GREEDY, SamplingParams(13, 1.0, 0.9, 200, seed=1, repetition_penalty=1.2)])
@pytest.mark.parametrize("right", range(6))
def test_an_illegal_draft_is_an_ordinary_rejection(target, params, right):
    plain = tokens_of(answer(Engine(target, None), PROMPT, params, constraint=Alternating()))
    updates = answer(Engine(target, right_for(right, PROMPT + plain)), PROMPT, params, constraint=Alternating())
    assert [token % 2 for token in plain] == [i % 2 for i in range(13)]
    assert (tokens_of(updates), updates[1].accepted) == (plain, right)


@pytest.mark.parametrize("where", ["open", "prompt", "pass", "proposer", "hook"])
def test_one_requests_failure_harms_no_other(target, monkeypatch, where):
    params = SamplingParams(13, 0.8, seed=2, presence_penalty=1)
    errors = []
    requests = [(text(20 + i, i), params) for i in range(3)]
    alone = [tokens_of(run(target, None, *request)) for request in requests]

    def fail_if(place, condition):
        if where == place and condition:
            raise RuntimeError(place)

    forward = target.forward
    attach = target.attach
    poisoned = set()

    def failing_forward(segments, taps):
        poisoned.update(segment.slot for segment in segments if segment.tokens[:2] == [259, 259])
        fail_if("prompt", any(segment.slot in poisoned for segment in segments))
        fail_if("pass", any(segment.slot in poisoned and segment.parents for segment in segments))
        return forward(segments, taps)

    monkeypatch.setattr(target, "forward", failing_forward)
    attached = iter(range(99))
    monkeypatch.setattr(target, "attach", lambda *given: fail_if("open", not next(attached)) or attach(*given))
    engine = Engine(target, Scripted(lambda r: fail_if("proposer", r.tokens[0] == 259) or Draft.chain([1, 2])))
    engine.submit([259, 259], SamplingParams(220), lambda _: fail_if("hook", True), errors.append)
    assert list(map(tokens_of, run_all(engine, requests))) == alone
    assert list(map(str, errors)) == [where]
    assert not target.slots


def test_requests_that_no_longer_fit_together_after_a_failed_pass_still_finish():
    target = FunctionTarget.reciting([1], 300)
    engine = Engine(target, None, limits=KVLimits(context=100, blocks=3, prefix_entries=2))
    ids = [engine.submit(text(31, seed), SamplingParams(29)) for seed in (1, 2)]
    assert len(engine.step()) == 2
    function = target.function
    target.function = None
    assert engine.step() == []
    target.function = function
    assert [u.request_id for _ in range(60) for u in engine.step() if u.finish_reason] == ids


def test_a_drafter_that_fails_halfway_through_loading_leaves_the_target_as_it_was(target, drafter_folder):
    before = run(target, None, PROMPT, GREEDY)
    files = DrafterFiles(drafter_folder)
    reads = iter(range(12))
    read = files.read
    files.read = lambda name: [next(reads), read(name)][1]
    with pytest.raises((StopIteration, RuntimeError)):
        LoadedDrafter(files, target).proposer(as_published=True)
    assert run(target, None, PROMPT, GREEDY) == before


def test_a_cancel_in_the_middle_of_a_step_waits_for_its_end(target):
    engine = Engine(target, None)
    first = engine.submit(PROMPT, GREEDY, lambda _: engine.cancel(second))
    second = engine.submit(PROMPT, GREEDY)
    assert [update.request_id for update in engine.step()] == [first, second]
    assert (second in engine, len(target.slots)) == (False, 1)


@pytest.mark.parametrize("most", [1, 2, 3])
def test_a_failure_that_needs_a_batch_is_logged_and_shrinks_the_batch(target, monkeypatch, caplog, most):
    requests = [(text(20, i), SamplingParams(100)) for i in range(4)]
    alone = [tokens_of(run(target, None, *request)) for request in requests]
    forward = target.forward
    computed = []

    def short_of_memory(segments, taps):
        if len(segments) > most:
            raise MemoryError("out of memory")
        computed.extend(segment.rows for segment in segments)
        return forward(segments, taps)

    monkeypatch.setattr(target, "forward", short_of_memory)
    assert list(map(tokens_of, run_all(Engine(target, None), requests))) == alone
    assert sum(computed) < 1.25 * 4 * 120
    assert "4 requests failed (MemoryError: out of memory)" in caplog.text
    assert not target.slots


@pytest.mark.parametrize("culprit", [True, False])
def test_the_batch_grows_back_once_the_cause_is_gone(target, monkeypatch, culprit):
    """At once if one request was the cause, and otherwise after some passes."""
    if not culprit:
        monkeypatch.setattr("dflash2.engine.scheduler._PASSES_BEFORE_REGROWTH", 20)
    forward = target.forward
    sizes = []

    def failing(segments, taps):
        sizes.append(len(segments))
        if len(sizes) == 1 or any(segment.tokens == [259, 259] for segment in segments):
            raise RuntimeError
        return forward(segments, taps)

    monkeypatch.setattr(target, "forward", failing)
    engine = Engine(target, None)
    if culprit:
        engine.submit([259, 259], GREEDY, on_error=lambda _: None)
    run_all(engine, [(text(5, i), SamplingParams(60)) for i in range(4)])
    assert max(sizes[1:]) == 4
