"""Files that are wrong give one clear message, and files that load are not quietly wrong."""

import errno
import json
import shutil
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from helpers import tiny
from helpers.loading import load_on_cpu, refused

from dflash2 import LLM, DFlash2Error, SamplingParams
from dflash2.backends.select import choose_dtype
from dflash2.chat.tokenizer import Tokenizer
from dflash2.loader.drafter import LoadedDrafter
from dflash2.loader.drafter_files import BUNDLED, DrafterFiles
from dflash2.loader.model_files import ModelFiles
from dflash2.models.targets.hf import TransformersTarget
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.util.fields import Fields
from dflash2.weights.safetensors import WeightFiles


def parse(config):
    return DrafterConfig.parse(Fields(config, "config.json"))


@pytest.mark.parametrize(
    ("own", "top", "message"),
    [
        *(({"target_layer_ids": taps}, {}, "target_layer_ids") for taps in (None, [], [0, 4], [-1, 1], [1, 1], "0,2")),
        ({"target_layer_ids": [0, 1, 2]}, {}, "target_layer_ids.* lists 3 layers, but fc.weight reads 2"),
        ({}, {"block_size": 8}, "block_size.* 5 in `dflash_config` but 8"),
        ({}, {"mask_token_id": 3}, "mask_token_id.* 259 in `dflash_config` but 3"),
        ({}, {"rope_theta": 1e6}, "rope_theta.* 50000.0 in `rope_parameters` but 1000000.0"),
        ({"output_multiplier": float("nan")}, {}, "output_multiplier.* must be a number, not nan"),
        ({}, {"rope_parameters": {"rope_theta": float("nan")}}, "rope_theta.* must be a number, not nan"),
        ({"mask_token_id": None}, {}, "mask_token_id.* missing"),
        ({"mask_token_id": 260}, {}, "mask_token_id.* 0 to 259"),
        ({"block_size": 1}, {}, "block_size.* 2 to 64"),
        ({"conv_group_size": 5}, {}, "conv_group_size.* divide"),
        ({"sample_from_anchor": True}, {}, "sample_from_anchor.* not implemented"),
        ({}, {"speculators_model_type": "eagle3"}, "speculators_model_type.* 'eagle3'; only dflash"),
        ({"use_hc": True}, {}, "use_hc.* not implemented"),
        ({}, {"draft_vocab_size": 100}, "draft_vocab_size.* not implemented"),
        ({}, {"architectures": ["Eagle3DraftModel"]}, "architectures.*Eagle3DraftModel"),
        ({}, {"layer_types": ["sliding_attention"] * 2, "sliding_window": -8}, "sliding_window` must"),
        ({"use_swa": True, "swa_window_size": 0}, {}, "swa_window_size` must"),
        ({}, {"partial_rotary_factor": 1.5}, "partial_rotary_factor"),
        ({}, {"layer_types": ["sliding_attention"] * 2, "use_sliding_window": False}, "use_sliding_window"),
        ({}, {"quantization_config": {"bits": 4}}, "quantization_config"),
        ({}, {"num_target_layers": 9}, "another model.*num_target_layers.* 9, not 4"),
        ({}, {"vocab_size": 300}, "another model.*vocab_size.* 300, not 260"),
        ({}, {"intermediate_size": 80}, r"wrong shape.*gate_proj.weight is \[72, 48\], not \[80, 48\]"),
        ({}, {"architectures": ["DFlashDraftModel"]}, "unexpected: candidate_selector"),
        ({}, {"dflash2": {"format_version": 4}}, "format_version.* is 4.*upgrade"),
    ],
)
def test_a_drafter_config_that_is_wrong_names_its_field(saved, drafter_folder, own, top, message):
    (drafter_folder / "config.json").write_text(json.dumps(tiny.drafter_config(own=own, **top)))
    refused(message, saved("llama")[1], drafter_folder)


