"""Which type the KV cache takes, and what a 16-bit one leaves unchanged."""

import shutil

import pytest
import torch
from helpers import tiny
from helpers.loading import refused
from helpers.quantised_files import SCHEMES, quantise_folder

from dflash2 import LLM, SamplingParams
from dflash2.backends.select import choose_kv_dtype
from dflash2.cli import main
from dflash2.config.options import ModelOptions, Speculation
from dflash2.loader.model import load_model


@pytest.mark.parametrize("kernels", [tiny.NATIVE[0], "torch"])
def test_model_and_drafter_get_16_bits_unasked(saved, model_folder, drafter_folder, kernels, monkeypatch):
    def dtypes(model, **options):
        loaded = load_model(ModelOptions(model, draft=drafter_folder, **options), Speculation())
        return {loaded.target.kv_dtype, loaded.drafter.model.ops.cache(loaded.drafter.backbone.attention_layers).dtype}

    monkeypatch.setenv("DFLASH2_KERNELS", kernels)
    config, quantise = SCHEMES["fp8-tensor"]
    quantised = shutil.copytree(model_folder, model_folder.with_name("quantised"))
    quantise_folder(model_folder, quantised, config, lambda layer: quantise if "proj" in layer else None)
    assert dtypes(quantised) == dtypes(model_folder) == {torch.float16}
    assert dtypes(quantised, kv_cache_dtype="float32") == {torch.float32}


def test_a_16_bit_model_keeps_its_own_type():
    assert choose_kv_dtype("auto", torch.bfloat16) is None
    assert choose_kv_dtype("auto", torch.float32) == torch.float16


@pytest.mark.parametrize("family", ["qwen3-windowed", "hybrid"])
def test_speculation_equals_plain_decoding_in_float16(saved, family):
    def generate(strategy, dtype, **options):
        llm = LLM(saved(family)[1], strategy=strategy, kv_cache_dtype=dtype, **options)
        return llm.generate([5, 6, 7, 8] * 12, SamplingParams(60, logprobs=0, ignore_eos=True, logit_bias={5: 3, 6: 3}))

    plain = generate("plain", "float16")
    drafted = generate("lookup", "float16", width=6)
    assert drafted.logprobs == plain.logprobs
    assert drafted.stats.passes < plain.stats.passes
    exact = generate("plain", "float32").logprobs[0].logprob
    assert 0 < abs(plain.logprobs[0].logprob - exact) < 0.01


def test_a_type_that_cannot_be_had_is_refused(saved, capsys):
    folder = saved("llama")[1]
    refused("kv_cache_dtype cannot be 'fp8'", folder, kv_cache_dtype="fp8")
    model = ["--model", str(folder), "--backend", "transformers", "--kv-cache-dtype", "float16"]
    for command in (["generate", "Hi"], ["chat"], ["serve", "--port", "0"]):
        assert main([*command, *model])
        assert "KV cache in float32, not float16" in capsys.readouterr().err
