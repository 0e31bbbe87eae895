"""Strategy auto on a simulated clock: it must find what pays, and never lose much."""

import random
import statistics
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import tiny
from helpers.scripted import run, run_all, tokens_of

from dflash2 import LLM, DFlash2Error, SamplingParams
from dflash2.backends.base import Sparsity
from dflash2.config.options import Speculation
from dflash2.engine.contracts import Proposer, Request
from dflash2.engine.engine import Engine
from dflash2.engine.sampler import Sampler
from dflash2.loader.drafter import LoadedDrafter, build_proposer
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.loader.target import load_target
from dflash2.speculation.heads.candidates import PairwiseCandidates
from dflash2.speculation.policy.auto import AutoProposer
from dflash2.speculation.policy.cost_model import CostTable
from dflash2.speculation.tree import proposer as tree_proposer
from dflash2.speculation.tree.candidates import find_candidates
from dflash2.speculation.tree.proposer import Sources, TreeProposer
from dflash2.speculation.tree.tree import Tree

VOCAB = 10**6


def knee(rows):
    return max(1 + 0.02 * (rows - 1), rows / 6)


class World(Proposer):
    """Scripted replies, a drafter that is right with probability `skill(slot, position)`, and a simulated clock."""

    taps = ()

    def __init__(self, texts, skill, cost=knee, **options):
        self.texts = texts
        self.skill = skill
        self.cost = cost
        self.draft_seconds = 0.15
        self.rng = random.Random(0)
        self.now = 0
        self.log = []  # for each pass, the first request's length and the rows
        self.asked = []  # for each run of the drafter, the slot and the request's length
        self.batches_drafted = set()
        sources = Sources(self, **{name: options.pop(name) for name in Sources._fields if name in options})
        width = options.pop("width", None)
        self.proposer = (
            TreeProposer(sources, width) if width else AutoProposer(sources, clock=lambda: self.now, **options)
        )

    def candidates(self, requests):
        self.now += self.draft_seconds * len(requests)
        self.asked += [(request.slot, len(request.tokens)) for request in requests]
        return [self._lattice(request.slot, len(request.tokens)) for request in requests]

    def propose(self, requests):
        return list(map(PairwiseCandidates.chain, self.candidates(requests), requests))

    def _lattice(self, slot, start):
        candidates = np.array([self.rng.sample(range(VOCAB), 4) for _ in range(7)])
        for depth, token in enumerate(self.texts[slot][start : start + 7]):
            if self.rng.random() < self.skill(slot, start):
                candidates[depth, 0] = token
        return PairwiseCandidates(candidates, np.tile(np.float32([2, 0, 0, 0]), (7, 4, 1)))

    def open(self, request): ...
    def close(self, request): ...

    def speedup(self):
        """Over plain decoding of the same batch."""
        sampler = Sampler(SamplingParams(), [], VOCAB)
        requests = [Request(text[:1], len(text), sampler, slot) for slot, text in enumerate(self.texts)]
        for request in requests:
            self.proposer.open(request)
        while running := [request for request in requests if len(request.tokens) < request.limit]:
            asked = len(self.asked)
            drafts = self.proposer.propose(running)
            if len(self.asked) > asked:
                self.batches_drafted.add(len(running))
            rows = sum(1 + len(draft.tokens) for draft in drafts)
            self.now += self.cost(rows)
            self.proposer.timed(self.cost(rows) * self.rng.uniform(0.95, 1.05))
            self.log.append((len(running[0].tokens), rows))
            for request, draft in zip(running, drafts, strict=True):
                node = -1
                while node is not None and len(request.tokens) < request.limit:
                    request.tokens.append(self.texts[request.slot][len(request.tokens)])
                    node = draft.child(node, request.tokens[-1])
        return (len(self.texts[0]) - 1) * self.cost(len(self.texts)) / self.now


def novel(length, count=1):
    """Texts in which lookup finds nothing."""
    return [random.Random(seed).sample(range(VOCAB), length) for seed in range(count)]


def test_a_useless_drafter_costs_little():
    assert World(novel(1000), lambda *_: 0).speedup() > 0.97


def test_a_useless_drafter_is_dropped_within_a_few_passes():
    world = World(novel(128), lambda *_: 0)
    world.speedup()
    assert len(world.asked) <= 8


def test_a_drafter_that_becomes_perfect_is_taken_up_again():
    world = World(novel(1200), lambda _, position: position > 600)
    world.speedup()
    assert sum(100 < position <= 600 for _, position in world.asked) < 50
    assert 400 / sum(position > 800 for position, _ in world.log) > 5


def test_a_good_drafter_runs_in_every_pass_and_each_pass_builds_one_tree(monkeypatch):
    world = World(novel(3000), lambda *_: 0.95)
    monkeypatch.setattr(tree_proposer, "Tree", tree := Mock(wraps=Tree))
    world.speedup()
    assert len(world.asked) == len(world.log)
    assert tree.call_count <= len(world.log)


