"""Released options give the released tokens."""

import json

import pytest

from dflash2 import SamplingParams
from dflash2.cli import main

from .common import RECORDINGS, recorded
from .replies import NATIVE_KERNELS, answer, load, requests

RECORDED = recorded("replies")
TINY = pytest.mark.parametrize("model", ["dense", "hybrid"])
WEIGHTS = pytest.mark.parametrize("weights", ["auto", "int8"])


def check(llm, model, released):
    replies = answer(llm, requests(model), {name: len(each["token_ids"]) for name, each in released.items()})
    for name, reply in replies.items():
        assert reply.token_ids == released[name]["token_ids"], name
        assert reply.text == released[name]["text"], name
        assert reply.finish_reason == released[name]["finish_reason"], name
    return replies


def check_acceptance(replies, released):
    """The drafter computes in int8, so a few of its drafts depend on the instruction set."""
    assert sum(reply.stats.passes for reply in replies.values()) <= 1.03 * released["chain_passes"] + 1


@TINY
@WEIGHTS
@pytest.mark.parametrize("kernels", NATIVE_KERNELS)
def test_every_instruction_set_gives_the_released_tokens(model, weights, kernels):
    llm = load(model, kernels, strategy="plain", weights=weights)
    if llm is None:
        pytest.skip(f"This processor cannot run {kernels}")
    check(llm, model, RECORDED[model][weights]["replies"])


@TINY
@WEIGHTS
@pytest.mark.parametrize(("strategy", "width"), [("auto", None), ("tree", 6), ("lookup", 4)])
def test_every_strategy_gives_the_released_tokens(model, weights, strategy, width):
    llm = load(model, strategy=strategy, width=width, weights=weights)
    replies = check(llm, model, RECORDED[model][weights]["replies"])
    if width:  # without one, timings decide how much is drafted
        assert any(reply.stats.acceptance_length > 1 for reply in replies.values())


@TINY
@WEIGHTS
def test_a_released_drafter_keeps_its_acceptance(model, weights):
    released = RECORDED[model][weights]
    check_acceptance(check(load(model, strategy="chain", weights=weights), model, released["replies"]), released)


@TINY
def test_rejection_sampling_repeats_the_released_draws(model):
    check(load(model, strategy="chain", verification="rejection"), model, RECORDED[model]["rejection"]["replies"])


@TINY
def test_the_recordings_tell_int8_from_stored_weights(model):
    """Replies were cut where rounding could change them. Enough must be left to notice another quantisation."""
    with pytest.raises(AssertionError):
        check(load(model, strategy="plain"), model, RECORDED[model]["int8"]["replies"])


def test_a_stop_string_ends_the_text_before_it():
    llm = load("dense", strategy="plain")
    released = recorded("stop")
    reply = llm.generate(released["prompt"], SamplingParams(**released["params"]))
    assert (reply.text, reply.token_ids, reply.finish_reason) == (released["text"], released["token_ids"], "stop")


@pytest.mark.parametrize(("case", "flags"), [("top-p, prompt 0", ["--raw"]), ("greedy with penalties, prompt 1", [])])
def test_generate_prints_the_released_reply(case, flags, capsys):
    prompt, fields = requests("dense")[case]
    released = RECORDED["dense"]["auto"]["replies"][case]
    fields = fields | {"max_tokens": len(released["token_ids"]), "model": RECORDINGS / "dense", "device": "cpu"}
    flags = [*flags, *(f"--{name.replace('_', '-')}={value}" for name, value in fields.items())]
    assert main(["generate", prompt if "--raw" in flags else prompt[0]["content"], "--json", *flags]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert {key: printed[key] for key in released} == released
    assert {f"$.reply.stats.{key}" for key in printed["stats"]} >= {
        path for path in recorded("piece") if path.startswith("$.reply.stats.") and ":" not in path
    }


@pytest.mark.real
@WEIGHTS
def test_smollm2_gives_the_released_tokens_and_acceptance(weights):
    released = RECORDED["real"][weights]
    check_acceptance(check(load("real", strategy="chain", weights=weights), "real", released["replies"]), released)
