"""The paged KV pool: what is shared, preempted and evicted, and that none of it changes a reply."""

import contextlib
import gc
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from helpers import tiny
from helpers.mtp import save_with_mtp
from helpers.requests import GREEDY, answer, text
from helpers.scripted import Scripted, run, run_all, tokens_of
from helpers.serving import CHAT, serving, wait_until
from helpers.traffic import OPENING, assert_accounted, cached_engine, checksum_target, random_prompt, turn

from dflash2 import LLM, DFlash2Error, SamplingParams
from dflash2.backends.segments import KV_BLOCK_SIZE, blocks_for
from dflash2.config.options import Speculation
from dflash2.config.serving import ServeSettings
from dflash2.engine.contracts import Draft
from dflash2.engine.kv_cache.disk import DiskCache
from dflash2.loader.drafter import LoadedDrafter, LoadedMtp
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.loader.mtp_files import MtpFiles
from dflash2.server.service import Service

RECURRENT = pytest.mark.parametrize("recurrent", [False, True])


@pytest.mark.parametrize("family", ["llama", "qwen3-windowed", "hybrid", "qwen3.5"])
def test_nothing_that_the_pool_does_changes_a_bit_of_a_reply_or_a_draft(saved, load, drafter_folder, tmp_path, family):
    """With rejection sampling, the tokens depend on the drafter's KV cache too."""
    model, folder = saved(family)
    if family == "qwen3.5":
        save_with_mtp(folder := tmp_path / "mtp", model)
    target = load(folder)
    drafter = (
        LoadedMtp(MtpFiles(folder), target)
        if family == "qwen3.5"
        else LoadedDrafter(DrafterFiles(drafter_folder), target)
    )
    proposer = drafter.proposer(as_published=True, rejection=True)
    drafts = {}
    propose = proposer.propose

    def checked_propose(requests):
        proposed = propose(requests)
        for request, draft in zip(requests, proposed, strict=True):
            probabilities = [each.probabilities.tolist() for each in draft.drawn_from]
            assert drafts.setdefault((request.sampler.params.seed, *request.tokens), probabilities) == probabilities
        return proposed

    proposer.propose = checked_propose
    rng = random.Random(family)
    texts = []
    finished = []
    preemptions = 0
    first_hits = []
    for _ in range(2):  # the second engine finds what the first has stored
        disk = DiskCache(tmp_path / "cache", 10**8, "", target)
        engine = cached_engine(target, proposer, 40, blocks=13, states=7, prefix_entries=3, disk=disk)
        requests = {}
        while len(requests) < 14 or any(request_id in engine for request_id in requests):
            if len(requests) < 14 and (rng.random() < 0.2 or not engine.running):
                first = not requests  # three long choices, which outgrow the pool
                prompt = [*turn(64, 0), *turn(19, len(texts)), *OPENING] if first else random_prompt(rng, texts)
                for seed in range(3 if first else rng.choice([1, 1, 2])):
                    params = SamplingParams(20 if first else rng.randrange(1, 9), 1.0, seed=seed, logprobs=0)
                    requests[engine.submit(prompt, params)] = prompt, params, []
            if len(requests) > 3 and rng.random() < 0.05:
                engine.cancel(rng.choice(list(requests)[3:]))
            for update in engine.step():
                prompt, params, updates = requests[update.request_id]
                updates.append(update)
                if update.finish_reason:
                    finished.append((prompt, params, updates))
                    texts.append(prompt + tokens_of(updates))
            assert_accounted(engine)
        preemptions += engine.preemptions
        first_hits.append(requests[0][2][0].cached)

    def outcome(updates):
        return [(update.tokens, update.accepted, update.logprobs) for update in updates]

    for prompt, params, updates in finished:
        assert outcome(updates) == outcome(run(target, proposer, prompt, params, {tiny.END}))
    assert first_hits[0] == 0 < first_hits[1]
    assert preemptions
    assert sum(updates[0].cached for *_, updates in finished) > sum(len(prompt) for prompt, *_ in finished) / 2