def test_lookup_that_never_pays_is_hardly_ever_planned(monkeypatch):
    rng = random.Random(0)
    world = World([rng.choices(range(150), k=2000)], lambda *_: 0, lambda rows: 1 + (rows - 1) / 3)
    world.proposer = AutoProposer(Sources(None), clock=lambda: world.now)

    def slow_tree(*arguments, **options):
        world.now += 0.05
        return Tree(*arguments, **options)

    monkeypatch.setattr(tree_proposer, "Tree", slow_tree)
    assert world.speedup() > 0.98


@pytest.mark.parametrize(("draft_seconds", "runs"), [(0.1, True), (1.5, False)])
def test_whether_the_drafter_runs_follows_its_measured_cost(draft_seconds, runs):
    world = World(novel(1500), lambda *_: 0.5, lambda rows: 1 + (rows - 1) / 8)
    world.draft_seconds = draft_seconds
    speedup = world.speedup()
    share = len(world.asked) / len(world.log)
    assert share > 0.9 if runs else share < 0.05
    assert speedup > (1.2 if runs else 0.97)


def test_a_short_reply_is_drafted_from_its_start_after_one_that_the_drafter_could_not_predict():
    world = World(novel(300), lambda *_: 0)
    world.speedup()
    world.texts = novel(32)
    world.skill = lambda *_: 1
    world.now = 0
    assert world.speedup() > 1.8


@pytest.mark.parametrize(
    "cost",
    [knee, lambda rows: 1 + 4 * (rows - 1) / 7, lambda rows: 1 + rows / 100, lambda rows: -(-rows // 4)],
    ids=["knee", "eight rows cost five", "nearly free", "steps"],
)
@pytest.mark.parametrize("skill", [0.5, 0.85])
def test_it_comes_near_the_best_fixed_width_on_any_machine(cost, skill):
    def speedup(**options):
        return World(novel(1500), lambda *_: skill, cost, **options).speedup()

    assert speedup() > 0.93 * max(1, *(speedup(width=width) for width in (2, 4, 6, 8)))


def with_experts(skill, draft_seconds, **options):
    """The speedups of six short replies on a target like Qwen3-30B-A3B, where a second row costs half a pass."""
    sparsity = Sparsity(128, 8, share=0.57)

    def cost(rows):
        return max(0.43, rows / 10) + 0.57 * sparsity.experts_read(rows) / 8

    world = World(novel(128), lambda *_: skill, cost, sparsity=sparsity, **options)
    world.draft_seconds = draft_seconds
    for _ in range(6):
        world.now = 0
        yield world.speedup()


@pytest.mark.parametrize("draft_seconds", [0.15, 1.5])
@pytest.mark.parametrize("skill", [0, 0.5])
def test_on_experts_a_drafter_that_does_not_pay_costs_little_even_in_the_first_reply(skill, draft_seconds):
    assert min(with_experts(skill, draft_seconds)) > 0.97


def test_on_experts_a_good_drafter_pays():
    assert statistics.harmonic_mean(with_experts(0.95, 0.15)) > 1.2


def test_under_load_the_drafts_shrink_and_the_drafter_is_skipped():
    alone, batch = (World(novel(400, count), lambda *_: 0.5) for count in (1, 16))
    assert alone.speedup() > 1.4
    assert batch.speedup() > 0.97
    assert statistics.median(rows for _, rows in batch.log) == 16
    assert not batch.asked


def test_a_batch_runs_the_drafter_for_all_its_requests_or_for_none():
    world = World(novel(400, 6), lambda slot, _: 0.6 + 0.05 * slot, lambda rows: 4 + rows / 8)
    run_drafter = world.candidates = Mock(wraps=world.candidates)
    propose = world.proposer.propose

    def checked(requests):
        run_drafter.reset_mock()
        drafts = propose(requests)
        if len(requests) >= 4 and run_drafter.called:
            assert run_drafter.call_args.args == (requests,)
        return drafts

    world.proposer.propose = checked
    assert world.speedup() > 1
    assert 6 in world.batches_drafted


def test_a_large_batch_is_drafted_where_rows_turn_out_to_be_cheap():
    texts = [text[:20] * 3 + text[20:] for text in novel(400, 16)]
    assert World(texts, lambda *_: 0.9, lambda rows: 30 + rows / 10).speedup() > 2.5
    assert World(novel(400, 16), lambda *_: 0.9, lambda rows: 30 + rows / 10).speedup() > 2.5


def test_a_compute_bound_batch_that_copies_is_drafted_from_lookup():
    world = World([text * 10 for text in novel(50, 16)], lambda *_: 0.5, lambda rows: 4 + rows * 0.7)
    assert world.speedup() > 1.1
    assert world.batches_drafted <= {1, 2, 3}  # the last few to finish are not compute-bound


def test_requests_that_ended_with_their_prompts_do_not_count_towards_the_batch():
    world = World(novel(300), lambda *_: 0.9)
    for slot in range(1, 17):
        world.proposer.open(request := Request([0], 2, Sampler(SamplingParams(), [], VOCAB), slot))
        world.proposer.close(request)
    assert world.speedup() > 2


def test_a_request_that_drafts_badly_does_not_hold_back_one_that_drafts_well():
    world = World(novel(800, 2), lambda slot, _: 0.9 * slot, lambda rows: 1 + rows / 50)
    world.speedup()
    good, bad = ([position for slot, position in world.asked if slot == own] for own in (1, 0))
    assert 800 / len(good) > 4
    assert max(np.diff(good)) <= 9
    assert len(bad) < 0.2 * len(world.log)


def test_at_a_fixed_width_every_pass_builds_a_tree():
    (text,) = novel(14)
    world = World([text * 2], lambda *_: 0, width=5)
    world.proposer = TreeProposer(Sources(None), 5)
    world.speedup()
    assert next(position for position, rows in world.log if rows > 1) == 15


def test_a_long_copy_goes_past_the_block_and_spares_the_drafter():
    (text,) = novel(300)
    world = World([text * 3], lambda *_: 0.3, lambda rows: 1 + rows / 30)
    world.speedup()
    assert sum(position > 350 for position, _ in world.log) < 550 / 12
    assert sum(position > 350 for _, position in world.asked) < 20


@pytest.mark.parametrize("seed", range(12))
def test_no_width_strategy_batch_or_weights_changes_the_output(saved, drafter_folder, monkeypatch, seed):
    rng = random.Random(seed)
    # Passes are booked as memory-bound. By the clock, a busy machine can rightly make `auto` stop drafting.
    noise, record = random.Random(seed), CostTable.record
    monkeypatch.setattr(
        CostTable, "record", lambda self, rows, _: record(self, rows, noise.uniform(0.9, 1.1) + rows / 30)
    )
    folder = saved(rng.choice(["llama", "qwen3-windowed"]))[1]
    weights = ("auto", "int8")[seed % 2]
    target = load_target(folder, "builtin", torch.device("cpu"), weights)
    requests = [
        (
            rng.choices(range(tiny.VOCAB), k=rng.randint(1, 40)),
            # The penalty makes the text repeat, so that draft tokens are accepted.
            SamplingParams(60, rng.choice([0, 0.7]), top_p=rng.choice([1, 0.9]), seed=i, frequency_penalty=-2),
        )
        for i in range(rng.randint(1, 6))
    ]
    plain = [tokens_of(run(target, None, *request)) for request in requests]
    drafter = LoadedDrafter(DrafterFiles(drafter_folder), target)
    for strategy, width in (("auto", None), ("auto", rng.randint(4, 64)), ("tree", 9), ("lookup", rng.randint(2, 20))):
        proposer = build_proposer(Speculation(strategy, width=width), target, drafter)
        results = run_all(Engine(target, proposer, max_requests=rng.randint(1, 6)), requests)
        assert [tokens_of(updates) for updates in results] == plain
        if width:
            assert max(update.drafted for updates in results for update in updates) == width - 1
        if strategy != "tree":
            assert sum(update.accepted for updates in results for update in updates) > 10 * len(requests)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 0}, "from 1 to 64"),
        ({"width": 2.5}, "whole number"),
        ({"width": 4, "strategy": "chain"}, "no width"),
        ({"strategy": "tree"}, "needs a drafter"),
        ({"weights": "int8", "backend": "transformers"}, "native CPU kernels"),
    ],
)
def test_options_that_cannot_hold_are_refused(saved, options, message):
    with pytest.raises(DFlash2Error, match=message):
        LLM(saved("llama")[1], **options)


