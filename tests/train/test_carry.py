"""Drafters that are carried over to a model of another width and depth."""

import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import torch
import transformers
from helpers import tiny
from helpers.published import DRAFTERS
from helpers.training import command, stop_at, train, weights
from safetensors.torch import load_file, save_file

from dflash2 import LLM, DFlash2Error, SamplingParams
from dflash2.cli import main
from dflash2.config.training import DrafterSizes, TrainSettings
from dflash2.loader import model_files as loader
from dflash2.loader.published import drafter_of_relative
from dflash2.train.carry import Carry

ROOT = Path(__file__).parents[2]
RECORDINGS = ROOT / "tests" / "compat" / "21d8ff3"  # with a tiny model and its trained drafter
OLD = RECORDINGS / "dense"
DRAFTER = RECORDINGS / "dense-drafter"
PROMPTS = [[{"role": "user", "content": text}] for text in ("Hi", "Why so?", "Count to 9")]


@pytest.fixture(scope="module")
def relative(tmp_path_factory):
    """The old model's function in another form: twice as wide, rotated, a layer deeper, with spare tokens."""
    folder = shutil.copytree(OLD, tmp_path_factory.mktemp("relative") / "model")
    config = json.loads((folder / "config.json").read_text())
    old = {name: each.float() for name, each in load_file(folder / "model.safetensors").items()}
    hidden = config["hidden_size"]
    depth = config["num_hidden_layers"]
    torch.manual_seed(0)
    basis = torch.linalg.qr(torch.randn(2 * hidden, hidden))[0]
    norms = {"lm_head": "model.norm", "self_attn": "input_layernorm", "mlp": "post_attention_layernorm"}
    new = {}
    for name, value in old.items():
        if name.endswith(("layernorm.weight", "model.norm.weight")):
            value = torch.ones(2 * hidden)
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            value = basis @ value * 2**0.5
        elif "embed_tokens" in name:
            value = value @ basis.T * 2**0.5
        elif value.ndim == 2:
            part = next(part for part in norms if part in name)
            value = value * old[f"{name.partition(part)[0]}{norms[part]}.weight"] @ basis.T / 2**0.5
        new[name] = torch.nn.functional.pad(value, (0, 0, 0, 60)) if len(value) == config["vocab_size"] else value
    new |= {name.replace(".0.", f".{depth}."): torch.zeros_like(new[name]) for name in old if ".0." in name}
    save_file({name: each.contiguous() for name, each in new.items()}, folder / "model.safetensors", {"format": "pt"})
    sizes = {"hidden_size": 2 * hidden, "num_hidden_layers": depth + 1, "vocab_size": config["vocab_size"] + 60}
    tiny.edit_json(folder / "config.json", **sizes, layer_types=None, dtype="float32")
    return folder


@pytest.fixture(scope="module")
def carrying(relative):
    data = (str(RECORDINGS / "prompts.jsonl"),)
    return TrainSettings(str(relative), data, tokens=400, init=str(DRAFTER), init_model=str(OLD), reply_tokens=32)


@pytest.fixture(scope="module")
def carried(carrying, tmp_path_factory):
    """It was made from a copy of the old model, which is gone."""
    folder = tmp_path_factory.mktemp("carried")
    old = shutil.copytree(OLD, folder / "old")
    outcome = train(replace(carrying, init_model=str(old)), folder / "out")
    shutil.rmtree(old)
    return folder / "out", outcome


def acceptance(model, draft, **options):
    params = SamplingParams(32)
    replies = LLM(model, draft, device="cpu", **{"strategy": "chain"} | options).batch(PROMPTS, params)
    plain = LLM(model, strategy="plain", device="cpu").batch(PROMPTS, params)
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in plain]
    return fmean(reply.stats.acceptance_length for reply in replies)


def test_the_fit_alone_keeps_the_acceptance_and_needs_no_old_model_later(relative, carried):
    folder, outcome = carried
    original = acceptance(OLD, DRAFTER)
    assert outcome.acceptance["before"] > 0.85 * original > 1.5
    assert acceptance(relative, folder) > 0.85 * original
    assert acceptance(relative, folder, strategy="tree", width=8) > 0.85 * original
    assert acceptance(relative, folder, backend="transformers") > 0.85 * original
    assert json.loads((folder / "config.json").read_text())["dflash2"]["format_version"] == 2


