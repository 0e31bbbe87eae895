"""`dflash2 train --model M` alone: the model's own prompts, the user's cache, the start, progress and kills."""

import io
import shlex
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import gguf_files, tiny
from helpers.published import DRAFTERS
from helpers.training import THINKING_TEMPLATE, train, weights, with_another_tokenizer

from dflash2 import LLM, DFlash2Error, SamplingParams
from dflash2.cli import main
from dflash2.loader import model_files
from dflash2.loader.trained import drafters_folder
from dflash2.runner.runner import Runner
from dflash2.train.carry import start
from dflash2.train.carry.fit import Carry
from dflash2.train.offline.loop import Outcome, Trainer
from dflash2.train.offline.rollouts import Rollouts
from dflash2.train.prompts.openings import Openings
from dflash2.util.terminal import following

RECORDINGS = Path(__file__).parents[1] / "compat" / "21d8ff3"


class Killed(BaseException):
    pass


def kill(*_):
    raise Killed


@pytest.fixture
def tiny_bundle(tmp_path, monkeypatch):
    monkeypatch.chdir(RECORDINGS)  # the drafter names its target by a relative path
    monkeypatch.setattr(model_files, "BUNDLED", shutil.copytree("dense-drafter", tmp_path / "bundled" / "one"))
    monkeypatch.setattr(start, "weight_bytes", lambda _: (270e6, False))


def test_the_note_gives_a_command_whose_drafter_every_copy_of_the_model_then_finds(
    predictable, tiny_bundle, tmp_path, caplog, capsys
):
    model = with_another_tokenizer(RECORDINGS / "dense", tmp_path / "my model")
    LLM(model)
    command = shlex.split(caplog.messages[-1].rpartition(": ")[2])
    assert command == ["dflash2", "train", "--model", str(model)]
    assert main([*command[1:], "--tokens=300", "--reply-tokens=16"]) == 0
    printed = capsys.readouterr()
    assert "carried over from HuggingFaceTB/SmolLM2-135M-Instruct. That downloads" in printed.err
    assert "--draft" not in printed.out

    (folder,) = drafters_folder().iterdir()
    assert LLM(model)._loaded.drafter.ngrams.shares.any()
    copy = gguf_files.of_model(model).quantise(["Q8_0"]).write(tmp_path / "renamed.gguf")
    for each in (model, copy):
        llm = LLM(each, strategy="chain")
        assert llm._loaded.plan.draft_name == str(folder)
        assert llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(16)).stats.acceptance_length > 1.5
    assert LLM(predictable["llama"])._loaded.plan.draft_name != str(folder)

    # A further run goes on from that drafter, and replaces it only if it is better.
    assert main([*command[1:], "--tokens=0", "--reply-tokens=4"]) == 0
    assert f"goes on from this model's drafter in {folder}" in capsys.readouterr().err
    assert LLM(model)._loaded.plan.draft_name == str(folder)
    (folder / "compact.safetensors").write_bytes(b"damaged")
    assert not LLM(model)._loaded.drafter


@pytest.mark.parametrize(("tokens", "after", "improved"), [(150, 2.56, False), (150, 2.8, True), (5000, 2.56, True)])
def test_a_gain_within_the_noise_replaces_no_drafter(tokens, after, improved):
    outcome = Outcome(None, None, None, 0, [], {"before": 2.5, "after": after}, tokens, replaces=True)
    assert outcome.improved == improved


def test_openings_span_domains_languages_tools_and_thinking():
    source = Openings(8, chat=True, thinking_varies=True)
    conversations = [each.conversation for each in source.take(0, 400, "seed")]
    assert source.take(7, 3, "seed") == source.take(0, 10, "seed")[7:]
    texts = [each.messages[-1]["content"] for each in conversations]
    assert len(set(texts)) > 250
    assert not [text for text in texts if "<" in text]
    assert sum(not text.isascii() for text in texts) > 5
    assert sum(bool(each.request().tools) for each in conversations) > 5
    assert {each.effort for each in conversations} == {each.effort for each in source.held_out} == {"none", "medium"}
    plain = [each.conversation for each in Openings(8, chat=False, thinking_varies=False).take(0, 200, "seed")]
    assert {(len(each.messages), *each[1:]) for each in plain} == {(1, (), None, None, None)}


@pytest.mark.parametrize("effort", [None, "none"])
def test_the_model_finishes_each_opening_and_answers_it_with_thinking_on_and_off(
    settings, tmp_path, monkeypatch, effort
):
    model = shutil.copytree(settings.model, tmp_path / "model")
    tiny.save_tokenizer(model, template=THINKING_TEMPLATE)
    prompts = []
    submit = Runner.submit
    monkeypatch.setattr(
        Runner, "submit", lambda self, it: (prompts.append(self.tokenizer.decode(it.prompt.tokens)), submit(self, it))
    )
    outcome = train(replace(settings, model=str(model), data=(), tokens=1, reasoning_effort=effort), tmp_path / "out")
    openings = [text for text in prompts if "<think>" not in text]
    assert len(openings) == 6
    assert all(any(text.startswith(opening) and text != opening for text in prompts) for opening in openings)
    assert any(text.endswith("<think>") for text in prompts) == (effort is None)
    assert outcome.state.written_tokens <= 20 * (len(prompts) - 6 - 4)  # the prompts themselves are not trained on


