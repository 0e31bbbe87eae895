"""MXFP4 in safetensors: as gpt-oss is published, and as compressed-tensors and MLX write it."""

import pytest
import torch
from helpers import tiny
from helpers.targets import check_every_rejection
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from dflash2.loader.checkpoint import open_checkpoint

WIDE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}


def random_mxfp4(*shape):
    """Blocks of 32 codes, their exponents, and the [..., outputs, inputs] floats that transformers makes of them."""
    blocks = torch.randint(256, (*shape[:-1], shape[-1] // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
    return blocks, scales, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT


def test_gpt_oss_as_it_is_published(load, tmp_path):
    model = tiny.random_model("gpt-oss", **WIDE)
    packed = {}
    for name, parameter in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            packed[f"{name}_blocks"], packed[f"{name}_scales"], values = random_mxfp4(*parameter.mT.shape)
            parameter.copy_(values.mT)

    def quantise(tensors):
        for name in packed:
            tensors.pop(name.rpartition("_")[0], None)
        tensors.update(packed)

    tiny.edit_tensors(tiny.save_model(tmp_path, model) / "model.safetensors", quantise)
    tiny.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    check_every_rejection(target := load(tmp_path, "torch"), model)
    assert not isinstance(target.model.model.layers[0].mlp.experts.up_proj.weight, torch.Tensor)


@pytest.mark.parametrize("quantiser", ["compressed-tensors", "mlx"])
def test_other_quantisers_change_no_value(tmp_path, quantiser):
    layer = "model.layers.0.mlp.up_proj"
    blocks, scales, values = (each[0] for each in random_mxfp4(1, 96, 64))
    if quantiser == "mlx":
        parts = {"weight": blocks.flatten(1).view(torch.uint32), "scales": scales}
        config = {"quantization": {"mode": "mxfp4", "bits": 4, "group_size": 32}}
    else:
        parts = {"weight_packed": blocks.flatten(1), "weight_scale": scales}
        weights = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
        settings = {
            "format": "mxfp4-pack-quantized",
            "config_groups": {"0": {"targets": ["Linear"], "weights": weights}},
        }
        config = {"quantization_config": settings | {"quant_method": quantiser}}

    def quantise(tensors):
        del tensors[f"{layer}.weight"]
        tensors.update({f"{layer}.{name}": part for name, part in parts.items()})

    tiny.edit_tensors(tiny.save_model(tmp_path, tiny.random_model("llama", **WIDE)) / "model.safetensors", quantise)
    tiny.edit_json(tmp_path / "config.json", **config)
    assert torch.equal(open_checkpoint(tmp_path).weights.read_floats(f"{layer}.weight").float(), values)
