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
from helpers import authors, tiny
from helpers.published import DRAFTERS
from helpers.training import save_relative, stop_at, train, weights, with_another_tokenizer
from safetensors.torch import load_file

from dflash2 import LLM, DFlash2Error, SamplingParams
from dflash2.backends.eager.ops import EagerOps
from dflash2.cli import main
from dflash2.config.training import DrafterSizes, Recipe, TrainSettings
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.loader.drafter_layouts import with_settings
from dflash2.loader.ngram_file import read_ngrams
from dflash2.loader.published import drafter_of_relative
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.speculation.drafter.network import Drafter
from dflash2.train.carry.fit import Carry
from dflash2.train.export.padding import pad, widened
from dflash2.train.offline.process_group import ProcessGroup

ROOT = Path(__file__).parents[2]
RECORDINGS = ROOT / "tests" / "compat" / "21d8ff3"  # with a tiny model and its trained drafter
OLD = RECORDINGS / "dense"
DRAFTER = RECORDINGS / "dense-drafter"
PROMPTS = [[{"role": "user", "content": text}] for text in ("Hi", "Why so?", "Count to 9")]


@pytest.fixture(scope="module")
def relative(tmp_path_factory):
    return save_relative(tmp_path_factory.mktemp("relative") / "model")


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
    runpy.run_path(ROOT / "scripts" / "bundle_shared.py")["bundle"]({str(relative): carried[0]}, tmp_path / "int8")
    sizes = [
        sum(path.stat().st_size for path in each.glob(names))
        for each, names in ((tmp_path, "int8/**/*.safetensors"), (carried[0], "*.safetensors"))
    ]
    assert sizes[0] < 0.7 * sizes[1]
    settings = replace(carrying, init=str(tmp_path / "int8" / "model"), init_model=None, tokens=0)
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


def test_a_relative_is_chosen_by_vocabulary_and_width():
    assert drafter_of_relative(151_936, 1024) is None
    assert drafter_of_relative(151_936, 5120) == DRAFTERS["Qwen/Qwen3-8B"]
    assert drafter_of_relative(32_000, 4096) is None


def test_it_is_exported_for_vllm_with_tables_of_its_own(relative, carried, tmp_path, capsys):
    arguments = ["export", "--draft", str(carried[0]), "--out", str(tmp_path / "out")]
    assert main([*arguments, "--engine", "sglang"]) == 1
    assert "SGLang cannot run this drafter" in capsys.readouterr().err
    assert main(arguments) == 0
    assert "sglang" not in capsys.readouterr().out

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


@pytest.mark.parametrize("backend", ["builtin", "transformers"])
def test_it_crosses_to_another_tokenizer_and_template(relative, carrying, carried, tmp_path, backend):
    model = with_another_tokenizer(relative, tmp_path / "model")
    outcome = train(replace(carrying, model=str(model), init_model=str(OLD), backend=backend), tmp_path / "out")
    original = acceptance(OLD, DRAFTER)
    assert outcome.acceptance["before"] > 0.95 * carried[1].acceptance["before"]  # as good as with one tokenizer
    assert acceptance(model, tmp_path / "out", strategy="tree", width=8) > 0.85 * original


def test_padded_to_its_targets_width_it_computes_the_same(carried):
    files = DrafterFiles(carried[0])
    narrow = Drafter(EagerOps(), files.config, lambda _: None)
    narrow.load(files.read)
    tensors = {name: each for name, each in narrow.named_parameters() if not name.startswith(("embedding_", "head_"))}
    settings, tensors = widened(files.config, tensors)
    config = DrafterConfig.parse(with_settings(files.fields, settings | {"dflash2": None}))
    wide = Drafter(EagerOps(), config, lambda _: None)
    wide.load(tensors.get)
    block, positions = torch.randn(2, 4, config.target_width), torch.arange(4).expand(2, 4)

    def attend(layer, queries, keys, values, sinks):
        return queries * (keys + values).mean((1, 2), keepdim=True)

    padded = wide(pad(narrow.embedded(block), -1, config.target_width), positions, attend)
    expected = pad(narrow(block, positions, attend), -1, config.target_width)
    torch.testing.assert_close(padded, expected, rtol=1e-3, atol=1e-3)


def test_portable_ends_in_the_plain_layout_which_the_authors_package_runs(relative, carrying, tmp_path, capsys):
    out = tmp_path / "out"
    outcome = train(replace(carrying, portable=True), out)
    assert outcome.acceptance["portable"] > 0.85 * outcome.acceptance["after"] > 1.5
    assert acceptance(relative, outcome.drafter) > 1.5
    model = transformers.AutoModelForCausalLM.from_pretrained(relative).requires_grad_(False)
    config = json.loads((out / "config.json").read_text())
    assert (config["hidden_size"], "target_hidden_size" in config) == (model.config.hidden_size, False)
    llm = LLM(relative, out, strategy="chain")
    prompt = llm.tokenizer.encode(llm.tokenizer.render(PROMPTS[0]))
    reply = llm.generate(prompt, SamplingParams(32))
    tokens, passes = authors.decode(authors.load(out), model, prompt, 32)
    assert (tokens, len(passes)) == (reply.token_ids, pytest.approx(reply.stats.passes, abs=1))
    assert len(passes) < len(tokens) / 1.5
    assert main(["export", f"--draft={out}", f"--out={tmp_path / 'exported'}", "--engine", "sglang"]) == 0
    assert "sglang.launch_server" in capsys.readouterr().out
    with pytest.raises(DFlash2Error, match="--portable needs a model that is wider"):
        train(replace(carrying, model=str(OLD), portable=True), tmp_path / "narrow")


def test_the_scripts_train_one_set_of_layers_for_two_models_and_bundle_it_once(relative, carried, tmp_path):
    record, shared, bundle = (
        runpy.run_path(ROOT / "scripts" / f"{name}.py") for name in ("record_replies", "train_shared", "bundle_shared")
    )
    models = {"old": (OLD, DRAFTER), "new": (relative, carried[0])}
    for name, (model, drafter) in models.items():
        settings = TrainSettings(str(model), (str(RECORDINGS / "prompts.jsonl"),), minutes=0.04, reply_tokens=16)
        record["record"](settings, DrafterFiles(drafter).config.taps, 64, tmp_path / name)
    parts = [shared["Part"](*map(str, (*pair, tmp_path / name, 1)), held_out=2) for name, pair in models.items()]
    recipe = Recipe(0.002, step_sequences=2, sequence_anchors=8)
    shared["train"](parts, recipe, 0.02, tmp_path / "run", ProcessGroup("cpu"))
    bundle["bundle"]({str(model): tmp_path / "run" / name for name, (model, _) in models.items()}, tmp_path / "bundle")
    bundle["bundle_ngrams"]({str(model): tmp_path / name for name, (model, _) in models.items()}, tmp_path / "bundle")

    name = "layers.0.mlp.down_proj.weight"
    assert not torch.equal(DrafterFiles(tmp_path / "run/old").read(name), DrafterFiles(DRAFTER).read(name))
    for model, _ in models.values():
        assert name not in load_file(tmp_path / "bundle" / model.name / "compact.safetensors")
        assert acceptance(model, tmp_path / "bundle" / model.name) > 2
        assert read_ngrams(tmp_path / "bundle" / model.name, 1000).shares.any()
