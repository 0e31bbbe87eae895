"""An export says the same thing to every engine, or is refused."""

import json
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path
from unittest.mock import Mock

import gguf
import pytest
import torch
import transformers
import yaml
from helpers import authors, tiny
from helpers.drafting import VARIANTS, WINDOW, YARN, authors_block, block_proposer, primed
from helpers.training import disk_full, serve_from_hub, signal_handler
from safetensors import SafetensorError
from safetensors.torch import load_file

from dflash2 import LLM, SamplingParams
from dflash2.cli import main
from dflash2.config.options import DEFAULT_MODEL
from dflash2.loader import model_files as loader
from dflash2.loader.checkpoint import open_checkpoint
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.train.export import layout
from dflash2.train.export.engines import ENGINES
from dflash2.train.export.layout import Exporter
from dflash2.weights.hub import locate

FEW = {"selector_top_k": 4}  # llama.cpp needs a hidden size of k * (k + 1)
SLIDING = {"layer_types": ["sliding_attention"] * 2, **WINDOW}
LLAMA3 = tiny.BUILTIN_FAMILIES["llama3"][1]


@pytest.fixture
def export(saved, tmp_path, capsys):
    """Runs the command on a drafter's folder or config, and gives its status, output and errors."""

    def export(drafter, *more, family="llama"):
        folder = tiny.save_drafter(tmp_path / "source", drafter) if isinstance(drafter, dict) else drafter
        model = ["--model", saved(family)[1]] if family else []
        capsys.readouterr()
        status = main(list(map(str, ["export", *model, "--draft", folder, "--out", tmp_path / "out", *more])))
        return status, *capsys.readouterr()

    return export


def trained_for(drafter, model, **more):
    checkpoint = open_checkpoint(model)
    target = {
        "name": str(model),
        "tokenizer": checkpoint.tokenizer().fingerprint(),
        "weights": checkpoint.fingerprint(),
    }
    ours = json.loads((drafter / "config.json").read_text()).get("dflash2", {})
    tiny.edit_json(drafter / "config.json", dflash2=ours | {"target": target | more})
    return drafter


