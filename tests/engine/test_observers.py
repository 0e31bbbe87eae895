"""Observers get the hidden states that they ask for, beside a proposer and each other."""

import pytest
import torch
from helpers.drafting import block_proposer
from helpers.requests import answer, text
from helpers.scripted import tokens_of

from dflash2.engine.contracts import Observer
from dflash2.engine.engine import Engine
from dflash2.engine.kv_cache.prefix_cache import KVLimits
from dflash2.measure.bench.teacher_forcing import hidden_states


class Keeper(Observer):
    def __init__(self, *taps):
        self.taps = taps
        self.rows = []
        self.events = []

    def open(self, request):
        self.events.append(("open", request.computed, request.observed.get(self)))
        request.observed[self] = len(self.events)

    def observe(self, request, features):
        self.rows.append(features.clone())

    def close(self, request):
        self.events.append("close")


@pytest.mark.parametrize("drafting", [False, True])
def test_each_gets_its_own_layers_for_the_committed_rows(target, drafter_folder, drafting):
    keepers = [Keeper(3, 1), Keeper(0, 2, 3), Keeper(2, 2)]
    proposer = block_proposer(drafter_folder, target) if drafting else None
    prompt = text(40)
    whole = prompt + tokens_of(answer(Engine(target, proposer, observers=keepers, prefill_rows=16), prompt))
    for keeper in keepers:
        assert torch.equal(torch.cat(keeper.rows)[: len(whole) - 1], hidden_states(target, whole[:-1], keeper.taps))


def test_what_one_keeps_reaches_the_request_that_hits_its_prefix(target):
    keeper = Keeper(0)
    engine = Engine(target, None, observers=[keeper], limits=KVLimits(prefix_entries=2))
    for prompt, salt in ((text(40), ""), (text(40)[:35] + text(5, 1), ""), (text(40), "another")):
        answer(engine, prompt, cache_salt=salt)
    assert keeper.events == [("open", 0, None), "close", ("open", 35, 1), "close", ("open", 0, None), "close"]
