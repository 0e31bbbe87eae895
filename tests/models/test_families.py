"""The families beyond Llama's kind, saved as they are published, from loading to a trained drafter."""

import itertools
import json

import pytest
import torch
import transformers
from helpers import tiny
from helpers.drafting import primed
from helpers.loading import prompt_ids, refused
from helpers.mtp import save_with_mtp
from helpers.requests import answer, text
from helpers.scripted import Scripted, right_for, run, run_all, tokens_of
from helpers.serving import HI, serving
from helpers.targets import check_every_rejection
from helpers.training import train
from safetensors.torch import load_file

from dflash2 import LLM, SamplingParams
from dflash2.cli import main
from dflash2.config.training import TrainSettings
from dflash2.engine.contracts import Draft
from dflash2.engine.engine import Engine
from dflash2.engine.kv_cache.prefix_cache import KVLimits
from dflash2.models.families import FAMILIES, family_of
from dflash2.models.targets.builtin import BuiltinTarget
from dflash2.models.targets.hf import TransformersTarget
from dflash2.util.fields import Fields

BEST = tiny.BEST
PUBLISHED = ["qwen3.5", "qwen3.5-experts", "qwen3-moe", "muse"]
BUILTIN = [*itertools.product(PUBLISHED, [BEST, "torch"]), *((family, BEST) for family in tiny.NAMED_FAMILIES)]
BUILTIN += [("gemma4-e", "torch"), ("nemotron", "torch")]
BACKENDS = [*BUILTIN, ("qwen3.5", "transformers"), ("muse", "transformers")]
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


@pytest.mark.parametrize(("family", "kernels"), BUILTIN)
def test_requests_that_share_a_prefix_and_draft_trees_get_what_transformers_generates(saved, load, family, kernels):
    model, folder = saved(family)
    opening = text(64)
    prompts = [opening + text(3 + i, i + 1) for i in range(2)]
    texts = [prompt + generated(model, prompt, 13) for prompt in prompts]

    def tree(request):
        """Three right tokens, each the second child of the one before, and then a wrong one."""
        whole = next((each for each in texts if each[: len(request.tokens)] == request.tokens), [])
        a, b, c, d = [*whole[len(request.tokens) :], 0, 0, 0, 0][:4]
        return Draft([a ^ 1, a, b, b ^ 1, b, c ^ 1, c, d ^ 1], [-1, -1, 0, 1, 1, 4, 4, 6])

    engine = Engine(load(folder, kernels), Scripted(tree), limits=KVLimits(prefix_entries=2), prefill_rows=32)
    answer(engine, [*opening, 7])
    for prompt, whole, updates in zip(prompts, texts, run_all(engine, [(p, GREEDY) for p in prompts]), strict=True):
        assert prompt + tokens_of(updates) == whole
        assert updates[0].cached >= 32
        assert [update.accepted for update in updates[1:]] == [3, 3, 3]


@pytest.mark.parametrize(
    ("family", "backend", "seed"),  # with which the reply does not repeat one token
    [("qwen3.5-experts", "builtin", 2), ("qwen3.5", "transformers", 0), ("muse", "builtin", 0)],
)
def test_a_drafter_trained_for_seconds_is_accepted_analysed_and_exported(tmp_path, family, backend, seed):
    model = tiny.random_model(family, seed, tie_word_embeddings=False)
    # The next token is to depend mostly on the last.
    for name, parameter in model.named_parameters():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight", "experts.down_proj")):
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
    if backend == "transformers":
        return

    pair = ["--model", str(folder), "--draft", str(tmp_path / "out")]
    prompts = ["--dataset", str(tmp_path / "prompts.txt"), "--prompts", "2", "--max-tokens", "20"]
    assert main(["analyze", *pair, *prompts, "--out", str(tmp_path / "report")]) == 0
    assert json.loads((tmp_path / "report.json").read_text())["overall"]["selector"] > 2
    assert main(["export", *pair, "--out", str(tmp_path / "exported")]) == 0
    tree = LLM(folder, tmp_path / "exported", strategy="tree", width=6).generate(prompt, SamplingParams(20))
    assert tree.token_ids == reply.token_ids
    assert tree.stats.acceptance_length > 2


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
    assert not [name for name, _ in load(saved("muse")[1], "transformers").model.named_parameters() if "vision" in name]
    model = saved("qwen3.5")[0]
    path = tiny.save_model(tmp_path, model) / "model.safetensors"
    tiny.edit_tensors(path, lambda tensors: tensors.update({"mtp.layers.0.mlp.up_proj.weight": torch.ones(2, 2)}))
    for kernels in (BEST, "transformers"):
        check_every_rejection(load(tmp_path, kernels), model)
    tiny.edit_tensors(path, lambda tensors: tensors.pop("model.language_model.layers.1.linear_attn.dt_bias"))
    refused("missing: model.language_model.layers.1.linear_attn.dt_bias", tmp_path)


