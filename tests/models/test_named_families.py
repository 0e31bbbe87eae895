"""Gemma 3 and 4, gpt-oss, Laguna and Nemotron-H on our decoder. test_families.py runs them in the engine."""

import re
from unittest import mock

import pytest
from helpers import tiny
from helpers.requests import text
from helpers.targets import chain, check_every_rejection
from helpers.training import RECORDINGS, train

from dflash2 import LLM, SamplingParams
from dflash2.backends import kv_groups
from dflash2.config.serving import ServeSettings
from dflash2.config.training import TrainSettings
from dflash2.models.targets.builtin import BuiltinTarget
from dflash2.server.service import Service

UNUSUAL = {
    "laguna": {"gating": "per-element", "moe_router_logit_softcapping": 1.5},
    "nemotron-experts": {"moe_latent_size": 12, "norm_topk_prob": False, "use_conv_bias": False},
    "gemma4-experts": {"attention_bias": True},
}


@pytest.mark.parametrize("kernels", tiny.KERNELS)
@pytest.mark.parametrize("family", [*tiny.NAMED_FAMILIES, "gemma3-vision"])
def test_logits_and_hidden_states_are_those_of_transformers_after_any_rejection(saved, load, family, kernels):
    model, folder = saved(family)
    target = load(folder, kernels)
    assert isinstance(target, BuiltinTarget)
    check_every_rejection(target, model)


@pytest.mark.parametrize("family", UNUSUAL)
def test_other_settings_and_the_layout_in_which_transformers_holds_its_experts(load, tmp_path, family):
    model = tiny.random_model(family, **UNUSUAL[family])
    check_every_rejection(load(tiny.save_model(tmp_path, model, save_original_format=False)), model)


@pytest.mark.parametrize("family", ["gemma4-e", "gpt-oss", "nemotron"])
def test_a_restarted_server_resumes_windows_and_states_from_disk(saved, tmp_path, family):
    def cached():
        llm = LLM(saved(family)[1], strategy="plain")
        service = Service(llm._loaded, llm._speculation, ServeSettings(cache_dir=tmp_path))
        (reply,) = service.runner.generate([text(100)], SamplingParams(8))
        assert reply.token_ids == llm.generate(text(100), SamplingParams(8)).token_ids
        return reply.stats.cached_tokens

    assert cached() == 0
    assert cached() >= 96


def test_a_sliding_layer_takes_no_more_blocks_as_the_text_grows(saved, load):
    target = load(saved("gpt-oss")[1])
    slot = target.open(250)
    with mock.patch.object(kv_groups, "_Block", side_effect=kv_groups._Block) as made:
        for _ in range(25):
            target.forward([chain(slot, text(10))], ())
            target.commit(slot, range(10))
    assert made.call_count == 8
    assert made.call_args.args[0].allocate() <= 2


@pytest.mark.parametrize("family", ["gemma3", "gemma4-e", "gemma4-experts", "gpt-oss", "laguna", "nemotron-experts"])
def test_a_drafter_is_carried_over_to_it_and_accepted(tmp_path, family):
    model = tiny.random_model(family, tie_word_embeddings=False)
    for name, parameter in model.named_parameters():  # the next token is to depend mostly on the last
        if re.search(r"(o|out|down)_proj", name):
            parameter.mul_(0.003)
        elif "gemma" in family and re.search(r"post_(attention|feedforward)_layernorm.weight", name):
            parameter.fill_(-0.98 if family == "gemma3" else 0.02)
    folder = tiny.save_model(tmp_path / "model", model)
    (tmp_path / "prompts.txt").write_text("\n".join(f"Prompt {i * 7919}" for i in range(80)))
    donor = {"init": str(RECORDINGS / "dense-drafter"), "init_model": str(RECORDINGS / "dense")}
    recipe = {"tokens": 500, "reply_tokens": 20, "reuse": 3, "learning_rate": 0.03}
    outcome = train(TrainSettings(str(folder), (str(tmp_path / "prompts.txt"),), **donor, **recipe), tmp_path / "out")
    messages = outcome.held_out[0].messages
    reply = LLM(folder, tmp_path / "out", strategy="chain").generate(messages, SamplingParams(20))
    assert reply.token_ids == LLM(folder, strategy="plain").generate(messages, SamplingParams(20)).token_ids
    assert reply.stats.acceptance_length > 1.8
