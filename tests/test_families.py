"""Qwen3.5 and Muse Glimmer, saved as they are published, from loading to a trained drafter."""

import itertools

import pytest
import torch
from helpers import tiny
from helpers.loading import prompt_ids, refused
from helpers.requests import answer, text
from helpers.scripted import Scripted, right_for, run, run_all, tokens_of
from helpers.serving import HI, serving
from helpers.targets import check_every_rejection
from helpers.training import train

from dflash2 import LLM, SamplingParams
from dflash2.config.training import TrainSettings
from dflash2.core import Draft
from dflash2.engine.engine import Engine
from dflash2.kv_cache.prefix_cache import KVBudget

BEST = tiny.NATIVE[0]
BACKENDS = [("qwen3.5", BEST), ("qwen3.5", "torch"), ("qwen3.5", "transformers"), ("muse", "transformers")]
GREEDY = SamplingParams(13)


def generated(model, prompt, count):
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, eos_token_id=None)
    return tokens[0, len(prompt) :].tolist()


@pytest.mark.parametrize(("family", "kernels"), BACKENDS)
def test_speculation_gives_what_transformers_generates_after_any_two_rejections(saved, load, family, kernels):
    model, folder = saved(family)
    pattern = [count for pair in itertools.product(range(4), repeat=2) for count in pair]
    prompt = text(3)
    length = 1 + sum(pattern) + len(pattern)
    expected = generated(model, prompt, length)
    counts = iter(pattern)
    proposer = Scripted(lambda request: right_for(next(counts), prompt + expected, drafts=3).script(request))
    updates = run(load(folder, kernels), proposer, prompt, SamplingParams(length))
    assert tokens_of(updates) == expected
    assert [update.accepted for update in updates[1:]] == pattern


@pytest.mark.parametrize(("family", "backend"), [("qwen3.5", "builtin"), ("qwen3.5", "transformers"), ("muse", "auto")])
def test_a_drafter_trained_for_seconds_is_accepted_far_above_chance(tmp_path, family, backend):
    model = tiny.random_model(family, tie_word_embeddings=False)
    # The next token is to depend mostly on the last.
    for name, parameter in model.named_parameters():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            parameter.mul_(0.003)
        elif family == "muse" and name.endswith(
            ("post_attention_layernorm.weight", "post_feedforward_layernorm.weight")
        ):
            parameter.fill_(-0.98)
    folder = tiny.save_model(tmp_path / "model", model)
    (tmp_path / "prompts.txt").write_text("\n".join(f"Prompt {i * 7919}" for i in range(80)))
    recipe = {"tokens": 600, "reply_tokens": 20, "reuse": 3, "learning_rate": 0.03, "backend": backend}
    outcome = train(TrainSettings(str(folder), (str(tmp_path / "prompts.txt"),), **recipe), tmp_path / "out")

    llm = LLM(folder, tmp_path / "out", strategy="chain", backend=backend)
    prompt = prompt_ids(llm, outcome.held_out[0].messages)
    reply = llm.generate(prompt, SamplingParams(20))
    assert reply.token_ids == generated(model, prompt, 20)
    assert len(set(reply.token_ids)) > 4
    assert outcome.acceptance["before"] < 1.2
    assert reply.stats.acceptance_length > 2.5


@pytest.mark.parametrize("family", ["qwen3.5", "muse"])
def test_a_server_answers_as_transformers_does(saved, drafter_folder, family):
    model, folder = saved(family)
    llm = LLM(folder, drafter_folder)
    opening = [{"role": "system", "content": "Be brief. " * 12}, *HI]
    with serving(llm) as client:
        for messages in (opening, [*opening, {"role": "assistant", "content": "Hello"}, *HI]):
            reply = client.chat(messages, max_tokens=8, temperature=0)
            assert reply.choices[0].message.content == llm.tokenizer.decode(
                generated(model, prompt_ids(llm, messages), 8)
            )
    if family == "qwen3.5":  # the second turn changes the reply, and resumes after the first prompt's last turn
        assert reply.usage.prompt_tokens_details.cached_tokens == len(prompt_ids(llm, opening)) - len("_assistant\n")


def test_vision_towers_and_multi_token_heads_are_left_out(saved, load, tmp_path):
    assert not [
        name for name, _ in load(saved("muse")[1], "transformers")._model.named_parameters() if "vision" in name
    ]
    model = saved("qwen3.5")[0]
    path = tiny.save_model(tmp_path, model) / "model.safetensors"
    tiny.edit_tensors(path, lambda tensors: tensors.update({"mtp.layers.0.mlp.up_proj.weight": torch.ones(2, 2)}))
    for kernels in (BEST, "transformers"):
        check_every_rejection(load(tmp_path, kernels), model)
    tiny.edit_tensors(path, lambda tensors: tensors.pop("model.language_model.layers.1.linear_attn.dt_bias"))
    refused("missing: model.language_model.layers.1.linear_attn.dt_bias", tmp_path)


@pytest.mark.parametrize("weights", ["auto", "int8"])
def test_a_hybrid_gives_each_request_its_solo_reply(saved, drafter_folder, weights):
    llm = LLM(saved("hybrid")[1], drafter_folder, weights=weights, width=6)  # or else acceptance would follow the clock
    plain = LLM(saved("hybrid")[1], strategy="plain", weights=weights)
    prompts = [text(3 + 60 * i, i) for i in range(3)]
    params = SamplingParams(40, 0.7, seed=1, frequency_penalty=-2)
    replies = llm.batch(prompts, params)
    assert [reply.token_ids for reply in replies] == [plain.generate(prompt, params).token_ids for prompt in prompts]
    assert all(reply.stats.kernels == BEST and reply.stats.acceptance_length > 1.3 for reply in replies)


@pytest.mark.parametrize("kernels", [BEST, "torch"])
def test_later_turns_resume_from_the_end_or_from_a_state_saved_before_the_change(saved, load, kernels):
    target = load(saved("hybrid")[1], kernels)
    prompt = text(161)
    engine = Engine(target, Scripted(lambda _: Draft.chain([1, 2])), budget=KVBudget(prefix_entries=1), prefill_rows=16)

    def cached(prompt):
        updates = answer(engine, prompt)
        assert tokens_of(updates) == tokens_of(run_all(Engine(target, None), [(prompt, GREEDY)])[0])
        return updates[0].cached

    reply = tokens_of(answer(engine, prompt))
    assert cached(prompt + reply + text(5, 1)) == len(prompt + reply) - 1
    assert cached(prompt[:160] + text(5, 2)) == 160  # as when a template drops the reasoning
    assert 64 <= cached(prompt[:158] + text(5, 3)) <= 144
    assert 0 < cached(prompt[:110] + text(5, 4)) <= 110
    assert cached(prompt[:9] + text(5, 5)) == 0