def as_read_by(engine, folder):
    """Each engine's reading of a config, with its own places for keys and its own defaults."""
    stored = json.loads((folder / "config.json").read_text())
    config = transformers.Qwen3Config(**stored)
    own = stored["dflash_config"]
    sliding = [kind == "sliding_attention" for kind in config.layer_types]
    causal = stored.get("is_causal", False if engine == "llama.cpp" else None)
    return {
        "taps": sorted(own["target_layer_ids"]) if engine != "llama.cpp" else own["target_layer_ids"],
        "mask": own["mask_token_id"],
        "block": own["block_size"],
        "selector": [own[key] for key in ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")],
        "windows": [config.sliding_window if each else None for each in sliding],
        "causal": [each if causal is None else causal for each in sliding],
        "theta": stored.get("rope_parameters", {}).get("rope_theta", 1e6 if engine == "vllm" else 1e4),
    }


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llama.cpp"])
def test_each_engine_reads_back_what_the_drafter_left_to_defaults_or_said_elsewhere(export, tmp_path, engine):
    config = tiny.drafter_config(own=FEW | {"target_layer_ids": [2, 0]}, rope_parameters=None, **SLIDING)
    assert export(config | config.pop("dflash_config"), "--engine", engine)[0] == 0
    assert as_read_by(engine, tmp_path / "out") == {
        "taps": [0, 2],
        "mask": 259,
        "block": 5,
        "selector": [2, 8, 12, 4],
        "windows": [4, 4],
        "causal": [True, True],
        "theta": 1e4,
    }


@pytest.mark.parametrize(
    "config",
    [
        *(VARIANTS[name] for name in ("dflash", "bidirectional-window", "causal-window-then-full", "scaled")),
        tiny.drafter_config(own={"target_layer_ids": [2, 0, 1]}, rope_parameters=YARN, attention_bias=True),
        tiny.drafter_config(rope_parameters=YARN | {"mscale": 2.0, "mscale_all_dim": 1.0}),
        tiny.drafter_config(**LLAMA3),
        tiny.drafter_config(num_attention_heads=9, num_key_value_heads=3, intermediate_size=66, attention_bias=True),
    ],
)
def test_the_authors_package_proposes_from_the_export_what_we_do_from_the_source(
    export, saved, target, tmp_path, config
):
    source = tiny.save_drafter(tmp_path / "source", config)
    if config["architectures"] == ["DFlash2DraftModel"]:
        tiny.make_compact(source)
    assert export(source)[0] == 0
    theirs = authors.load(tmp_path / "out")
    proposer = block_proposer(source, target)
    assert set(load_file(tmp_path / "out" / "model.safetensors")) == {
        name.removesuffix(".weight") if "codebook" in name else name for name in theirs.state_dict()
    }
    for text in torch.randint(tiny.VOCAB, (3, 20)).tolist():
        (draft,) = proposer.propose([primed(target, proposer, text)])
        assert draft.tokens == authors_block(theirs, saved("llama")[0], text)[1].tolist()


def test_the_commands_count_drafts_as_each_engine_does(export, saved, tmp_path):
    out = tmp_path / "it's $(here)"
    status, printed, _ = export(tiny.drafter_config(own=FEW | {"block_size": 8}), "--out", out)
    commands = [line for line in printed.splitlines() if line and not line.startswith("#")]
    vllm, sglang, _, llama_cpp, tensorrt_llm = map(shlex.split, commands)
    assert (status, vllm[:3]) == (0, ["vllm", "serve", str(saved("llama")[1])])
    assert json.loads(vllm[-1]) == {"method": "dflash", "model": str(out), "num_speculative_tokens": 7}
    assert sglang[-4:] == ["--speculative-draft-model-path", str(out), "--speculative-num-draft-tokens", "8"]
    assert llama_cpp[4:9] == [str(out / "drafter.gguf"), "--spec-type", "draft-dflash2", "--spec-draft-n-max", "7"]
    assert tensorrt_llm == ["trtllm-serve", str(saved("llama")[1]), "--config", str(out / "tensorrt-llm.yaml")]
    assert all(f"\n    {command}\n" in (out / "README.md").read_text() for command in commands)


def test_settings_files_name_the_export_from_any_working_directory(export, saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out = Path('a: #b "c" \\ \N{ROCKET}')
    config = tiny.drafter_config(own={"block_size": 8}, is_causal=False, **SLIDING)
    status, printed, _ = export(config, "--out", out, "--engine", "tensorrt-llm", "omlx", family="qwen3.5")
    tensorrt_llm, omlx = (shlex.split(line) for line in printed.splitlines() if line and not line.startswith("#"))
    assert status == 0
    assert yaml.safe_load(Path(tensorrt_llm[-1]).read_bytes()) == {
        "max_batch_size": 8,
        "max_seq_len": saved("qwen3.5")[0].config.get_text_config().max_position_embeddings,
        "speculative_config": {
            "decoding_type": "DFlash",
            "speculative_model": str(tmp_path / out),
            "max_draft_len": 7,
            "attention_backend": "VANILLA",
        },
    }
    assert json.loads(Path(omlx[-1].removeprefix("@")).read_bytes()) == {
        "dflash_enabled": True,
        "dflash_draft_model": str(tmp_path / out),
        "dflash_block_size": 8,
        "mtp_enabled": False,
        "vlm_mtp_enabled": False,
    }
    assert all(word in " ".join(omlx) and f"# {word} stands for" in printed for word in ("MODEL_ID", "API_KEY"))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "mlp", "engine", "gpus"),
    [
        (20, 5, 64, "vllm", None),
        (6, 3, 64, "sglang", "2, 4 or 8"),
        (4, 2, 64, "tensorrt-llm", "8"),
        (8, 8, 66, "vllm", None),
        (8, 2, 64, "vllm", None),
        (6, 3, 64, "llama.cpp", None),
    ],
)
def test_sizes_that_do_not_divide_over_gpus_get_a_warning(export, tmp_path, heads, kv_heads, mlp, engine, gpus):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "intermediate_size": mlp}
    status, _, errors = export(tiny.drafter_config(own=FEW, **sizes), "--engine", engine)
    assert status == 0
    for text in (errors, (tmp_path / "out" / "README.md").read_text()):
        assert re.findall("tensor parallelism over (.*) GPUs", text) == ([gpus] if gpus else [])