@pytest.mark.parametrize(
    ("vocab_size", "name", "refused", "gigabytes", "expected"),
    [
        (151_936, "Qwen3-4B", None, 64, DRAFTERS["Qwen/Qwen3-4B"]),
        (151_936, "Other", None, 64, DRAFTERS["Qwen/Qwen3-4B"]),
        (151_936, "Other", "Qwen/Qwen3-4B", 64, "bundled"),
        (151_936, "Other", None, 8, "bundled"),
        (32_000, "Other", None, 64, "bundled"),
        (32_000, "Other", "HuggingFaceTB/SmolLM2-135M-Instruct", 64, None),
    ],
)
def test_auto_prefers_a_published_drafter_that_can_be_had(
    settings, model_folder, monkeypatch, caplog, vocab_size, name, refused, gigabytes, expected
):
    def sizes(repository):
        if repository == refused:
            raise DFlash2Error("It is gated.")
        return 1e9, False

    monkeypatch.setattr(start, "weight_bytes", sizes)
    monkeypatch.setattr(start, "memory_limit", lambda _: gigabytes * 1e9)
    tiny.edit_json(model_folder / "config.json", vocab_size=vocab_size, hidden_size=3072)
    files = model_files.ModelFiles(model_folder.rename(model_folder.with_name(name)), None, drafting=False)
    assert start.best_start(settings, files) == expected
    assert ("That downloads" in caplog.text) == bool(expected)
    assert ("It is gated" in caplog.text) == bool(refused)
    assert ("Qwen/Qwen3-4B (1 GB)" in caplog.text) == (name == "Other" and "Qwen" in str(expected))


@pytest.mark.parametrize(("owner", "stage"), [(Carry, "contexts"), (Carry, "fit"), (Trainer, "_step")])
def test_after_a_kill_no_reply_is_generated_again(settings, tmp_path, monkeypatch, owner, stage):
    settings = replace(
        settings, init=str(RECORDINGS / "dense-drafter"), init_model=str(RECORDINGS / "dense"), tokens=200
    )
    train(settings, tmp_path / "whole")
    assert not (tmp_path / "whole/ngrams.safetensors").exists()  # they would give the user's data away
    with monkeypatch.context() as patch:
        patch.setattr(owner, stage, kill)
        with pytest.raises(Killed):
            train(settings, tmp_path / "out")
    assert (tmp_path / "out/run/replies").stat().st_mode & 0o777 == 0o700
    monkeypatch.delattr(Rollouts, "generate")
    if stage != "contexts":
        monkeypatch.setattr(Carry, "contexts", kill)
    train(settings, tmp_path / "out")
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_a_kill_in_a_long_round_keeps_its_unfinished_replies_and_its_time(settings, tmp_path, monkeypatch):
    settings = replace(settings, tokens=None, minutes=600)
    clock = SimpleNamespace(now=0.0)
    step = Runner.step

    def slow_step(runner):
        clock.now += 30
        return kill() if clock.now > 30 * 35 else step(runner)  # the held-out replies take 20 passes

    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    monkeypatch.setattr(Runner, "step", slow_step)
    with pytest.raises(Killed):
        train(settings, tmp_path / "out")
    states = []
    monkeypatch.setattr(Trainer, "_train", lambda self: (states.append(self._state), kill()))
    with pytest.raises(Killed):
        train(settings, tmp_path / "out")
    assert states[0].seconds >= 30 * 35 - 120
    assert 6 * (15 - 5) <= states[0].written_tokens <= 6 * 15


def test_replies_of_other_settings_are_not_reused(settings, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_step", kill)
        with pytest.raises(Killed):
            train(settings, tmp_path / "out")
    assert train(replace(settings, reply_tokens=5, tokens=0), tmp_path / "out").state.written_tokens == 6 * 5


def test_the_bar_shows_at_once_and_keeps_up_while_the_caller_is_busy(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    status = ["Loading [bold], 15.0 minutes left"]
    with following(lambda: (status[0], 0.5)):
        assert status[0] in terminal.getvalue()
        status[0] = "Training, 3.0 minutes left"
        print("A note", file=sys.stderr)
        deadline = time.monotonic() + 20
        while status[0] not in terminal.getvalue():
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert sys.stderr is terminal
    assert "A note\n" in terminal.getvalue()