@RECURRENT
@pytest.mark.parametrize("together", [False, True])
def test_eight_conversations_prefill_and_hold_one_system_prompt_once(recurrent, together):
    target = checksum_target(recurrent)
    engine = cached_engine(target)
    requests = [([*turn(4000, 0), user, *turn(19, user), *OPENING], SamplingParams(4)) for user in range(1, 9)]
    replies = run_all(engine, requests) if together else [answer(engine, *request) for request in requests]
    assert [updates[0].cached for updates in replies] == [0] + [4001] * 7
    assert target.computed == 4001 + 8 * 24
    assert engine.used_blocks == 4000 // KV_BLOCK_SIZE + 8
    for (prompt, params), updates in zip(requests, replies, strict=True):  # each keeps its own turn as well
        assert answer(engine, [*prompt, *tokens_of(updates), 1], params)[0].cached == len(prompt) + 3


@RECURRENT
def test_choices_and_raw_prompts_that_arrive_together_wait_for_the_first(recurrent):
    target = checksum_target(recurrent)
    prompts = [text(500)] * 4 + [text(500)[:333] + text(50, 1)]
    replies = run_all(cached_engine(target), [(prompt, GREEDY) for prompt in prompts])
    hits = [updates[0].cached for updates in replies]
    assert hits == [0, *[pytest.approx(499, abs=KV_BLOCK_SIZE * recurrent)] * 3, 333]
    assert target.computed == sum(map(len, prompts)) - sum(hits)


def test_a_hybrid_resumes_where_the_user_last_spoke_after_a_chain_of_tool_calls():
    engine = cached_engine(checksum_target(recurrent=True), states=12)
    params = SamplingParams(45)
    history = turn(300, 0)
    spoke = 0
    for question in range(1, 5):
        history += turn(100, question)
        updates = answer(engine, [*history, *OPENING], params)
        assert updates[0].cached == spoke
        spoke = len(history)
        with_reasoning = list(history)
        for call in range(12 * (question != 2)):  # the template spells the end of each reply differently
            with_reasoning += [*OPENING, *tokens_of(updates)[:40], *turn(5, call), *turn(150, call)]
            updates = answer(engine, [*with_reasoning, *OPENING], params)
        history += [*OPENING[:2], *turn(50, question)]
    assert answer(engine, [*turn(300, 0), *turn(9, 9), *OPENING])[0].cached == 301


def test_a_hybrid_keeps_a_snapshot_where_two_prompts_parted():
    engine = cached_engine(checksum_target(recurrent=True), prefill_rows=512)
    hits = [answer(engine, [*text(333), *turn(99, seed), *OPENING])[0].cached for seed in (1, 2, 3)]
    assert hits == [0, 0, 333]


def test_a_salt_keeps_clients_apart_on_every_api(saved):
    messages = [{"role": "user", "content": "A secret. " * 9}]
    bodies = {
        CHAT: {"messages": messages, "max_tokens": 1},
        "/v1/completions": {"prompt": "A secret. " * 9, "max_tokens": 1},
        "/v1/responses": {"input": messages, "max_output_tokens": 16},
        "/v1/messages": {"messages": messages, "max_tokens": 1},
    }
    with serving(LLM(saved("llama")[1], strategy="plain")) as client:
        for path, body in bodies.items():
            hits = []
            for salt in (path, f"{path}2", path):
                before = client.metric("dflash2_cached_tokens_total")
                assert client.send(path, body | {"model": "any", "cache_salt": salt})[0] == 200
                hits.append(client.metric("dflash2_cached_tokens_total") > before)
            assert hits == [False, False, True]
            assert client.send(path, body | {"model": "any", "cache_salt": ""})[0] == 400


def test_without_a_prefix_cache_nothing_is_shared_or_kept():
    target = checksum_target()
    engine = cached_engine(target, prefix_entries=0)
    run_all(engine, [(text(200), GREEDY)] * 3)
    assert (target.computed, engine.used_blocks) == (600, 0)


