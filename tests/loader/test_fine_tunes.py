"""LoRA adapters, and the drafter that a fine-tune gets."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import tiny
from helpers.published import DRAFTERS
from helpers.training import serve_from_hub
from safetensors.torch import load_file, save_file

from dflash2 import LLM, DFlash2Error, SamplingParams
from dflash2.backends.segments import Segment
from dflash2.loader import model_files as loader
from dflash2.loader.model_files import ModelFiles
from dflash2.loader.published import drafter_of_base

QUERIES = "model.layers.1.self_attn.q_proj"
DOWN = "model.layers.2.mlp.down_proj"
EMBEDDING = "model.embed_tokens"
TOKENS = [1, 2, 3, 77, 5]
RECORDINGS = Path(__file__).parents[1] / "compat" / "21d8ff3"  # with a tiny model and its trained drafter


def save_adapter(folder, base, tensors, **config):
    folder.mkdir(exist_ok=True)
    defaults = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 4, "lora_alpha": 6, "use_qalora": False}
    (folder / "adapter_config.json").write_text(json.dumps(defaults | config))
    save_file(
        {f"base_model.model.{name}": each for name, each in tensors.items()}, folder / "adapter_model.safetensors"
    )
    return folder


def adapt(model, module, scale, rank=4):
    """Changes the model by PEFT's formula, and returns the adapter's tensors."""
    weight = model.get_submodule(module).weight
    names = ("lora_A.weight", "lora_B.weight")
    if module == EMBEDDING:
        weight = weight.T
        names = ("lora_embedding_A", "lora_embedding_B")
    a = torch.randn(rank, weight.shape[1]) / 8
    b = torch.randn(weight.shape[0], rank) / 8
    weight += scale * b @ a
    return {f"{module}.{names[0]}": a, f"{module}.{names[1]}": b}


def untie(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)


def plain(model):
    return adapt(model, QUERIES, 6 / 4) | adapt(model, DOWN, 6 / 4), {}


def patterns(model):
    config = {"use_rslora": True, "rank_pattern": {"1.self_attn.q_proj": 9}, "alpha_pattern": {"down_proj": 10}}
    return adapt(model, QUERIES, 6 / 3, rank=9) | adapt(model, DOWN, 10 / 2), config


def dora(model):
    tensors = adapt(model, DOWN, 6 / 4)
    weight = model.get_submodule(DOWN).weight
    magnitudes = torch.rand(len(weight)) + 1
    weight.copy_(torch.nn.functional.normalize(weight, dim=1) * magnitudes[:, None])
    return tensors | {f"{DOWN}.lora_magnitude_vector": magnitudes}, {"use_dora": True}


def untied_embedding(model):
    untie(model)
    return adapt(model, EMBEDDING, 6 / 4), {}


def tied_embedding(model):
    return adapt(model, EMBEDDING, 6 / 4), {"ensure_weight_tying": True}


def added_tokens(model):
    model.resize_token_embeddings(tiny.VOCAB + 3, mean_resizing=False).requires_grad_(False)
    untie(model)
    names = (f"{EMBEDDING}.weight", "lm_head.weight", "model.norm.weight")
    return {name: model.get_parameter(name).data.normal_() for name in names}, {"modules_to_save": ["lm_head", "norm"]}


def trainable_tokens(model):
    model.lm_head.weight[[77, 2]] = rows = torch.randn(2, tiny.HIDDEN)
    return {f"{EMBEDDING}.token_adapter.trainable_tokens_delta": rows}, {"trainable_token_indices": [77, 2]}


def assert_computes(target, model):
    with torch.inference_mode():
        logits = target.forward([Segment.of(target.open(8), TOKENS)], ())[0].logits[-1]
        torch.testing.assert_close(logits, model(torch.tensor([TOKENS])).logits[0, -1], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kernels", [tiny.NATIVE[0], "transformers"])
@pytest.mark.parametrize(
    "kind", [plain, patterns, dora, untied_embedding, tied_embedding, added_tokens, trainable_tokens]
)
def test_an_adapter_is_merged_by_pefts_formula(saved, load, tmp_path, kind, kernels):
    model = copy.deepcopy(saved("llama")[0])
    tensors, config = kind(model)
    assert_computes(load(save_adapter(tmp_path, saved("llama")[1], tensors, **config), kernels), model)


@pytest.mark.parametrize("family", ["muse", "qwen3.5-experts"])
def test_an_adapter_merges_into_attention_gates_and_shared_experts(saved, load, tmp_path, family):
    model = copy.deepcopy(saved(family)[0])
    module = "self_attn.gate_proj" if family == "muse" else "mlp.shared_expert.up_proj"
    tensors = adapt(model, f"model.language_model.layers.1.{module}", 6 / 4)
    assert_computes(load(save_adapter(tmp_path, saved(family)[1], tensors)), model)


def test_an_adapter_on_one_expert_is_merged_and_one_on_the_stacked_experts_is_refused(saved, load, tmp_path):
    model = copy.deepcopy(saved("qwen3-moe")[0])
    a = torch.randn(4, 20)
    b = torch.randn(tiny.HIDDEN, 4)
    model.model.layers[1].mlp.experts.down_proj[:] += 6 / 4 * b @ a
    parts = {"lora_A.weight": a, "lora_B.weight": b}
    tensors = {f"model.layers.1.mlp.experts.{i}.down_proj.{n}": x.clone() for i in range(6) for n, x in parts.items()}
    assert_computes(load(save_adapter(tmp_path, saved("qwen3-moe")[1], tensors)), model)
    tiny.edit_json(tmp_path / "adapter_config.json", target_parameters=["mlp.experts.down_proj"])
    with pytest.raises(DFlash2Error, match=r"`target_parameters` is.*merge_and_unload"):
        LLM(tmp_path)


def test_an_adapter_is_merged_into_the_weights_beside_it_only_if_it_names_them(saved, load, model_folder):
    model = copy.deepcopy(saved("llama")[0])
    base = ModelFiles(model_folder, None, drafting=False).checkpoint.fingerprint()
    save_adapter(model_folder, saved("llama")[1], plain(model)[0])
    with pytest.raises(DFlash2Error, match=r"may hold it already.*remove adapter_config.json"):
        load(model_folder)
    tiny.edit_json(model_folder / "adapter_config.json", base_model_name_or_path=".")
    assert_computes(load(model_folder), model)
    assert ModelFiles(model_folder, None, drafting=False).checkpoint.fingerprint() != base


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "`peft_type` is 'IA3'.*merge_and_unload"),
        ({"init_lora_weights": "pissa"}, {}, "`init_lora_weights` is 'pissa'"),
        ({"layer_replication": [[0, 2]]}, {}, "`layer_replication` is"),
        ({"base_model_name_or_path": "/no/such/base"}, {}, "`base_model_name_or_path`.*no folder /no/such/base"),
        ({"r": 0}, {}, "`r` and `rank_pattern` must"),
        ({}, {"model.layers.9.mlp.up_proj.lora_A.weight": torch.ones(4, 48)}, "fit none.*layers.9.mlp"),
        ({}, {f"{DOWN}.lora_A.weight": torch.ones(4, 5)}, "does not fit model.layers.2.mlp.down_proj"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(saved, tmp_path, config, tensors, message):
    model, base = saved("llama")
    with pytest.raises(DFlash2Error, match=message):
        LLM(save_adapter(tmp_path, base, plain(copy.deepcopy(model))[0] | tensors, **config))


def test_a_pickled_adapter_is_refused(model_folder):
    (model_folder / "adapter_config.json").write_text("{}")
    (model_folder / "adapter_model.bin").write_bytes(b"\x80\x02")
    with pytest.raises(DFlash2Error, match=r"adapter_model\.bin is a pickle"):
        LLM(model_folder)


@pytest.fixture
def resized(saved, tmp_path):
    def resize(vocab_size):
        model = copy.deepcopy(saved("llama")[0])
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        return tiny.save_model(tmp_path / "tuned", model)

    return resize


@pytest.mark.parametrize("vocab_size", [tiny.VOCAB - 2, tiny.VOCAB + 4])
def test_a_card_leads_to_the_bases_drafter_whatever_the_tokens_added(
    resized, drafter_folder, monkeypatch, caplog, vocab_size
):
    folder = resized(vocab_size)
    (folder / "README.md").write_text("---\nbase_model: Qwen/Qwen3-8B\n---\n")
    serve_from_hub(monkeypatch, drafter_folder, None)
    llm = LLM(folder, strategy="chain")
    assert "fine-tune of Qwen/Qwen3-8B" in caplog.text
    params = SamplingParams(12)
    assert llm.generate("Hi", params).token_ids == LLM(folder, strategy="plain").generate("Hi", params).token_ids


def test_an_adapter_with_added_tokens_gets_the_bundled_drafter_and_its_speed(tmp_path, monkeypatch):
    stored = RECORDINGS / "dense"
    monkeypatch.setattr(loader, "BUNDLED", shutil.copytree(RECORDINGS / "dense-drafter", tmp_path / "bundled" / "one"))
    tables = {name: each for name, each in load_file(stored / "model.safetensors").items() if len(each) == tiny.VOCAB}
    grown = {name: torch.cat([each, torch.zeros_like(each[:3])]) for name, each in tables.items()}
    llm = LLM(save_adapter(tmp_path / "adapter", stored, grown), strategy="chain")
    assert llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(64)).stats.acceptance_length > 1.5


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("me/Qwen3-4B-sql", "Qwen/Qwen3-4B"),
        ("Tulu_qwen3.8-27b-v2-Q4_K_M.gguf", "Qwen/Qwen3.8-27B"),
        ("Qwen3-14B", None),
    ],
)
def test_a_name_may_contain_the_bases(name, base):
    assert drafter_of_base(name) == DRAFTERS.get(base)