@pytest.mark.parametrize("family", ["qwen3-moe", "qwen3.5-experts"])
def test_fused_experts_give_the_same_model_as_a_tensor_for_each(saved, load, tmp_path, family):
    model, folder = saved(family)
    tiny.save_model(tmp_path, model, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    assert any(".experts.5.up_proj." in name for name in load_file(folder / "model.safetensors"))
    check_every_rejection(load(tmp_path), model)


def test_the_mtp_head_of_a_hybrid_with_experts_drafts_by_its_formula(saved, tmp_path):
    model = saved("qwen3.5-experts")[0]
    head = save_with_mtp(tmp_path, model)
    loaded = LLM(tmp_path, kv_cache_dtype="float32")._loaded
    proposer = loaded.drafter_or_mtp.proposer(as_published=True)
    request = primed(loaded.target, proposer, text(20))
    assert list(proposer.propose([request])[0].tokens) == head.drafts(model, request, 7)


@pytest.mark.parametrize("family", ["qwen3-moe", "muse"])
def test_tensors_that_only_transformers_accepts_send_the_model_there(saved, tmp_path, caplog, family):
    model, folder = saved(family)
    assert isinstance(LLM(folder)._loaded.target, BuiltinTarget)
    path = tiny.save_model(tmp_path, model) / "model.safetensors"
    tiny.edit_tensors(path, lambda tensors: tensors.update({"value_head.weight": torch.ones(1, tiny.HIDDEN)}))
    llm = LLM(tmp_path)
    assert isinstance(llm._loaded.target, TransformersTarget)
    assert "value_head.weight" in caplog.text
    assert llm.generate(text(3), GREEDY).token_ids == generated(model, text(3), 13)
    refused("unexpected: value_head.weight", tmp_path, backend="builtin")


@pytest.mark.parametrize("more", [{}, {"use_sliding_window": True}])
@pytest.mark.parametrize("model_type", [each.model_type + "_text" * each.multimodal for each in FAMILIES.values()])
def test_a_config_of_sizes_alone_has_the_defaults_of_transformers(model_type, more):
    whole = json.loads(transformers.AutoConfig.for_model(model_type, **more).to_json_string(use_diff=False))
    sizes = {key: whole[key] for key in ("model_type", *tiny.SIZES) if key in whole and key != "num_key_value_heads"}
    assert family_of(Fields(sizes | more, "sizes")).config() == family_of(Fields(whole, "whole")).config()


def test_the_cost_model_learns_what_share_of_a_pass_is_experts(saved, load):
    model, folder = saved("qwen3-moe")
    sizes = {name: each.numel() for name, each in model.named_parameters() if "embed_tokens" not in name}
    routed = sum(size for name, size in sizes.items() if ".experts." in name)
    assert load(folder).sparsity == pytest.approx((6, 2, routed / 3 / (sum(sizes.values()) - routed * 2 / 3)))


@pytest.mark.parametrize(
    ("family", "weights"), [("hybrid", "auto"), ("hybrid-experts", "int8"), ("qwen3-moe", "auto"), ("muse", "int8")]
)
def test_each_request_gets_its_solo_reply(saved, drafter_folder, family, weights):
    llm = LLM(saved(family)[1], drafter_folder, weights=weights, width=6)  # or else acceptance would follow the clock
    plain = LLM(saved(family)[1], strategy="plain", weights=weights)
    prompts = [text(3 + 60 * i, i) for i in range(3)]
    params = SamplingParams(40, 0.7, seed=1, frequency_penalty=-2)
    replies = llm.batch(prompts, params)
    assert [reply.token_ids for reply in replies] == [plain.generate(prompt, params).token_ids for prompt in prompts]
    assert all(reply.stats.kernels == BEST and reply.stats.acceptance_length > 1.3 for reply in replies)


@pytest.mark.parametrize("kernels", [BEST, "torch"])
def test_later_turns_resume_from_the_end_or_from_a_state_saved_before_the_change(saved, load, kernels):
    target = load(saved("hybrid")[1], kernels)
    prompt = text(161)
    engine = Engine(target, Scripted(lambda _: Draft.chain([1, 2])), limits=KVLimits(prefix_entries=1), prefill_rows=16)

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