def test_blocks_are_taken_as_replies_grow_and_the_newest_is_preempted():
    target = checksum_target()
    engine = cached_engine(target, context=256, blocks=8)
    requests = [(text(20, seed), SamplingParams(16384, ignore_eos=True)) for seed in range(4)]
    updates = {engine.submit(*request): [] for request in requests}
    batches = []
    while step := engine.step() or (engine.running and [None]):
        batches.append([update.request_id for update in step if update])
        for update in filter(None, step):
            updates[update.request_id].append(update)
    assert batches[:40] == [[0, 1, 2, 3]] * 40
    assert all(0 in batch for batch in batches[:236])
    assert engine.preemptions
    alone = [tokens_of(run(target, None, prompt, replace(params, max_tokens=236))) for prompt, params in requests]
    assert list(map(tokens_of, updates.values())) == alone


def test_a_pool_without_a_size_reuses_the_blocks_of_the_prefix_that_it_would_evict():
    target = checksum_target()
    engine = cached_engine(target, prefix_entries=1)
    assert [answer(engine, [*text(40), *text(267, seed)])[0].cached for seed in (1, 2, 3)] == [0, 40, 40]
    assert len(target.storage.blocks) == blocks_for(320)


def test_an_engine_that_is_dropped_returns_its_blocks_to_the_target():
    target = checksum_target()
    engines = [cached_engine(target), cached_engine(target)]
    replies = [answer(engine, text(99, seed)) for seed, engine in enumerate(engines)]
    assert tokens_of(answer(engines[0], text(99, 0))) == tokens_of(replies[0])
    engines.clear()
    gc.collect()
    assert target.allocator.used == 0


@pytest.mark.parametrize(("family", "kernels"), [("hybrid", tiny.NATIVE[0]), ("gemma2", "transformers")])
def test_prompt_logprobs_bypass_the_prefix_cache_and_survive_a_failed_pass(saved, load, monkeypatch, family, kernels):
    model, folder = saved(family)
    target = load(folder, kernels)
    engine = cached_engine(target)
    prompt = text(120)
    reply = tokens_of(answer(engine, prompt))
    failures = iter([False, True])
    forward = target.forward
    monkeypatch.setattr(target, "forward", lambda *given: 1 / 0 if next(failures, False) else forward(*given))
    scored, _ = run_all(engine, [(prompt, replace(GREEDY, prompt_logprobs=1)), (text(9, 1), GREEDY)])
    expected = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)[range(119), prompt[1:]]
    assert [each.chosen for each in scored[0].prompt_logprobs] == pytest.approx(expected.tolist(), abs=1e-3)
    assert (scored[0].cached, tokens_of(scored)) == (0, reply)


@RECURRENT
def test_a_soak_of_mixed_requests_in_a_small_pool_leaks_no_block(recurrent):
    rng = random.Random(recurrent)
    target = checksum_target(recurrent)
    proposer = Scripted(lambda request: Draft.chain(request.tokens[-1:] * (len(request.tokens) % 2)))
    engine = cached_engine(target, proposer, context=256, blocks=16, states=8 * recurrent, prefix_entries=4)
    texts = []
    running = {}
    errors = []
    submitted = 0
    while submitted < 2000 or running:
        while submitted < 2000 and len(running) < rng.randrange(12):
            prompt = random_prompt(rng, texts)
            options = {"speculate": rng.random() < 0.9, "cache_salt": rng.choice(["", "", "a"])}
            stops_at = (lambda _: 1 / 0) if rng.random() < 0.02 else None
            params = SamplingParams(rng.choice([1, 2, 4, 8]) if submitted % 100 > 7 else 150)
            running[engine.submit(prompt, params, stops_at, errors.append, **options)] = list(prompt)
            submitted += 1
        if running and rng.random() < 0.1:  # a disconnect
            engine.cancel(rng.choice(list(running)))
        for update in engine.step():
            tokens = running[update.request_id]
            for token in update.tokens:
                assert token == hash(tuple(tokens)) % 256
                tokens.append(token)
            if update.finish_reason:
                texts.append(tokens)
        running = {request_id: tokens for request_id, tokens in running.items() if request_id in engine}
        assert_accounted(engine)
    assert {type(error) for error in errors} == {ZeroDivisionError}
    assert engine.preemptions > 10
    assert len(texts) > 1200
    assert max(target.storage.blocks) < 16
    for seed in range(4):  # these take the place of all that is cached
        answer(engine, [seed, seed], SamplingParams(1), cache_salt=f"last {seed}")
    assert (target.allocator.used, target.slots) == (4, {})


