"""Whole training runs on tiny models."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import weakref
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from unittest.mock import Mock

import pytest
import torch
import transformers
from helpers import authors, tiny
from helpers.training import (
    THINKING_TEMPLATE,
    command,
    disk_full,
    serve_from_hub,
    signal_handler,
    stop_at,
    train,
    weights,
)
from safetensors.torch import load_file

from dflash2 import LLM, DFlash2Error, SamplingParams
from dflash2.api.prompt_files.prompts import user_turns
from dflash2.chat.renderer import ChatRenderer
from dflash2.cli import main
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.measure.bench.benchmark import Benchmark
from dflash2.train.loss import Objective
from dflash2.train.offline.card import findings
from dflash2.train.offline.loop import Outcome, Trainer
from dflash2.train.offline.process_group import ProcessGroup
from dflash2.train.offline.rollouts import Rollouts
from dflash2.train.offline.store import RunFolder, State
from dflash2.train.prompts.data import Prompts

FAST_LEARNING = ["--learning-rate", 0.04]
ONE_STEP = ["--tokens", 1, "--reply-tokens", 4, "--layers", 1]


@pytest.fixture
def few_prompts(settings):
    Path(settings.data[0]).write_text("\n".join(f"Prompt {i}" for i in range(5)))
    return settings


@pytest.mark.parametrize("family", ["llama", "phi3"], ids=["builtin", "transformers"])
def test_a_drafter_learns_and_reports_what_decoding_then_measures(predictable, settings, tmp_path, family):
    settings = replace(settings, model=predictable[family], tokens=1200, reuse=3, learning_rate=0.03)
    outcome = train(settings, tmp_path / "out", loss_tokens=20)
    assert outcome.acceptance["before"] < 1.2
    assert outcome.acceptance["after"] > 2.5

    prompts = [each.messages for each in outcome.held_out]
    params = SamplingParams(20)
    replies = LLM(settings.model, tmp_path / "out", strategy="chain").batch(prompts, params)
    assert fmean(r.stats.acceptance_length for r in replies) == pytest.approx(outcome.acceptance["after"], rel=0.05)


def test_the_command_leaves_a_drafter_that_the_authors_package_runs_alike(settings, tmp_path, capsys):
    out = tmp_path / "my drafter"
    assert (
        main(
            command(
                settings, out, "--tokens", 2500, "--reply-tokens", 20, "--reuse", 8, "--block-size", 4, *FAST_LEARNING
            )
        )
        == 0
    )
    printed = capsys.readouterr()
    assert "minutes left" in printed.err
    assert all(words in printed.out for words in ("before", "without selector", "x with strategy auto"))
    assert shlex.split(printed.out.splitlines()[-1])[-4:] == ["--model", settings.model, "--draft", str(out)]

    # No hidden states and no checkpoints are left.
    files = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file() and path.stat().st_size}
    assert files == {"README.md", "compact.safetensors", "config.json", "curve.png", "metrics.jsonl", "run/run.json"}
    metrics = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert metrics[-1]["loss"] < metrics[1]["loss"]

    model = transformers.AutoModelForCausalLM.from_pretrained(settings.model).requires_grad_(False)
    theirs = authors.load(tiny.expand(out, model.get_input_embeddings().weight, tmp_path / "expanded"))
    llm = LLM(settings.model, out, strategy="chain")
    prompt = llm.tokenizer.encode(llm.tokenizer.render([{"role": "user", "content": "New"}]))
    reply = llm.generate(prompt, SamplingParams(20))
    (tokens, passes) = authors.decode(theirs, model, prompt, 20)
    assert (reply.token_ids, reply.stats.passes) == (tokens, len(passes))
    assert len(passes) < 15

    before = (out / "compact.safetensors").read_bytes()
    assert main(command(settings, out)) == 1
    assert "finished run" in capsys.readouterr().err
    assert main(command(settings, tmp_path / "next", "--init", out, "--tokens", 0, "--reply-tokens", 20)) == 0
    assert (out / "compact.safetensors").read_bytes() == before
    assert torch.equal(*(load_file(each / "compact.safetensors")["fc.weight"] for each in (out, tmp_path / "next")))


@pytest.mark.parametrize(("step", "number"), [(10, signal.SIGINT), (12, signal.SIGTERM)])
def test_a_restart_changes_nothing(settings, tmp_path, step, number):
    settings = replace(settings, temperature=0.8)
    whole = train(settings, tmp_path / "whole").state
    stop_at(step, settings, tmp_path / "parts", number)
    parts = train(settings, tmp_path / "parts").state
    assert (parts.step, parts.anchors, parts.written_tokens) == (20, whole.anchors, whole.written_tokens)
    torch.testing.assert_close(weights(tmp_path / "parts"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_a_run_that_is_stopped_at_once_or_learns_nothing_says_so(settings, tmp_path, capsys, monkeypatch):
    arguments = command(settings, tmp_path / "out", "--tokens", 1, "--reply-tokens", 20)
    # A shell starts a background job with SIGINT ignored.
    with monkeypatch.context() as patch, signal_handler(signal.SIGINT, signal.SIG_IGN):
        patch.setattr(Trainer, "_generate_round", lambda _: signal.raise_signal(signal.SIGINT))
        assert main(arguments) == 130
    assert "Stopped before the first step" in capsys.readouterr().err
    assert main(arguments) == 0
    printed = capsys.readouterr()
    assert "too little to help" in printed.out
    assert "Likely causes" not in printed.err


@pytest.mark.parametrize(
    ("before", "after", "advice"), [(3.0, 2.8, "keep that one"), (1.01, 1.0, "too little"), (3.0, 2.999, "3.00 after.")]
)
def test_the_findings_say_when_a_run_made_its_drafter_worse(before, after, advice):
    outcome = Outcome(State(step=1), None, {}, 0, [], {"before": before, "after": after}, 5000)
    assert advice in findings(outcome, {}, 0)[-1]


def test_the_findings_say_when_they_rest_on_few_tokens():
    outcome = Outcome(State(step=1), None, {}, 0, [], {"before": 2.04, "after": 2.15}, 55)
    assert "only 55 tokens" in findings(outcome, {}, 0)[1]


def test_changed_settings_or_data_are_flagged(settings, tmp_path):
    stop_at(2, settings, tmp_path / "out")
    with pytest.raises(DFlash2Error, match="seed was 0, and is now 1"):
        train(replace(settings, seed=1), tmp_path / "out")
    (tmp_path / "prompts.txt").write_text("Other\nprompts")
    with pytest.raises(DFlash2Error, match="data fingerprint was"):
        train(settings, tmp_path / "out")


def test_a_truncated_checkpoint_falls_back_to_the_one_before(settings, tmp_path, caplog, capsys):
    train(settings, tmp_path / "whole")
    stop_at(7, settings, tmp_path / "out", save_seconds=0)
    os.truncate(tmp_path / "out/run/step-000000007.safetensors", 5000)
    train(settings, tmp_path / "out", save_seconds=0)
    assert "step-000000007.safetensors is damaged" in caplog.text
    assert "Resuming at step 6" in capsys.readouterr().out
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.parametrize("share", [0.1, 0.5, 0.99])
def test_a_checkpoint_with_zeroed_bytes_is_not_resumed(tmp_path, caplog, share):
    folder = RunFolder(tmp_path)
    folder.claim({})
    for step in (1, 2):
        folder.save(State(step=step), {"weight": torch.randn(300, 300), "step": torch.tensor(1.0)})
    with (tmp_path / "run/step-000000002.safetensors").open("r+b") as file:
        file.seek(int(share * 360_000))
        file.write(bytes(1024))
    assert folder.latest()[0].step == 1
    assert "step-000000002.safetensors is damaged" in caplog.text
    folder.release()


def test_a_run_that_finishes_while_another_loads_is_not_overwritten(tmp_path):
    late = RunFolder(tmp_path)
    first = RunFolder(tmp_path)
    first.claim({})
    first.finish()
    with pytest.raises(DFlash2Error, match="finished run"):
        late.claim({})
    late.release()


def test_a_run_without_a_step_says_so_and_claims_no_acceptance(few_prompts, tmp_path, capsys):
    assert main(command(few_prompts, tmp_path / "out", "--minutes", 1e-6)) == 1
    printed = capsys.readouterr().err
    assert "no time for a training step" in printed
    assert "acceptance" not in printed
    outcome = train(replace(few_prompts, tokens=0), tmp_path / "out")
    assert [line[:29] for line in findings(outcome, {}, 0)] == ["The run took no training step"]


def test_a_full_disk_loses_no_checkpoint(settings, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(DFlash2Error, match="No space left"):
        train(settings, tmp_path / "out", at_step={3: lambda: patch.setattr(os, "fsync", disk_full)}, save_seconds=0)
    assert not list((tmp_path / "out").rglob("*.partial"))
    assert train(settings, tmp_path / "out", save_seconds=0).state.step == 20
    assert "Resuming at step 2" in capsys.readouterr().out


def test_a_bad_batch_is_skipped_and_a_run_of_them_stops_training(settings, tmp_path, monkeypatch):
    forward = Objective._cross_entropies
    out = tmp_path / "out"
    seen = []

    def make_loss_nan():
        monkeypatch.setattr(Objective, "_cross_entropies", lambda *given: [x * torch.nan for x in forward(*given)])

    def restore_loss():
        seen.append(weights(out))
        monkeypatch.setattr(Objective, "_cross_entropies", forward)

    at_step = {2: make_loss_nan, 3: restore_loss, 4: lambda: seen.append(weights(out))}
    assert train(settings, out, at_step=at_step, save_seconds=0).state.bad_steps == 1
    torch.testing.assert_close(*seen, rtol=0, atol=0)
    with pytest.raises(DFlash2Error, match="5 steps in a row"):
        train(settings, tmp_path / "other", at_step={2: make_loss_nan})


def test_the_buffer_stays_bounded(settings, tmp_path):
    assert train(settings, tmp_path / "rounds").state.buffered_rounds == 2
    assert train(settings, tmp_path / "bytes", buffer_bytes=1).state.buffered_rounds == 1


def test_a_time_budget_ends_the_run(settings, tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    tick = dict.fromkeys(range(100), lambda: clock.__setitem__(0, clock[0] + 5))
    assert train(replace(settings, tokens=None, minutes=1), tmp_path / "out", at_step=tick).state.step == 12


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--max-length", 10], "nothing to learn.* 16 are too long"),
        (["--taps", 9], "--taps.* 0 to 3"),
        (["--minutes", 0], "--minutes must be"),
        (["--learning-rate", -1], "--learning-rate must be"),
        (["--reply-tokens", 1], "--reply-tokens must be 2"),
        (["--init", "bundled", "--layers", 3], "keeps its sizes"),
        (["--reasoning-effort", "high"], "asks for reasoning, which this model cannot do"),
        (["--revision", "v2"], "applies to hub models only"),
    ],
)
def test_a_run_with_bad_options_stops_before_its_first_step(settings, tmp_path, capsys, more, message):
    assert main(command(settings, tmp_path / "out", *more)) == 1
    assert re.search(f"error: .*{message}", capsys.readouterr().err)
    assert not (tmp_path / "out/config.json").exists()


def test_a_tilde_that_the_shell_left_means_home(settings, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert main(command(settings, "~")) == 1
    assert f"{tmp_path} exists already" in capsys.readouterr().err
    assert main(command(settings, "~/out", "--data", "~no-such-user/a/b")) == 1
    assert "There is no file" in capsys.readouterr().err


def test_other_peoples_files_and_running_runs_are_left_alone(settings, tmp_path):
    with pytest.raises(DFlash2Error, match="exists already"):
        train(settings, tmp_path)
    running = RunFolder(tmp_path / "out")
    running.claim({})
    with pytest.raises(DFlash2Error, match="Another process"):
        train(settings, tmp_path / "out")


def test_a_run_resumes_though_a_setting_came_or_went_between_releases(tmp_path):
    folder = RunFolder(tmp_path)
    folder.claim({"seed": 0, "position_weights": "d-pace"})
    folder.save(State(step=3), {"counts": torch.ones(2)})
    folder.release()
    folder = RunFolder(tmp_path)
    folder.claim({"seed": 0, "novelty": 1})
    assert folder.latest()[0].step == 3
    with pytest.raises(DFlash2Error, match="seed was 0, and is now 1"):
        folder.claim({"seed": 1})


def test_a_run_from_before_an_option_existed_does_not_resume_with_it(tmp_path):
    folder = RunFolder(tmp_path)
    folder.claim({"seed": 0})
    folder.save(State(step=3), {"counts": torch.ones(2)})
    tiny.edit_json(tmp_path / "run/run.json", format_version=1, settings={"seed": 0, "data fingerprint": "old"})
    with pytest.raises(DFlash2Error, match="revision was not set, and is now v2; reasoning_effort was not set, and"):
        folder.claim({"seed": 0, "revision": "v2", "reasoning_effort": "none"})
    folder.claim({"seed": 0, "data fingerprint": "new", "revision": None, "reasoning_effort": None})
    folder.release()


def test_the_revision_and_the_effort_are_used_and_recorded(few_prompts, tmp_path, monkeypatch, capsys):
    model = shutil.copytree(few_prompts.model, tmp_path / "model")
    tiny.save_tokenizer(model, template=THINKING_TEMPLATE)
    serve_from_hub(monkeypatch, model, "v2")
    rendered = []
    render = ChatRenderer.render
    monkeypatch.setattr(
        ChatRenderer, "render", lambda *given, **how: rendered.append(render(*given, **how)) or rendered[-1]
    )
    out = tmp_path / "out"
    options = ["--revision", "v2", "--reasoning-effort", "none"]
    assert main(command(replace(few_prompts, model="me/model"), out, *options, *ONE_STEP)) == 0

    printed = capsys.readouterr().out
    assert "x with strategy auto" in printed
    assert all(prompt.endswith("<think></think>") for prompt in rendered)  # in the closing benchmark too
    assert shlex.split(printed.splitlines()[-1])[-8:-2] == ["--model", "me/model", *options]
    stored = json.loads((out / "run/run.json").read_text())["settings"]
    trained_for = DrafterFiles(out).trained_for
    assert stored["revision"] == trained_for.revision == "v2"
    assert stored["reasoning_effort"] == trained_for.reasoning_effort == "none"
    assert "Thinking was off" in (out / "README.md").read_text()


def test_a_full_disk_at_any_write_gives_one_message_and_the_run_can_finish(few_prompts, tmp_path, monkeypatch, capsys):
    """Each attempt gets one write further, to a file that has not failed yet."""
    out = tmp_path / "out"
    arguments = command(few_prompts, out, *ONE_STEP)
    failed = []
    replace_file = Path.replace

    def fail_once(path, destination):
        name = destination.name, bool(list(out.glob("run/step-*")))
        if name not in failed:
            failed.append(name)
            disk_full()
        return replace_file(path, destination)

    monkeypatch.setattr(Path, "replace", fail_once)
    monkeypatch.setattr(Benchmark, "run", lambda *_: ())
    checkpoints = set()
    while status := main(arguments):
        errors = [line for line in capsys.readouterr().err.splitlines() if "error" in line]
        assert (status, len(errors)) == (1, 1)
        assert f"{failed[-1][0]} cannot be written (No space left on device)" in errors[0]
        assert checkpoints <= (checkpoints := set(out.glob("run/step-*")))
        assert not list(out.rglob("*.partial"))
    assert {name for name, _ in failed} == {
        *("run.json", "step-000000001.safetensors", "config.json", "compact.safetensors"),
        *("metrics.jsonl", "curve.png", "README.md", "held-out.safetensors", "000000-rank-0-replies.safetensors"),
    }
    assert "Thinking was off" not in (out / "README.md").read_text()


def test_repeated_sigterms_during_the_last_save_let_it_finish_and_then_stop_the_run(few_prompts, tmp_path, monkeypatch):
    save = RunFolder.save

    def save_under_signals(*arguments):
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        save(*arguments)

    monkeypatch.setattr(RunFolder, "save", save_under_signals)
    assert main(command(few_prompts, tmp_path / "out", *ONE_STEP)) == 130
    assert RunFolder(tmp_path / "out").latest()[0].step == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("owner", "stage", "message"),
    [(Rollouts, "generate", "Stopped before the first step"), (Benchmark, "run", "Stopped during the measurements")],
)
def test_a_signal_inside_a_finalizer_still_stops_the_run(
    few_prompts, tmp_path, monkeypatch, capsys, number, owner, stage, message
):
    original = getattr(owner, stage)

    def signalled(*arguments):
        weakref.finalize(set(), signal.raise_signal, number)
        return original(*arguments)

    monkeypatch.setattr(owner, stage, signalled)
    with signal_handler(signal.SIGTERM, lambda *_: None):
        assert main(command(few_prompts, tmp_path / "out", *ONE_STEP)) == 130
    assert message in capsys.readouterr().err
    assert bool(RunFolder(tmp_path / "out").latest()) == (owner is Benchmark)


def test_escape_codes_and_a_refused_held_out_prompt_do_no_harm(few_prompts, tmp_path, capsys):
    rows = [{"prompt": [f"Prompt {i}", "Half of a surrogate pair: \ud83d"]} for i in range(15)]
    refused = Prompts([user_turns(*row["prompt"]) for row in rows], 24).held_out[0].messages[0]["content"]
    rows = [row | {"tools": [{"name": "\x1b[2J"}]} if row["prompt"][0] == refused else row for row in rows]
    Path(few_prompts.data[0]).write_text("\n".join(map(json.dumps, [*rows, {"\x1b[2J": "a column"}])))
    assert main(command(few_prompts, tmp_path / "\x1b[2J", *ONE_STEP)) == 0
    printed = capsys.readouterr()
    assert "on 2 held-out prompts" in printed.out
    assert all("\x1b" not in text and "\\x1b[2J" in text for text in printed)


def test_a_rank_that_loses_another_says_so(monkeypatch):
    group = ProcessGroup("cpu")
    group.size = 2
    monkeypatch.setattr(torch.distributed, "all_reduce", Mock(side_effect=RuntimeError("Connection closed by peer")))
    with pytest.raises(DFlash2Error, match=r"lost another process of this run \(Connection closed by peer\)"):
        group.barrier()


def test_two_processes_train_one_drafter(settings, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address, "-m", "dflash2"]
    options = [
        "--tokens",
        1900,
        "--reply-tokens",
        20,
        "--reuse",
        12,
        "--block-size",
        4,
        "--device",
        "cpu",
        *FAST_LEARNING,
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run(
        [*launch, *command(settings, tmp_path / "out", *options)], check=True, timeout=200, env=os.environ | loopback
    )
    metrics = [json.loads(line) for line in (tmp_path / "out/metrics.jsonl").read_text().splitlines()]
    assert metrics[0]["tokens"] == 2 * 48 * 20
    assert metrics[-1]["acceptance"] > 2


def test_several_processes_cannot_name_one_gpu(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(DFlash2Error, match="would share cuda:1"):
        ProcessGroup("cuda:1")