def test_it_can_be_bundled_trained_on_and_carried_back(relative, carrying, carried, tmp_path):
    runpy.run_path(ROOT / "scripts" / "bundle_drafter.py")["bundle"](carried[0], tmp_path / "int8")
    sizes = [(each / "compact.safetensors").stat().st_size for each in (tmp_path / "int8", carried[0])]
    assert sizes[0] < 0.7 * sizes[1]
    settings = replace(carrying, init=str(tmp_path / "int8"), init_model=None, tokens=0)
    assert Carry.of(settings) is None
    after = carried[1].acceptance["after"]
    assert train(settings, tmp_path / "on").acceptance["after"] == pytest.approx(after, rel=0.05)
    assert train(replace(settings, model=str(OLD), tokens=400), tmp_path / "back").acceptance["before"] > 0.85 * after


def test_a_restart_changes_nothing_and_does_not_fit_again(carrying, carried, tmp_path, monkeypatch):
    stop_at(3, carrying, tmp_path)
    monkeypatch.delattr(Carry, "fit")
    train(carrying, tmp_path)
    torch.testing.assert_close(weights(tmp_path), weights(carried[0]), rtol=0, atol=0)


@pytest.mark.parametrize("second", [True, False], ids=["stored codebooks", "dflash"])
def test_the_authors_layout_is_carried_over_too(saved, carrying, tmp_path, second):
    drafter = tiny.save_drafter(tmp_path / "published", tiny.drafter_config(second=second))
    settings = replace(carrying, init=str(drafter), init_model=None, tokens=30, shape=DrafterSizes(taps=(1,)))
    with pytest.raises(DFlash2Error, match=r"does not name its target.*--init-model"):
        train(settings, tmp_path / "out")
    outcome = train(replace(settings, init_model=str(saved("llama")[1])), tmp_path / "out")
    assert outcome.state.step > 0 == outcome.state.bad_steps
    assert outcome.config.taps == (1,)


def test_another_tokenizer_is_refused(relative, carrying, tmp_path):
    tiny.save_tokenizer(shutil.copytree(relative, tmp_path / "other"), reverse=True)
    with pytest.raises(DFlash2Error, match="tokenizer differs"):
        Carry.of(replace(carrying, model=str(tmp_path / "other")))


def test_auto_takes_the_bundled_drafter_and_notes_point_to_it(carrying, tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.setattr(loader, "BUNDLED", shutil.copytree(DRAFTER, tmp_path / "bundled" / "one"))
    monkeypatch.chdir(RECORDINGS)  # the drafter names its target by a relative path
    LLM(carrying.model)
    train(replace(carrying, init=None, init_model=None, tokens=0), tmp_path / "new")
    assert sum("--init auto" in message for message in caplog.messages) == 2
    assert main(command(carrying, tmp_path / "out", "--init=auto", "--tokens=0", "--reply-tokens=8")) == 0
    assert "Carrying the drafter over from dense" in capsys.readouterr().err


def test_a_relative_is_chosen_by_vocabulary_and_width():
    assert drafter_of_relative(151_936, 1024) == DRAFTERS["Qwen/Qwen3-4B"]
    assert drafter_of_relative(151_936, 5120) == DRAFTERS["Qwen/Qwen3-8B"]
    assert drafter_of_relative(32_000, 4096) is None


def test_it_is_exported_for_vllm_with_tables_of_its_own(relative, carried, tmp_path, capsys):
    arguments = ["export", "--draft", str(carried[0]), "--out", str(tmp_path / "out")]
    assert main([*arguments, "--engine", "sglang"]) == 1
    assert (
        "SGLang cannot run this drafter: it is not known to take one that was carried over" in capsys.readouterr().err
    )
    assert main(arguments) == 0
    assert capsys.readouterr().out.count("#") == 1

    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["target_hidden_size"] == 2 * config["hidden_size"]
    exported = {name: each.float() for name, each in load_file(tmp_path / "out/model.safetensors").items()}
    stored = {name: each.float() for name, each in load_file(carried[0] / "compact.safetensors").items()}
    model = transformers.AutoModelForCausalLM.from_pretrained(relative).requires_grad_(False)
    expected = {
        "embed_tokens.weight": model.model.embed_tokens.weight @ stored["embedding_projection.weight"].T,
        "lm_head.weight": model.lm_head.weight @ stored["head_projection.weight"],
    }
    torch.testing.assert_close({name: exported[name] for name in expected}, expected, rtol=0.01, atol=0.01)
    assert not [name for name in exported if name.endswith(("head_projection.weight", "embedding_projection.weight"))]
