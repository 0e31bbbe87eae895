"""Gemma 3 and 4, gpt-oss, Laguna and Nemotron-H on our decoder. test_families.py runs them in the engine."""

import pytest
from helpers import tiny
from helpers.targets import check_every_rejection

from dflash2.models.targets.builtin import BuiltinTarget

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