def test_settings_are_read_from_either_place():
    nested = tiny.drafter_config()
    flat = nested | nested["dflash_config"] | {"rope_theta": 50000.0}
    assert parse(flat) == parse(nested) == parse(flat | {"dflash_config": None, "rope_parameters": None})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("candidate_selector.successor_codebook"), "missing: candidate_selector.successor_codebook"),
        (lambda t: t.update({"lm_head.weight": torch.ones(2)}), "unexpected: lm_head.weight"),
        (lambda t: t.update({"fc.weight": t["fc.weight"].to(torch.int8)}), "not bf16, f16 or f32: fc.weight"),
    ],
)
def test_drafter_tensors_are_all_accounted_for(saved, drafter_folder, change, message):
    tiny.edit_tensors(drafter_folder / "model.safetensors", change)
    refused(message, saved("llama")[1], drafter_folder)


@pytest.mark.parametrize("tokens", [torch.arange(49140, 49160), torch.zeros(20).long(), torch.arange(20.0)])
def test_the_frequent_tokens_must_be_different_real_tokens(tmp_path, tokens):
    folder = shutil.copytree(BUNDLED.parent, tmp_path / "bundled") / BUNDLED.name
    tiny.edit_tensors(folder / "compact.safetensors", lambda t: t.update(frequent_tokens=tokens))
    with pytest.raises(DFlash2Error, match="frequent_tokens"):
        DrafterFiles(folder).frequent_tokens()


def test_the_bundled_drafters_stay_small():
    assert sum(path.stat().st_size for path in BUNDLED.parent.rglob("*.*")) < 48e6


def test_each_bundled_drafter_knows_its_targets_quantised_copies():
    targets = [DrafterFiles(path.parent).trained_for for path in BUNDLED.parent.glob("*/config.json")]
    assert len({target.norms for target in targets} - {None}) == 4


@pytest.mark.parametrize("backend", ["builtin", "transformers"])
@pytest.mark.parametrize(
    ("name", "keep", "message"),
    [
        ("model.safetensors", 0.9, "model.safetensors is damaged or cut short"),
        ("model.safetensors", 0, "model.safetensors is damaged or cut short"),
        ("model.safetensors", None, "no model.safetensors.*pickles"),
        ("config.json", 0.5, "config.json cannot be read as JSON"),
        ("config.json", None, "has no config.json"),
        ("tokenizer.json", 0.5, "tokenizer.*cannot be read"),
        ("tokenizer.json", None, "has no tokenizer.json"),
    ],
)
def test_a_truncated_or_missing_file(model_folder, backend, name, keep, message):
    path = model_folder / name
    data = path.read_bytes()
    path.unlink() if keep is None else path.write_bytes(data[: int(len(data) * keep)])
    refused(message, model_folder, backend=backend)


@pytest.mark.parametrize("backend", ["builtin", "transformers"])
@pytest.mark.parametrize("change", [{"num_hidden_layers": 5}, {"num_hidden_layers": 3}, {"intermediate_size": 64}])
def test_weights_that_do_not_fit_the_config(model_folder, backend, change):
    tiny.edit_json(model_folder / "config.json", **change)
    refused("do not match its config.json", model_folder, backend=backend)


def test_shards_must_be_there_and_nowhere_else(tmp_path):
    tiny.save_model(tmp_path, tiny.random_model("llama"), max_shard_size="60KB")
    next(tmp_path.glob("model-00002-*")).unlink()
    refused("model-00002.* is missing", tmp_path)
    tiny.edit_json(tmp_path / "model.safetensors.index.json", weight_map={"x": "../other.safetensors"})
    refused("weight_map.* same folder", tmp_path)


def test_mixed_up_and_misspelt_locations(model_folder, drafter_folder):
    refused("is a drafter", drafter_folder)
    refused("architectures.*LlamaForCausalLM", model_folder, model_folder)
    refused("is a file", model_folder / "config.json")
    refused("There is no folder", "./no/such/folder")
    refused("There is no folder", model_folder, model_folder / "absent")
    (drafter_folder / "model.safetensors").write_bytes(b"\0" * 9)
    refused("damaged or cut short", model_folder, drafter_folder)


