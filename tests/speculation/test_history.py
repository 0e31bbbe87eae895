"""Lookup over the replies to earlier requests."""

import random

import numpy as np
import pytest
from helpers.serving import serving

from dflash2 import LLM, SamplingParams
from dflash2.api.prompt_files.prompts import user_turns
from dflash2.config.serving import ServeSettings
from dflash2.measure.bench.remote import Server
from dflash2.server.service import Service
from dflash2.speculation.lookup.history import ReplyHistory
from dflash2.speculation.lookup.ngram import NO_TOKEN


@pytest.fixture(scope="module")
def llm(saved):
    return LLM(saved("llama")[1], strategy="lookup", width=16)


def test_a_match_is_real_text_of_the_same_salt_and_recent_replies_are_found():
    rng = random.Random(0)
    history = ReplyHistory(600)
    texts = {1: [], 2: []}
    exact = 0
    for _ in range(200):
        salt = rng.choice([1, 2])
        text = rng.choices(range(3), k=rng.randrange(50, 120))
        history.add(salt, text, 40)
        texts[salt].append(bytes(text))
        end = rng.randrange(40, len(text))
        for asking, earlier in texts.items():
            if match := history.find(asking, np.array(text[end - 32 : end]), 0):
                following = [token for token in match.continuation.tolist() if token != NO_TOKEN]
                assert following
                assert any(bytes(text[end - match.length : end] + following) in each for each in earlier)
                exact += asking == salt and match.length == 32 and following == text[end:][: len(match.continuation)]
    assert exact > 170  # the others lost their bucket to a collision


def test_a_reply_longer_than_the_ring_keeps_its_start():
    history = ReplyHistory(100)
    history.add(0, list(range(5000)), 32)
    assert history.find(0, np.arange(32), 0).continuation[:3].tolist() == [32, 33, 34]
    ReplyHistory(1).add(0, list(range(50)), 10)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_repeated_reply_is_drafted_within_its_salt(llm, temperature):
    runner = Service(llm._loaded, llm._speculation, ServeSettings(lookup_history=1000)).runner
    params = SamplingParams(64, temperature, seed=1, ignore_eos=True, repetition_penalty=2)

    def passes(salt):
        (generation,) = runner.complete([runner.prepare("Hello", params, cache_salt=salt)])
        assert generation.result().token_ids == llm.generate("Hello", params).token_ids
        return generation.result().stats.passes

    first, again, other = map(passes, ["a", "a", "b"])
    assert first == other > 50
    assert again <= 6


def test_a_benchmark_neither_uses_earlier_replies_nor_leaves_any(llm):
    params = SamplingParams(64, 1, seed=1, ignore_eos=True)

    def accepted(client):
        reply = client.chat(max_tokens=64, temperature=1, seed=1, extra_body={"ignore_eos": True})
        return reply.usage.completion_tokens_details.accepted_prediction_tokens

    with serving(llm, lookup_history=1000) as client:
        bench = Server(client.url, "any", llm.tokenizer.encode)
        before = bench.answer(user_turns("Hi"), params)
        assert accepted(client) < 20
        assert accepted(client) > 55
        after = bench.answer(user_turns("Hi"), params)
    assert after.text == before.text
    assert (after.passes or 63) > 43


def test_the_plan_counts_it_and_zero_turns_it_off(llm):
    with_it, without = (
        Service(llm._loaded, llm._speculation, ServeSettings(cache_gb=0.01, lookup_history=tokens)).plan
        for tokens in (1000, 0)
    )
    assert with_it.total_bytes - without.total_bytes == ReplyHistory(1000).nbytes < 50_000
    assert "earlier replies" in str(with_it)