def on_a_gpu(monkeypatch, texts, tree_seconds, skill=0.8):
    """A pass takes 1 and hardly depends on its rows. The speedup, and the share of passes that built a tree."""
    world = World(texts, lambda *_: skill, lambda rows: 1 + rows / 500, on_gpu=True)
    built = set()

    def slow_tree(*arguments, **options):
        world.now += tree_seconds
        built.add(len(world.log))
        return find_candidates(*arguments, **options)

    monkeypatch.setattr(tree_proposer, "find_candidates", slow_tree)
    return world.speedup(), len(built) / len(world.log)


def test_on_a_gpu_a_tree_that_adds_nothing_gives_way_to_the_chain(monkeypatch):
    speedup, trees = on_a_gpu(monkeypatch, novel(2000), 0.3)
    assert trees < 0.1
    assert speedup > 0.92 * (1 - 0.8**8) / 0.2 / (1 + 8 / 500 + 0.15)


def test_on_a_gpu_trees_are_built_while_lookup_repays_them(monkeypatch):
    speedup, trees = on_a_gpu(monkeypatch, [novel(100)[0] * 20], 0.1, skill=0.6)
    assert trees > 0.5
    assert speedup > 8


def test_on_a_gpu_the_first_drafts_of_a_batch_are_verified_whole():
    world = World(novel(40, 8), lambda *_: 1, lambda rows: 1 + rows / 500, on_gpu=True)
    world.draft_seconds = 0.02
    assert world.speedup() > 4
    assert world.log[0][1] > 32