def test_a_carried_drafter_that_is_bundled_is_exported_for_engines_that_take_its_tables(
    export, saved, tmp_path, monkeypatch
):
    model, folder = saved("qwen3")
    config = tiny.drafter_config(own=FEW, hidden_size=32, dflash2={"target_hidden_size": tiny.HIDDEN})
    source = tiny.save_drafter(tmp_path / "source", config)
    stored = {name: each.float() for name, each in load_file(source / "model.safetensors").items()}
    trained_for(shutil.copytree(source, tmp_path / "bundled" / "carried"), folder)
    first = tiny.save_drafter(tmp_path / "bundled" / "another", tiny.drafter_config(num_target_layers=9))
    monkeypatch.setattr(loader, "BUNDLED", first)

    for name in ("sglang", "tensorrt-llm", "omlx"):
        status, _, errors = export("bundled", "--engine", name, family="qwen3")
        assert (status, "Run it with dflash2 or vLLM or llama.cpp." in errors) == (1, True)
        assert f"{ENGINES[name].title} cannot run this drafter: it would ignore the embeddings" in errors
        assert "train --portable" in errors
    status, printed, _ = export("bundled", family="qwen3")
    assert (status, re.findall(r"# (\S*)\n", printed)) == (0, ["vLLM", "llama.cpp"])
    head = load_file(tmp_path / "out" / "model.safetensors")["lm_head.weight"]
    expected = model.lm_head.weight @ stored["head_projection.weight"]
    torch.testing.assert_close(head.float(), expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize(
    ("engine", "named", "config", "family"),
    [
        ("vllm", "target_layer_ids", tiny.drafter_config(own={"target_layer_ids": [0, 3]}), "llama"),
        ("vllm", "input_embedding_scale", tiny.drafter_config(second=False, own={"input_embedding_scale": 2}), "llama"),
        ("sglang", "input_embedding_scale", VARIANTS["scaled"], "llama"),
        ("sglang", "qwen2", tiny.drafter_config(), "qwen2"),
        ("sglang", "attention_factor", tiny.drafter_config(rope_parameters=YARN | {"attention_factor": 2}), "llama"),
        ("llama.cpp", "selector_top_k", tiny.drafter_config(), "llama"),
        ("llama.cpp", "is_causal", VARIANTS["causal-window-then-full"], "llama"),
        ("llama.cpp", "attention_bias", tiny.drafter_config(own=FEW, attention_bias=True), "llama"),
        ("llama.cpp", "rope_type", tiny.drafter_config(own=FEW, **LLAMA3), "llama"),
        ("llama.cpp", "no hidden states", tiny.drafter_config(), "smollm3"),
        ("tensorrt-llm", "qwen2", tiny.drafter_config(), "qwen2"),
        ("tensorrt-llm", "muse_glimmer", tiny.drafter_config(), "muse"),
        ("tensorrt-llm", "input_embedding_scale", VARIANTS["scaled"], "llama"),
        ("tensorrt-llm", "output_multiplier", tiny.drafter_config(own={"output_multiplier": 0.5}), "llama"),
        ("tensorrt-llm", "softcapping", tiny.drafter_config(own={"final_logit_softcapping": 20.0}), "llama"),
        ("tensorrt-llm", "selector_top_k", tiny.drafter_config(own={"selector_top_k": 1}), "llama"),
        ("tensorrt-llm", "is_causal", tiny.drafter_config(second=False, is_causal=False, **SLIDING), "llama"),
        ("tensorrt-llm", "rope_type", tiny.drafter_config(**LLAMA3), "llama"),
        ("omlx", "`model_type` is llama", tiny.drafter_config(), "llama"),
        ("omlx", "truncate", tiny.drafter_config(rope_parameters=YARN | {"truncate": False}), "qwen3"),
        ("omlx", "attention_bias", tiny.drafter_config(attention_bias=True), "qwen3.5"),
        ("omlx", "is_causal", tiny.drafter_config(is_causal=True), "qwen3.5"),
        ("omlx", "embedding_scale", tiny.drafter_config(second=False, own={"input_embedding_scale": 2}), "qwen3.5"),
    ],
)
def test_what_the_chosen_engine_lacks_is_refused_by_name(export, tmp_path, engine, named, config, family):
    status, printed, errors = export(config, "--engine", engine, family=family)
    assert (status, printed, named in errors) == (1, "", True)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_without_a_choice_an_engine_that_cannot_run_it_gets_a_note_and_no_command(export, tmp_path):
    status, printed, errors = export(tiny.drafter_config())
    card = (tmp_path / "out" / "README.md").read_text()
    assert (status, "vllm serve" in printed, "llama-server" in printed + card) == (0, True, False)
    assert all("llama.cpp cannot run this drafter: a `selector_top_k` of 16" in text for text in (errors, card))


def test_a_drafter_that_no_engine_can_run_is_refused(export):
    status, _, errors = export(tiny.drafter_config(own={"target_layer_ids": [3]}))
    assert (status, errors.count("the last layer, 3")) == (1, 4)


@pytest.mark.parametrize("family", ["qwen3.5", "muse"])
def test_a_drafter_of_ours_names_its_target_and_still_runs_here(export, saved, drafter_folder, tmp_path, family):
    folder = saved(family)[1]
    trained_for(tiny.make_compact(drafter_folder), folder)
    (drafter_folder / "README.md").write_text("Trained on my prompts.")
    (tmp_path / "out").mkdir()
    assert export(drafter_folder, family=None)[0] == 0
    assert (tmp_path / "out" / "SOURCE.md").read_text() == "Trained on my prompts."
    expected = tiny.expand(drafter_folder, saved(family)[0].get_input_embeddings().weight, tmp_path / "expanded")
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (tmp_path / "out", expected)))
    assert LLM(folder, tmp_path / "out", strategy="chain").generate("Hi", SamplingParams(4)).stats.passes