def test_what_is_taken_for_a_models_folder_gets_the_way_to_the_real_one(model_folder, drafter_folder, tmp_path):
    refused("There is no folder", "~no-such-user/model")
    refused("cannot be opened", "x" * 300)
    refused("hub name alone: Qwen/Qwen3-4B$", "https://huggingface.co/Qwen/Qwen3-4B/tree/main")
    refused("There is no file", tmp_path / "model.gguf")
    refused("has no config.json.* such as .*drafter", tmp_path)
    shutil.copytree(model_folder, tmp_path / "cache" / "snapshots" / "abc")
    refused("has no config.json.* such as .*abc", tmp_path / "cache")
    tiny.edit_json(drafter_folder / "config.json", dflash_config=None, **tiny.drafter_config()["dflash_config"])
    refused("is a drafter", drafter_folder)
    (model_folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:ab\n")
    refused("git lfs pull", model_folder)


def test_no_pickle_is_loaded_and_no_shipped_code_is_run(model_folder, drafter_folder):
    (drafter_folder / "mask_embedding.pt").touch()
    refused("mask_embedding.pt must hold just one tensor", model_folder, drafter_folder)
    (model_folder / "own.py").write_text(f"open({str(model_folder / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    tiny.edit_json(model_folder / "config.json", model_type="own", auto_map=classes)
    refused("never run", model_folder)
    assert not (model_folder / "ran").exists()


def test_hub_names_are_downloaded_as_data_only(model_folder, drafter_folder, monkeypatch):
    asked = []

    def download(name, *, allow_patterns, **_):
        asked.extend(allow_patterns)
        return {"me/model": model_folder, "me/drafter": drafter_folder}[name]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert len(LLM("me/model", "me/drafter", strategy="chain").generate("Hi", SamplingParams(4)).token_ids) == 4
    unsafe = {pattern for pattern in asked if pattern.endswith((".py", ".bin", ".pt", "*"))}
    assert unsafe == {"mask_embedding.pt"}  # which test_other_drafters.py shows is never unpickled


def test_a_float16_target_gets_a_wider_drafter(drafter_folder, monkeypatch):
    monkeypatch.setenv("DFLASH2_KERNELS", "torch")
    target = TransformersTarget(tiny.random_model("llama").half())
    assert LoadedDrafter(DrafterFiles(drafter_folder), target).model.fc.weight.dtype == torch.float32


def test_torch_ops_on_a_cpu_use_float32_while_it_fits(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    cpu = torch.device("cpu")
    gpu = torch.device("cuda")
    assert choose_dtype(cpu, torch.bfloat16, 10**6) == torch.float32
    assert choose_dtype(cpu, torch.bfloat16, 10**15) == choose_dtype(gpu, torch.bfloat16, 10**6) == torch.bfloat16


def test_a_quantised_head_is_refused_at_load(drafter_folder):
    model = tiny.random_model("qwen2")
    target = TransformersTarget(model)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.to(torch.int8), requires_grad=False)
    with pytest.raises(DFlash2Error, match=r"output head.*unquantised"):
        LoadedDrafter(DrafterFiles(drafter_folder), target)


def test_another_tokenizer_is_an_error_and_other_weights_a_notice(model_folder, drafter_folder, caplog):
    fingerprints = {
        "tokenizer": Tokenizer(model_folder).fingerprint(),
        "weights": WeightFiles.of_model(model_folder).fingerprint(),
    }
    tiny.edit_json(drafter_folder / "config.json", dflash2={"target": {"name": "the base"} | fingerprints})
    LLM(model_folder, drafter_folder)
    assert not caplog.messages

    tuned = "model.layers.2.self_attn.v_proj.weight"
    tiny.edit_tensors(model_folder / "model.safetensors", lambda tensors: tensors[tuned].mul_(1.05))
    assert LLM(model_folder, drafter_folder).generate("Hi", SamplingParams(3)).stats.passes
    assert "trained for the base" in caplog.text

    tiny.save_tokenizer(model_folder, reverse=True)
    refused("tokenizer differs", model_folder, drafter_folder)


def test_a_revision_reaches_every_download_of_the_model_and_none_of_the_drafter(
    model_folder, drafter_folder, monkeypatch
):
    asked = set()

    def download(name, *, revision, **_):
        asked.add((name, revision))
        if revision == "typo":
            raise huggingface_hub.errors.RevisionNotFoundError("404", response=Mock())
        return {"me/model": model_folder, "me/drafter": drafter_folder}[name]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    load_on_cpu("me/model", "me/drafter", backend="auto", drafting=True, revision="refs/pr/1")
    ModelFiles("me/model", None, drafting=False, with_weights=False, revision="refs/pr/1").fetch_weights()
    assert asked == {("me/model", "refs/pr/1"), ("me/drafter", None)}

    for model, revision, message in [
        ("me/model", "typo", "me/model has no branch, tag or commit typo"),
        (model_folder, "main", "applies to hub models only"),
        *(("me/model", wrong, "A revision is a branch") for wrong in ("", "../x", "a b", 3)),
    ]:
        with pytest.raises(DFlash2Error, match=message):
            load_on_cpu(model, None, backend="auto", drafting=False, revision=revision)


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize("backend", ["auto", "builtin", "transformers"])
@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NEW"}}, {}, "modelopt"),
        ({"quantization_config": {"quant_method": "unheard-of"}}, {}, "unheard-of"),
        ({"text_config": {"quantization_config": {"quant_method": "unheard-of"}}}, {}, "unheard-of"),
        ({"quantization_config": {"bits": 7}}, {}, "names no `quant_method`"),
        ("hf_quant_config.json", {}, "modelopt"),
        ({}, {f"{UP}.weight_scale": torch.ones(1)}, "quantised.*weight_scale"),
        ({}, {f"{UP}.weight": torch.ones(72, 48, dtype=torch.int8)}, "quantised.*up_proj.weight"),
        ({}, {f"{UP}.weight": torch.ones(72, 48).to(torch.float8_e4m3fn)}, "quantised.*up_proj.weight"),
    ],
)
def test_weights_that_are_not_understood_are_refused_by_name(model_folder, backend, config, tensors, message):
    if isinstance(config, str):
        (model_folder / config).write_text('{"quantization": {"quant_algo": "NEW"}}')
    else:
        tiny.edit_json(model_folder / "config.json", **config)
    tiny.edit_tensors(model_folder / "model.safetensors", lambda stored: stored.update(tensors))
    refused(message, model_folder, backend=backend)


def test_integer_buffers_and_quantisers_that_transformers_knows_are_left_to_it(saved, load, tmp_path, monkeypatch):
    folder = shutil.copytree(saved("gpt2")[1], tmp_path / "model")
    mask = {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.uint8)}
    tiny.edit_tensors(folder / "model.safetensors", lambda stored: stored.update(mask))
    assert isinstance(load(folder, "transformers"), TransformersTarget)
    monkeypatch.setattr(TransformersTarget, "load", lambda *_: torch.zeros(1))
    for settings in ({"quant_method": "bitsandbytes", "load_in_4bit": True}, {"quant_method": "mxfp4"}):
        tiny.edit_json(folder / "config.json", quantization_config=settings)
        assert load(folder, "transformers").dtype == torch.float32


@pytest.mark.parametrize("error", [OSError(errno.EDQUOT, "Quota"), RuntimeError("IO Error: No space left on device")])
def test_a_download_that_fills_the_disk_says_so(monkeypatch, error):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock(side_effect=error))
    refused("The disk is full, so me/model cannot be downloaded", "me/model")
