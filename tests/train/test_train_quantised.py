"""Training for a quantised target, and exporting from one."""

import json
import shlex
import shutil
from dataclasses import replace
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from helpers import gguf_files, tiny
from helpers.quantised_files import SCHEMES, quantise_folder
from helpers.training import train
from safetensors.torch import load_file

from dflash2 import LLM, SamplingParams
from dflash2.cli import main

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}  # rows of whole 32-weight blocks
TYPES = ["Q4_0", "Q8_0"]
FEW_CANDIDATES = {"selector_top_k": 4}  # llama.cpp needs a hidden size of k * (k + 1)
DRAFTER = tiny.drafter_config(own=FEW_CANDIDATES, **SIZES)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A model that counts from 0 to 11 over and over, by margins that quantising cannot overturn."""
    model = tiny.random_model("llama", tie_word_embeddings=False, **SIZES)
    embedding = model.get_input_embeddings().weight.mul_(40)
    model.get_output_embeddings().weight.mul_(0.1)[:12] = embedding[:12].roll(1, 0) / 40
    return tiny.save_model(tmp_path_factory.mktemp("original"), model)


@pytest.fixture(scope="module")
def quantised(original, tmp_path_factory):
    """Its GGUF file, and that file's embedding table as the `gguf` package dequantises it."""
    contents = gguf_files.of_model(original).quantise(TYPES)
    assert isinstance(contents.tensors["token_embd.weight"], tuple)
    table = torch.from_numpy(contents.dequantised().tensors["token_embd.weight"])
    return contents.write(tmp_path_factory.mktemp("gguf") / "model-Q4_0.gguf"), table


@pytest.fixture
def compact(tmp_path, monkeypatch):
    monkeypatch.setattr(tiny, "HIDDEN", SIZES["hidden_size"])
    return tiny.make_compact(tiny.save_drafter(tmp_path / "source", DRAFTER))


@pytest.fixture
def export(tmp_path, capsys):
    def export(*options):
        capsys.readouterr()
        return main(["export", "--out", str(tmp_path / "exported"), *map(str, options)]), *capsys.readouterr()

    return export


def limit_candidates(drafter):
    config = json.loads((drafter / "config.json").read_text())
    tiny.edit_json(drafter / "config.json", dflash_config=config["dflash_config"] | FEW_CANDIDATES)


def assert_codebooks_come_from(table, drafter, exported):
    expected = tiny.expand(drafter, table, exported.with_name("expected"))
    tensors = [load_file(folder / "model.safetensors") for folder in (exported, expected)]
    torch.testing.assert_close(*tensors, check_dtype=False, rtol=0.01, atol=1e-3)


def test_a_drafter_learns_from_a_gguf_and_is_exported_for_it(original, quantised, settings, tmp_path, export):
    path, table = quantised
    out = tmp_path / "out"
    settings = replace(settings, model=str(path), tokens=240, reuse=3, learning_rate=0.03)
    outcome = train(settings, out, loss_tokens=20)
    assert outcome.acceptance["before"] < 1.2
    assert outcome.acceptance["after"] > 2.5
    floats = gguf_files.of_model(original).quantise(TYPES).dequantised().write(tmp_path / "floats.gguf")
    expected = train(replace(settings, model=str(floats)), tmp_path / "floats", loss_tokens=20)
    assert outcome.state.metrics[1]["loss"] == pytest.approx(expected.state.metrics[1]["loss"], rel=0.02)
    messages = outcome.held_out[0].messages
    reply = LLM(path, out, strategy="chain").chat(messages, SamplingParams(20))
    assert reply.stats.acceptance_length > 2

    limit_candidates(out)
    status, printed, errors = export("--draft", out)
    assert status == 0
    assert_codebooks_come_from(table, out, tmp_path / "exported")
    server = shlex.split(printed.splitlines()[-1])
    assert printed.count("\n") == 2
    reply = LLM(path, tmp_path / "exported/drafter.gguf", strategy="chain").chat(messages, SamplingParams(20))
    assert reply.stats.acceptance_length > 2
    assert server[:3] == ["llama-server", "-m", str(path)]
    assert errors.count("target in GGUF format (give --model") == 3