def test_a_target_that_is_not_known_is_asked_for(export, saved, drafter_folder):
    assert "does not name its target. Pass that as --model" in export(drafter_folder, family=None)[2]
    assert "is not a drafter" in export(saved("llama")[1], family=None)[2]
    tiny.edit_json(drafter_folder / "config.json", dflash2={"target": {"name": "./moved/model"}})
    assert "names ./moved/model as its target; --model" in export(drafter_folder, family=None)[2]


def test_the_first_card_and_its_pictures_outlast_two_exports(export, drafter_folder, tmp_path):
    files = {"README.md": "![Loss](curve.png)", "curve.png": "shown", "other.png": "not shown"}
    for name, text in files.items():
        (drafter_folder / name).write_text(text)
    assert export(drafter_folder)[0] == export(tmp_path / "out", "--out", tmp_path / "again")[0] == 0
    assert (tmp_path / "again" / "SOURCE.md").read_text() == files["README.md"]
    assert [path.name for path in (tmp_path / "again").glob("*.png")] == ["curve.png"]


def test_a_tilde_that_the_shell_left_means_the_home_folder(export, model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(model_folder)
    (tmp_path / "convert_hf_to_gguf.py").write_text("import sys; open(sys.argv[-1], 'w')")
    status, printed, _ = export(tiny.drafter_config(own=FEW), "--model=~/model", "--out=~/new", "--llama-cpp=~")
    assert (status, "~" in printed, (tmp_path / "new" / "drafter.gguf").exists()) == (0, False, True)


@pytest.mark.parametrize("name", ["x" * 300, "drafter/config.json/out"])
def test_an_out_that_cannot_be_made_is_an_error(export, drafter_folder, tmp_path, name):
    assert "cannot be written" in export(drafter_folder, "--out", tmp_path / name)[2]


def test_an_out_may_link_to_an_empty_folder(export, drafter_folder, tmp_path):
    (tmp_path / "out").symlink_to(tmp_path / "disk")
    assert "exists already" in export(drafter_folder)[2]
    (tmp_path / "disk").mkdir()
    assert (export(drafter_folder)[0], (tmp_path / "disk" / "config.json").exists()) == (0, True)


def test_nothing_is_overwritten(export, drafter_folder):
    before = {path: path.read_bytes() for path in drafter_folder.iterdir()}
    for out in (drafter_folder, drafter_folder / "config.json"):
        status, _, errors = export(drafter_folder, "--out", out)
        assert (status, "exists already" in errors) == (1, True)
    assert before == {path: path.read_bytes() for path in drafter_folder.iterdir()}


@pytest.mark.parametrize("name", ["fc.weight", "candidate_selector.successor_codebook"])
def test_the_read_back_catches_a_wrong_tensor(export, drafter_folder, tmp_path, monkeypatch, name):
    right = Exporter.tensors.func
    monkeypatch.setattr(Exporter, "tensors", property(lambda self: right(self) | {name: right(self)[name].flip(1)}))
    status, _, errors = export(tiny.make_compact(drafter_folder))
    assert (status, "does not compute what the drafter does" in errors, (tmp_path / "out").exists()) == (1, True, False)


def test_a_llama_cpp_tree_is_named_in_the_command_that_converts_the_target(export, tmp_path):
    config = tiny.drafter_config(own=FEW)
    converter = tmp_path / "convert_hf_to_gguf.py"
    assert "has no convert_hf_to_gguf.py" in export(config, "--llama-cpp", tmp_path)[2]
    converter.touch()
    status, printed, _ = export(config, "--llama-cpp", converter)
    assert (status, shlex.join([sys.executable, str(converter)]) in printed) == (0, True)
    assert "# LLAMA_CPP stands for" in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize("more", [{}, {"rope_parameters": YARN}, SLIDING | {"is_causal": False}])
def test_the_gguf_holds_the_drafter_with_its_settings(export, saved, tmp_path, more):
    assert export(tiny.drafter_config(own=FEW | {"output_multiplier": 0.5}, **more), "--engine", "llama.cpp")[0] == 0
    target = open_checkpoint(saved("llama")[1]).config
    source, written = (DrafterFiles(tmp_path / name, target) for name in ("source", "out/drafter.gguf"))
    for each in ("head", "convolution", "block_size", "mask_token", "taps"):
        assert getattr(written.config, each) == getattr(source.config, each)
    assert written.config.backbone.attention_layers == source.config.backbone.attention_layers
    for name in load_file(tmp_path / "source/model.safetensors"):
        torch.testing.assert_close(
            written.read_floats(name).float(), source.read_floats(name).float(), rtol=0, atol=0.01
        )
    assert gguf.GGMLQuantizationType.Q8_0 in {each.tensor_type for each in gguf.GGUFReader(written.path).tensors}


@pytest.mark.parametrize(("stored", "given"), [("v2", []), ("v1", ["--revision", "v2"])])
def test_the_revision_is_fetched_and_is_in_every_command(export, model_folder, tmp_path, monkeypatch, stored, given):
    serve_from_hub(monkeypatch, model_folder, "v2")
    drafter = tiny.make_compact(tiny.save_drafter(tmp_path / "source", tiny.drafter_config(own=FEW)))
    assert export(trained_for(drafter, model_folder, name="me/model", revision=stored), *given, family=None)[0] == 0
    card = (tmp_path / "out" / "README.md").read_text()
    assert all(f"{start} me/model --revision v2" in card for start in ("vllm serve", "--model-path", "hf download"))
    assert "trtllm-serve me/model --hf_revision v2" in card


@pytest.mark.parametrize("effort", ["none", "high"])
def test_the_card_says_when_thinking_was_off(export, saved, drafter_folder, tmp_path, effort):
    assert export(trained_for(drafter_folder, saved("llama")[1], reasoning_effort=effort))[0] == 0
    assert ("thinking off" in (tmp_path / "out" / "README.md").read_text()) == (effort == "none")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["dflash2"]["target"]["reasoning_effort"] == effort


def test_escape_codes_in_a_drafters_config_are_printed_as_text(export, model_folder, drafter_folder, tmp_path):
    model = model_folder.rename(tmp_path / "\x1b[2J")
    status, *printed = export(trained_for(drafter_folder, model), "--out", tmp_path / "\x1b[2Jout", family=None)
    assert status == 0
    assert all("\x1b" not in text and "\\x1b[2J" in text for text in printed)


@pytest.mark.parametrize("stage", ["config", "weights", "source card", "gguf"])
def test_a_full_disk_gives_one_message_and_leaves_nothing(export, tmp_path, monkeypatch, stage):
    drafter = tiny.save_drafter(tmp_path / "source", tiny.drafter_config(own=FEW))
    (drafter / "README.md").touch()
    if stage == "config":
        monkeypatch.setattr(Path, "write_text", disk_full)
    elif stage == "weights":
        monkeypatch.setattr(layout, "save_file", Mock(side_effect=SafetensorError("I/O error: No space left")))
    elif stage == "source card":
        monkeypatch.setattr(shutil, "copyfile", disk_full)
    else:
        monkeypatch.setattr(gguf.GGUFWriter, "write_tensors_to_file", disk_full)
    status, _, errors = export(drafter)
    (message,) = errors.splitlines()
    assert (status, "No space left" in message, "Free some disk space" in message) == (1, True, True)
    assert list(tmp_path.iterdir()) == [drafter]


def test_sigterm_removes_the_partial_export_and_a_second_does_not_stop_that(export, tmp_path, monkeypatch):
    remove = shutil.rmtree
    (tmp_path / "out").mkdir()
    with monkeypatch.context() as patch, signal_handler(signal.SIGTERM, lambda *_: None):
        patch.setattr(Exporter, "check", lambda *_: signal.raise_signal(signal.SIGTERM))
        patch.setattr(shutil, "rmtree", lambda *a, **k: (signal.raise_signal(signal.SIGTERM), remove(*a, **k)))
        with pytest.raises(SystemExit, match="143"):
            export(tiny.drafter_config())
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.real
def test_the_bundled_drafter_is_accepted_as_often_in_the_authors_package(tmp_path):
    assert main(["export", "--out", str(tmp_path), "--engine", "vllm", "sglang", "llama.cpp"]) == 0
    llm = LLM(strategy="chain")
    messages = [{"role": "user", "content": "Write a Python function that checks if a number is prime."}]
    prompt = llm.tokenizer.encode(llm.tokenizer.render(messages), add_special_tokens=False)
    ours = llm.generate(prompt, SamplingParams(40))
    model = transformers.AutoModelForCausalLM.from_pretrained(locate(DEFAULT_MODEL), dtype=torch.float32)
    tokens, lengths = authors.decode(authors.load(tmp_path), model, prompt, 40)
    assert tokens == ours.token_ids
    assert ours.stats.acceptance_length > 1.3
    assert len(lengths) == pytest.approx(ours.stats.passes, rel=0.1)