def test_a_small_cache_serves_requests_together_and_disconnects_leak_nothing(saved, drafter_folder):
    llm = LLM(saved("hybrid")[1], drafter_folder, width=3)
    asks = [[{"role": "system", "content": "Be brief. " * 6}, {"role": "user", "content": f"{i}?"}] for i in range(3)]
    expected = [llm.chat(ask, SamplingParams(256)).text for ask in asks]

    def visit(index):
        ask = asks[index % 3]
        if index % 4:
            with contextlib.closing(client.connect(CHAT, {"messages": ask, "stream": True, "n": 2})) as leaving:
                assert leaving.getresponse().readline()
        else:
            assert client.chat(ask).choices[0].message.content == expected[index % 3]

    with serving(llm, cache_gb=0.0006) as client:
        engine = client.service.runner.engine
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(visit, range(16)))
        wait_until(lambda: not client.service.worker._subscribers and not engine.running)
        assert client.metric("dflash2_preemptions_total") == engine.preemptions > 0
        assert client.metric("dflash2_kv_cache_usage") == engine.used_blocks / client.service.plan.blocks > 0
    assert client.service.plan.blocks < 2 * blocks_for(256 + 63)
    assert_accounted(engine)
    assert not llm._loaded.target.slots


def plan_of(llm, strategy, **settings):
    return Service(llm._loaded, Speculation(strategy), ServeSettings(**settings)).plan


def test_the_plan_counts_the_drafter_and_names_the_context_that_fits(saved, drafter_folder, caplog):
    llm = LLM(saved("qwen3-yarn")[1], drafter_folder)
    target_bytes = plan_of(llm, "plain").block_bytes
    assert target_bytes == llm._loaded.target.storage.block_bytes < plan_of(llm, "auto").block_bytes
    tight = 8.5 * target_bytes / 1e9
    assert plan_of(llm, "plain", cache_gb=tight).context == 256
    plan = plan_of(llm, "auto", cache_gb=tight)
    assert plan.context == int(tight * 1e9 / plan.block_bytes * KV_BLOCK_SIZE) - 63
    assert f"which hold {plan.context} tokens" in caplog.text
    with pytest.raises(DFlash2Error, match=f"which hold {plan.context} tokens"):
        plan_of(LLM(saved("qwen3-yarn")[1], drafter_folder, context=250), "auto", cache_gb=tight)


@pytest.mark.parametrize("backend", ["builtin", "transformers"])
def test_the_plan_is_what_a_full_hybrid_holds(saved, backend):
    llm = LLM(saved("hybrid")[1], strategy="lookup", backend=backend, width=2, kv_cache_dtype="float32")
    service = Service(llm._loaded, llm._speculation, ServeSettings(cache_gb=0.0003, max_requests=2, lookup_history=0))
    plan = service.plan
    engine = service.runner.engine
    assert 0.9 < (plan.total_bytes - plan.working_bytes) / 0.0003e9 <= 1
    assert plan.block_bytes == KV_BLOCK_SIZE * 2 * 4 * 2 * 32  # one layer of the four attends
    assert plan.state_bytes == pytest.approx(4 * 3 * (4 * 8 * 8 + 3 * 64), rel=0.2)  # transformers keeps more inputs
    peak_states = 0
    peak_blocks = 0
    tables = []
    for seed in range(16):
        request_id = engine.submit([*turn(40, 0), *turn(9, seed), *OPENING], SamplingParams(3))
        while request_id in engine:
            engine.step()
            peak_states = max(peak_states, engine._cache.prefix_cache.states + 1)
            peak_blocks = max(peak_blocks, engine.used_blocks)
            tables += [state.index._counts.nbytes for state in engine._proposer._states.values()]
    assert (peak_states, peak_blocks) == (plan.states, plan.blocks)
    assert plan.working_bytes == llm._loaded.target.pass_bytes(96, 8) + 2 * tables[0]
