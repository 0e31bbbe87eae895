"""Our readers against the packages that define the formats. Each test is skipped unless its package is installed."""

import numpy as np
import pytest
import torch
from helpers import quantised_files as files
from helpers import tiny
from helpers.quantised_files import SCHEMES, save_layer
from helpers.requests import text
from torch.testing import assert_close

from dflash2.backends.segments import Segment
from dflash2.loader.checkpoint import open_checkpoint


def our_values(folder, stored, config):
    return open_checkpoint(save_layer(folder, stored, config)).weights.read("layer.weight").dequantise()


def our_logits(target, tokens):
    return target.forward([Segment.of(target.open(len(tokens)), tokens, range(-1, len(tokens) - 1))], ())[0].logits


def in_float32(stored):
    """So that a package, which computes in the type of its scales, does not round."""
    return {part: x.float() if x.dtype in (torch.bfloat16, torch.float16) else x for part, x in stored.items()}


# The package no longer reads `actorder: group`.
@pytest.mark.parametrize("name", [name for name in SCHEMES if name.startswith("ct-") and "actorder" not in name])
def test_compressed_tensors_dequantises_as_we_do(tmp_path, name):
    package = pytest.importorskip("compressed_tensors")
    settings = SCHEMES[name].config["quantization_config"]
    scheme = package.quantization.QuantizationScheme(**settings["config_groups"]["group_0"])
    compressor = package.compressors.BaseCompressor.get_value_from_registry(settings["format"])
    stored, _ = SCHEMES[name].quantise(torch.randn(144, 192))
    theirs = compressor.decompress(in_float32(stored), scheme)["weight"]
    ours = our_values(tmp_path, stored, SCHEMES[name].config)
    tolerance = 0 if theirs.dtype == torch.float32 else 2**-7  # it gives NVFP4 in bfloat16
    assert_close(ours, theirs.float(), rtol=tolerance, atol=0)


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_a_model_that_compressed_tensors_saved_gives_the_logits_of_its_rounded_weights(tmp_path, load, preset):
    package = pytest.importorskip("compressed_tensors")
    quantization = package.quantization
    model = tiny.random_model("llama", **files.SIZES | {"intermediate_size": 256, "tie_word_embeddings": False})
    rounded = tiny.random_model("llama", **files.SIZES | {"intermediate_size": 256, "tie_word_embeddings": False})
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for path, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            arguments = module.quantization_scheme.weights
            module.weight_scale.data.uniform_(0.5, 1).div_(2 ** (arguments.num_bits - 1))
            zeros = getattr(module, "weight_zero_point", None)
            if not arguments.symmetric:
                zeros.data.random_(-3, 4)
            values = quantization.fake_quantize(module.weight, module.weight_scale, zeros, arguments)
            rounded.get_submodule(path).weight.copy_(values)
    compressor = package.compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tiny.save_model(tmp_path, model)
    compressor.update_config(tmp_path)
    assert open_checkpoint(tmp_path).weights.quantisation
    tokens = text(12)
    assert_close(
        our_logits(load(tmp_path, "torch"), tokens), rounded(torch.tensor([tokens])).logits[0], rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("name", [name for name in SCHEMES if name.startswith("mlx")])
def test_mlx_dequantises_as_we_do(tmp_path, name):
    mx = pytest.importorskip("mlx.core")
    settings = SCHEMES[name].config["quantization"]
    quantised = mx.quantize(mx.array(torch.randn(144, 192).numpy()), **settings)
    stored = dict(zip(("weight", "scales", "biases"), map(torch.tensor, map(np.array, quantised)), strict=True))
    theirs = torch.tensor(np.array(mx.dequantize(*quantised, **settings)))
    assert_close(our_values(tmp_path, stored, SCHEMES[name].config), theirs, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "recipe"), [("qwen3.5", "mixed_3_6"), ("hybrid", None), ("qwen3", None), ("qwen3-moe", None)]
)
def test_a_model_that_mlx_lm_converted_gives_mlx_lms_logits(tmp_path, load, family, recipe):
    mx = pytest.importorskip("mlx.core")
    mlx_lm = pytest.importorskip("mlx_lm")
    sizes = files.SIZES | {"moe_intermediate_size": 64, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    source = tiny.save_model(tmp_path / "floats", tiny.random_model(family, **sizes))
    if family == "hybrid":
        tiny.edit_json(source / "config.json", model_type="qwen3_5")
    if family == "qwen3-moe":  # as Qwen publishes it
        tiny.edit_json(source / "config.json", num_experts=6, rope_theta=10_000)
    mlx_lm.convert(str(source), str(tmp_path / "mlx"), quantize=True, dtype="float32", quant_predicate=recipe)
    tokens = text(12)
    theirs = torch.tensor(np.array(mlx_lm.load(str(tmp_path / "mlx"))[0](mx.array([tokens]))[0]))
    assert "MLX" in open_checkpoint(tmp_path / "mlx").weights.quantisation
    assert_close(our_logits(load(tmp_path / "mlx", "torch"), tokens), theirs, rtol=0, atol=5e-3)
