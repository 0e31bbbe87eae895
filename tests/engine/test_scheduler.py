"""Fairness between prompts, and what replies and users get while a long prompt is prefilled."""

import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.requests import text
from helpers.scripted import FunctionTarget
from helpers.traffic import cached_engine, checksum_target

from dflash2 import SamplingParams
from dflash2.cli import main
from dflash2.engine import engine as engine_module
from dflash2.engine.contracts import Proposer
from dflash2.speculation.heads.candidates import PairwiseCandidates
from dflash2.speculation.policy.auto import AutoProposer
from dflash2.speculation.tree.proposer import Sources


@pytest.mark.parametrize("blocks", [None, 34])
def test_clients_that_keep_sending_short_prompts_neither_starve_a_long_one_nor_wait_for_it(blocks):
    """In the small pool, the long prompt also has to wait for nearly all of the blocks."""
    engine = cached_engine(checksum_target(), blocks=blocks)
    clients = [engine.submit(text(90, seed), SamplingParams(1)) for seed in range(3)]
    long = engine.submit(text(960, -5), SamplingParams(1))
    steps = 0
    answered = 0
    while long in engine:
        engine.step()
        steps += 1
        for index, request_id in enumerate(clients):
            if request_id not in engine:
                answered += 1
                clients[index] = engine.submit(text(90, 9 + answered), SamplingParams(1))
        assert steps <= 2 * 10 + 3  # it takes 10 alone
    assert answered >= (3 if blocks else steps / 2)


class PerfectDrafter(Proposer):
    def __init__(self, clock):
        self.clock = clock

    def candidates(self, requests):
        self.clock.now += 0.2
        starts = [len(request.tokens) + np.arange(7)[:, None] for request in requests]
        scores = np.tile(np.float32([5, 0]), (7, 2, 1))
        return [PairwiseCandidates((start + np.array([0, 9])) % 250, scores) for start in starts]


def test_the_adaptive_policy_is_timed_and_keeps_drafting_during_a_long_prefill(monkeypatch):
    """A pass takes a second, as a 27B's does on a CPU, and the policy has timed nothing before."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(engine_module, "time", clock)
    target = FunctionTarget.reciting([position % 250 for position in range(4096)], 250)
    forward = target.forward

    def timed_forward(segments, taps):
        clock.now += max(1, sum(segment.rows for segment in segments) / 12)
        return forward(segments, taps)

    target.forward = timed_forward
    engine = cached_engine(
        target, AutoProposer(Sources(PerfectDrafter(clock), lookup=False, branches=False), clock=clock.perf_counter)
    )
    reply = engine.submit([0, 1, 2], SamplingParams(999))
    long = engine.submit([1] * 3000, SamplingParams(1))
    accepted = []
    while long in engine:
        accepted += [update.accepted for update in engine.step() if update.request_id == reply]
    assert len(accepted) > 40
    assert np.mean(accepted) > 4


def test_generate_shows_the_prefills_progress_on_a_terminal_only(saved, capsys, monkeypatch):
    command = ["generate", "x" * 200, "--raw", "--model", str(saved("llama")[1]), "--strategy=plain", "--max-tokens=2"]
    assert main(command) == 0
    piped = capsys.readouterr()
    assert "Prefill" not in piped.err
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(command) == 0
    shown = capsys.readouterr()
    assert shown.out == piped.out
    assert re.match(r"Model: .*float32\), on the builtin backend and device cpu. Drafter: none", shown.err)
    assert "Model:" not in piped.err
    assert re.search(r"(?s)Prefill, tokens: 96 of 200.*Prefill, tokens: 192 of 200.*\[2 tokens", shown.err)
