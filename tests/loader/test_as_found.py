"""Checkpoints as converters and registries leave them. Each must give the logits of the model as first saved."""

import json
import re

import pytest
import torch
from helpers import gguf_files, tiny
from helpers.loading import refused
from helpers.targets import check_every_rejection
from safetensors.torch import load_file, save_file


def shard(folder, count=2):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    for part in range(count):
        names = sorted(tensors)[part::count]
        save_file({name: tensors[name] for name in names}, folder / f"model-{part + 1:05}-of-{count:05}.safetensors")
    return tensors


@pytest.mark.parametrize("stale", [True, False])
def test_a_whole_set_of_shards_loads_with_a_stale_index_or_none_and_a_partial_set_is_refused(load, tmp_path, stale):
    model = tiny.random_model("llama")
    tensors = shard(tiny.save_model(tmp_path, model), 3)
    if stale:
        index = {"weight_map": dict.fromkeys(tensors, "model-00001-of-00005.safetensors")}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    check_every_rejection(load(tmp_path), model)
    (tmp_path / "model-00002-of-00003.safetensors").unlink()
    refused("is missing" if stale else "2 shards.* not one whole set", tmp_path)


@pytest.mark.parametrize("prefix", ["", "language_model.model.", "model.language_model.language_model."])
def test_tensors_under_another_prefix_load_unless_there_are_two_models(load, tmp_path, prefix):
    model = tiny.random_model("llama")
    path = tiny.save_model(tmp_path, model) / "model.safetensors"
    tensors = {prefix + name.removeprefix("model."): tensor for name, tensor in load_file(path).items()}
    save_file(tensors, path)
    check_every_rejection(load(tmp_path), model)
    save_file(tensors | {f"other.{name}": tensor.clone() for name, tensor in tensors.items()}, path)
    refused("missing", tmp_path)


def test_an_unquantised_hybrid_from_mlx_with_its_tower_inside_the_language_model(load, tmp_path):
    model = tiny.random_model("hybrid")
    path = tiny.save_model(tmp_path, model) / "model.safetensors"
    tensors = {"language_model.model.visual.pos_embed.weight": torch.ones(2, 2)}
    for name, tensor in load_file(path).items():
        shifted = re.search(r"(layernorm|[qk]_norm|model\.norm)\.weight$", name)
        tensor = tensor.mT.contiguous() if name.endswith("conv1d.weight") else tensor + bool(shifted)
        tensors["language_model." + name.replace("language_model.", "")] = tensor
    save_file(tensors, path)
    check_every_rejection(load(tmp_path), model)


def test_an_mlx_adapter_is_merged(load, tmp_path):
    model = tiny.random_model("qwen3")
    base = tiny.save_model(tmp_path / "base", model)
    a, b = torch.randn(tiny.HIDDEN, 4) * 0.1, torch.randn(4, 240) * 0.1
    model.model.layers[1].self_attn.q_proj.weight += 2 * (a @ b).T
    module = "model.layers.1.self_attn.q_proj"
    save_file({f"{module}.lora_a": a, f"{module}.lora_b": b}, tmp_path / "adapters.safetensors")
    config = {"model": str(base), "fine_tune_type": "lora", "lora_parameters": {"rank": 4, "scale": 2.0}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    check_every_rejection(load(tmp_path), model)
    tiny.edit_json(tmp_path / "adapter_config.json", fine_tune_type="full")
    refused("mlx_lm.fuse", tmp_path)


def test_ollamas_hybrid_with_its_vision_tower_and_no_extension(load, tmp_path):
    model = tiny.random_model("hybrid")
    contents = gguf_files.of_model(tiny.save_model(tmp_path / "model", model))
    contents.set({"qwen35.attention.head_count_kv": [0, 0, 0, 2]})
    contents.tensors = {name.replace("ssm_dt.bias", "ssm_dt"): tensor for name, tensor in contents.tensors.items()}
    contents.tensors["v.blk.0.attn_q.weight"] = contents.tensors["output_norm.weight"]
    check_every_rejection(load(contents.write(tmp_path / f"sha256-{'5e' * 32}")), model)