@pytest.mark.parametrize(("name", "quantised_tables"), [("awq", False), ("mlx4", True)])
def test_a_drafter_learns_from_quantised_safetensors_and_is_exported_for_them(
    original, settings, tmp_path, export, name, quantised_tables
):
    scheme = SCHEMES[name]
    floats = shutil.copytree(original, tmp_path / "floats")
    model = quantise_folder(
        floats,
        tmp_path / "model",
        scheme.config,
        lambda layer: (quantised_tables or "layers" in layer) and scheme.quantise,
    )
    out = tmp_path / "out"
    outcome = train(replace(settings, model=str(model), tokens=240, reuse=3, learning_rate=0.03), out, loss_tokens=20)
    assert outcome.acceptance["after"] > 2.5

    limit_candidates(out)
    status, printed, _ = export("--draft", out)
    assert status == 0
    table = load_file(floats / "model.safetensors")["model.embed_tokens.weight"]
    assert_codebooks_come_from(table, out, tmp_path / "exported")
    assert ("vllm serve" in printed) == (name == "awq")
    assert "# target.gguf stands for" in printed


def test_a_gguf_that_llama_cpp_cannot_draft_for_is_exported_for_its_original(quantised, compact, export, monkeypatch):
    monkeypatch.setattr("dflash2.train.export.engines.can_widen", lambda config: False)
    status, printed, _ = export("--model", quantised[0], "--draft", compact, "--context", "99")
    assert (status, "vllm serve ORIGINAL_MODEL --max-model-len 99" in printed) == (0, True)


def test_a_gguf_on_the_hub_is_named_without_this_machines_paths(quantised, compact, tmp_path, export, monkeypatch):
    path = quantised[0]
    listing = SimpleNamespace(siblings=[SimpleNamespace(rfilename=path.name, size=1)])
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: listing)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: path.parent)
    status, printed, _ = export("--model", "me/model-GGUF:Q4_0", "--draft", compact)
    card = (tmp_path / "exported" / "README.md").read_text()
    assert status == 0
    assert f"llama-server -m {path}" in printed
    assert "# target.gguf stands for" in card
    assert str(path.parent) not in card


def test_a_gguf_drafter_can_be_trained_further_and_is_not_exported(original, quantised, settings, tmp_path, export):
    source = tiny.save_drafter(tmp_path / "source", DRAFTER)
    contents = gguf_files.of_drafter(source, original).quantise(["Q8_0"])
    drafter = contents.write(tmp_path / "drafter.gguf")
    train(replace(settings, model=str(quantised[0]), init=str(drafter), tokens=0), tmp_path / "out")
    expected = torch.from_numpy(contents.dequantised().tensors["fc.weight"]).bfloat16()
    assert torch.equal(load_file(tmp_path / "out" / "model.safetensors")["fc.weight"], expected)

    status, _, errors = export("--model", original, "--draft", drafter)
    assert status == 1
    assert "is a GGUF or is quantised" in errors


def test_what_cannot_work_from_a_gguf_is_refused_with_the_fix(quantised, compact, tmp_path, export):
    status, _, errors = export("--model", quantised[0], "--draft", compact, "--engine", "vllm")
    assert status == 1
    assert "GGUF" in errors
    assert "ive --model the unquantised" in errors
    assert not (tmp_path / "exported").exists()


def test_an_unknown_quantiser_is_no_obstacle_while_the_embedding_table_is_in_floats(
    original, compact, tmp_path, export
):
    model = shutil.copytree(original, tmp_path / "model")
    tiny.edit_json(model / "config.json", quantization_config={"quant_method": "unheard-of"})
    name = "model.embed_tokens.weight"
    table = load_file(model / "model.safetensors")[name]
    status, printed, _ = export("--model", model, "--draft", compact)
    assert status == 0
    assert "vllm serve" in printed
    assert "# target.gguf stands for" in printed
    assert_codebooks_come_from(table, compact, tmp_path / "exported")

    tiny.edit_tensors(model / "model.safetensors", lambda tensors: tensors.update({name: table.to(torch.int8)}))
    status, _, errors = export("--model", model, "--draft", compact, "--out", tmp_path / "again")
    assert status == 1
    assert "Give --model the unquantised model" in errors
