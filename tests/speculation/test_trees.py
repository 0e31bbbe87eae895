"""Lookup, the acceptance model, trees and the cost table, each against a slow and obvious computation."""

import itertools
import math
import random
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from dflash2 import SamplingParams
from dflash2.engine.contracts import Request
from dflash2.engine.sampler import NoiseStream, Sampler
from dflash2.speculation.heads.candidates import PairwiseCandidates, PrefixCandidates
from dflash2.speculation.lookup import ngram
from dflash2.speculation.lookup.ngram import NGRAM_SIZES, NO_TOKEN, NgramIndex
from dflash2.speculation.policy.cost_model import CostTable
from dflash2.speculation.policy.rows import Ranking
from dflash2.speculation.tree.acceptance_model import AcceptanceModel, Evidence
from dflash2.speculation.tree.candidates import find_candidates
from dflash2.speculation.tree.tree import Tree


def indexed(text, piece=3):
    index = NgramIndex()
    for start in range(0, len(text), piece):
        index.extend(text[start : start + piece])
    return index


def followed_at(text, tokens, length):
    """Where a token follows the last `length` tokens of `tokens`."""
    return [end for end in range(length, len(text)) if text[end - length : end] == tokens[-length:]]


@pytest.mark.parametrize("seed", range(60))
def test_lookup_finds_what_last_followed_each_match_and_counts_ngrams(seed, monkeypatch):
    monkeypatch.setattr(ngram, "_MIN_BITS", 26)  # so that nothing collides
    rng = random.Random(seed)
    alphabet = [0, 1, 55_296, 200_000][: rng.randint(1, 4)]
    text = rng.choices(alphabet, k=rng.randint(1, 40)) * rng.randint(1, 3)
    index = indexed(text, rng.choice([1, 3, 200]))

    latest = {length: ends[-1] for length in NGRAM_SIZES if (ends := followed_at(text, text, length))}
    assert index.match_length == max(latest, default=0)
    sources = dict.fromkeys(reversed(latest.values()))
    assert index.continuations(5).tolist() == [(text[source:] * 5)[:5] for source in sources]

    paths = [rng.choices([*alphabet, *alphabet, 7], k=6) for _ in range(3)]
    assert index.counts(np.array(paths)).tolist() == [
        [[len(followed_at(text, text + path[:depth], length)) for length in NGRAM_SIZES] for depth in range(7)]
        for path in paths
    ]


def test_a_long_text_outgrows_the_table_and_few_ngrams_collide():
    text = random.Random(0).sample(range(200_000), 20_000)
    index = indexed(text, 700)
    ngrams = np.array(text[:-32]).reshape(-1, 32)
    assert (index.counts(ngrams)[:, -1] >= 1).all()
    assert (index.counts(ngrams)[:, -1] == 1).mean() > 0.97
    assert (index.counts(ngrams + 200_000)[:, 1:] == 0).mean() > 0.99
    index.extend(text[100:132])
    assert (index.match_length, index.continuations(9)[0].tolist()) == (32, text[132:141])


def test_the_table_stops_growing_at_32_megabytes_and_lookup_still_matches():
    text = random.Random(0).sample(range(200_000), 140_000)
    index = indexed(text + text[-100:-68], 10_000)
    assert (index.match_length, index.continuations(9)[0].tolist()) == (32, text[-68:-59])
    assert index._counts.nbytes == 32 << 20


def request_for(text, limit=1000, **params):
    return Request(list(text), limit, Sampler(SamplingParams(**params), text, 100))


def tree_for(text, lattice=None, limit=1000, max_nodes=12, branches=True):
    paths = find_candidates(request_for(text, limit), indexed(text), lattice, max_nodes)
    return Tree(paths, AcceptanceModel.prior(greedy=True), max_nodes, branches=branches)


def random_lattice(rng, drafts=3, k=5):
    candidates = np.array([rng.permutation(12)[:k] for _ in range(drafts)])
    scores = rng.normal(0, 2, (drafts, k, k)).astype(np.float32)
    scores[0] = scores[0, 0]
    return PairwiseCandidates(candidates, scores)


def paths_of(draft):
    lattice = {-1: ()}
    for node, (parent, token) in enumerate(zip(draft.parents, draft.tokens, strict=True)):
        lattice[node] = (*lattice[parent], token)
    return list(lattice.values())[1:]


@pytest.mark.parametrize("seed", range(30))
def test_a_tree_is_the_likeliest_prefixes_of_its_candidate_paths(seed):
    rng = np.random.default_rng(seed)
    lattice = random_lattice(rng, rng.integers(1, 16), rng.integers(1, 9))
    max_nodes = int(rng.integers(1, 64))
    tree = tree_for(rng.integers(4, size=40).tolist(), lattice, limit=47, max_nodes=max_nodes)
    steps = AcceptanceModel.prior(greedy=True).predict(tree.paths.evidence)
    expected = {}
    for path, own in zip(tree.paths.tokens.tolist(), steps, strict=True):
        for depth in range(1, len(path) + 1 - path.count(NO_TOKEN)):
            probability = math.prod(own[:depth])
            assert expected.setdefault(tuple(path[:depth]), probability) == pytest.approx(probability)

    assert tree.probabilities == pytest.approx(sorted(expected.values(), reverse=True)[:max_nodes], abs=1e-6)
    for count in (0, len(tree.probabilities) // 2, len(tree.probabilities)):
        found = paths_of(tree.draft(count))
        assert len(set(found)) == count
        assert [expected[path] for path in found] == pytest.approx(tree.probabilities[:count], abs=1e-6)
    assert max(map(len, expected)) <= 6  # a seventh token ends the reply, and needs no guess
    assert tree.draft(0).top_path == lattice.chain(request_for(range(3))).tokens[: min(6, max_nodes)]


@pytest.mark.parametrize("seed", range(10))
def test_paths_carry_the_selectors_probability_of_each_token_after_the_one_before(seed):
    rng = np.random.default_rng(seed)
    lattice = random_lattice(rng)
    paths = tree_for(rng.integers(12, size=60).tolist(), lattice).paths
    for path, scored, columns in zip(paths.tokens, paths.evidence.scored, paths.evidence.columns, strict=True):
        before = 0
        for depth, (token, offered) in enumerate(zip(path, lattice.tokens.tolist(), strict=False)):
            assert scored[depth] == (before is not None)
            column = offered.index(token) if token in offered else None
            expected = 0
            if before is not None and column is not None:
                expected = np.exp(lattice.scores[depth, before, column]) / np.exp(lattice.scores[depth, before]).sum()
            assert columns[depth, 4] == pytest.approx(expected, abs=1e-3)
            before = column
        assert not scored[3:].any()


@pytest.mark.parametrize("seed", range(10))
def test_a_pass_takes_the_nodes_of_the_whole_batch_that_give_most_tokens_a_second(seed):
    rng = np.random.default_rng(seed)
    seconds = (1 + np.cumsum(rng.random(256) ** 4)).tolist()
    costs = Mock(seconds_between=lambda first, last: seconds[first - 1 : last])
    trees = [tree_for(rng.integers(8, size=20).tolist(), random_lattice(rng), max_nodes=6) for _ in range(3)]
    ranking = Ranking([*(tree.probabilities for tree in trees), []])
    count, throughput = ranking.fastest(costs, 0.5)

    def rate(counts):
        tokens = sum(sum(tree.probabilities[:count]) for tree, count in zip(trees, counts, strict=True))
        return (4 + tokens) / (0.5 + seconds[3 + sum(counts)])

    best = max(map(rate, itertools.product(range(7), repeat=3)))
    assert throughput == pytest.approx(best, rel=0.01)
    assert rate(ranking.split(count)[:3]) == pytest.approx(best, rel=0.01)


def test_the_drafter_is_credited_only_with_nodes_that_lookup_lacks():
    tree = tree_for([*range(40), 50, *range(20)], sure_of([20, 60, 61]), max_nodes=20)
    nodes = zip(paths_of(tree.draft(20)), tree.probabilities, strict=True)
    expected = [probability for path, probability in nodes if path != tuple(range(20, 20 + len(path)))]
    assert 0 < len(expected) < 20
    assert tree.added_by_source(20) == expected


def sure_of(tokens):
    """A lattice whose first column is `tokens`, and all but certain."""
    candidates = np.array([[token, 90, 91, 92] for token in tokens])
    return PairwiseCandidates(candidates, np.tile(np.float32([9, 0, 0, 0]), (len(tokens), 4, 1)))


def test_a_copy_runs_past_the_block():
    tree = tree_for([*range(40), 50, *range(20)], sure_of([20, 21, 22]))
    assert paths_of(tree.draft(12))[-1] == tuple(range(20, 32))


def test_nodes_with_zero_probability_still_make_a_tree():
    text = [*range(40), 50, *range(20)]
    hopeless = AcceptanceModel.prior(greedy=True)
    hopeless.weights[:, 0] = -1000
    paths = find_candidates(request_for(text), indexed(text), sure_of([20, 21, 22]), 30)
    draft = Tree(paths, hopeless, 30, branches=True).draft(30)
    assert len(set(paths_of(draft))) == 30
    assert NO_TOKEN not in draft.tokens


def test_without_branches_the_best_path_is_the_chain():
    copying = tree_for([*range(40), 50, *range(20)], sure_of([20, 60, 61]), max_nodes=6, branches=False).draft(6)
    assert (copying.tokens, copying.parents) == ([20, 21, 22, 23, 24, 25], [-1, 0, 1, 2, 3, 4])
    drafted = tree_for([*range(20), 3], sure_of([60, 61, 62]), branches=False).draft(3)
    assert (drafted.tokens, drafted.parents) == ([60, 61, 62], [-1, 0, 1])


def test_a_drafters_second_candidate_ranks_first_if_it_repeats_the_text():
    lattice = PairwiseCandidates(np.array([[30, 31], [40, 41]]), np.float32([[[9, 0]] * 2, [[0.1, 0]] * 2]))
    assert paths_of(tree_for([1, 2, 3], lattice).draft(2))[-1] == (30, 40)
    assert paths_of(tree_for([30, 41, 2, 3], lattice).draft(2))[-1] == (30, 41)


def test_a_wide_tree_runs_no_more_python_than_a_narrow_one():
    text = [*range(40), 50, *range(20)]
    lattice = random_lattice(np.random.default_rng(0), 7, 12)

    def lines(max_nodes):
        events = []
        before = sys.gettrace()

        def trace(frame, event, _):
            events.append(event)
            return trace

        sys.settrace(trace)
        try:
            tree = tree_for(text, lattice, max_nodes=max_nodes)
            Ranking([tree.probabilities]).fastest(CostTable(), 0)
            assert len(tree.draft(max_nodes).tokens) == max_nodes
            tree.learn(range(20, 20 + max_nodes))
        finally:
            sys.settrace(before)
        return events.count("line")

    lines(8)  # fills the caches
    assert lines(63) == lines(8)


def test_the_acceptance_model_learns_the_true_probabilities():
    rng = random.Random(0)
    model = AcceptanceModel.prior(greedy=True)
    given = []
    evidence = Evidence(np.zeros((2, 2, len(NGRAM_SIZES)), np.float32))
    evidence.add_drafter(np.log([[0.9], [0.05]]), np.full((2, 1), True))
    for _ in range(3000):
        given.append(model.predict(evidence)[:, 0])
        right = np.arange(2) == rng.choices(range(3), [0.2, 0.3, 0.5])[0]
        model.learn(evidence, (np.arange(2), np.zeros(2, int)), right - given[-1])
    assert np.mean(given[1000:], 0) == pytest.approx([0.2, 0.3], abs=0.03)


def test_only_children_of_accepted_nodes_have_an_outcome():
    tree = tree_for([1], PairwiseCandidates(np.array([[5, 6], [7, 8], [9, 10]]), np.float32([[[1, 0]] * 2] * 3)))
    (paths, depths), right = tree.outcomes([6, 7])
    found = {tuple(tree.paths.tokens[r, : d + 1].tolist()): ok for r, d, ok in zip(paths, depths, right, strict=True)}
    assert found == {(5,): False, (6,): True, (6, 7): True, (6, 8): False}
    assert len(right) == 4


def test_a_drafter_sees_the_same_noise_that_the_target_adds():
    request = request_for([0], temperature=1, seed=-5)
    tokens = np.arange(0, 200_000, 997)
    centred_gumbel = request.sampler.centred_gumbel(77, np.stack([tokens, tokens], 1)) + np.euler_gamma
    for step in (0, 1):
        assert centred_gumbel[:, step] == pytest.approx(
            request.sampler.gumbel(NoiseStream.TOKEN, 77 + step, tokens), abs=1e-3
        )
    flat = PairwiseCandidates(tokens[:112].reshape(7, 16), np.zeros((7, 16, 16), np.float32))
    assert find_candidates(request, NgramIndex(), flat, 8).top_path == flat.chain(request, rejection=False).tokens


def test_the_cost_table_finds_a_step_through_noise_stalls_and_a_change_of_pace():
    rng = random.Random(0)
    table = CostTable()

    def true(rows):
        return 0.3 * (1 + 0.02 * rows + 0.7 * (rows > 6))

    for count in range(600):
        rows = rng.randint(3, 10)
        stall = 30 if count % 40 == 0 else 1
        table.record(rows, true(rows) * (1 if count < 400 else 2) * stall * math.exp(rng.gauss(0, 0.05)))
    assert list(table.seconds_between(3, 10)) == pytest.approx([2 * true(rows) for rows in range(3, 11)], rel=0.12)


@pytest.mark.parametrize("seed", range(5))
def test_a_head_that_depends_on_the_whole_prefix_feeds_a_tree_with_the_paths_that_it_can_score(seed):
    rng = np.random.default_rng(seed)
    tokens = rng.permutation(200)[:20].reshape(5, 4)
    rows = rng.normal(size=(5, 4)).astype(np.float32)
    head = PrefixCandidates(tokens, rows[:, None].repeat(4, 1))
    request = request_for(range(3))
    top = tokens[range(5), rows.argmax(1)].tolist()
    expected = torch.from_numpy(rows).log_softmax(1).numpy()
    looked_up = np.array([[top[0], 250, *top[2:]]])
    paths, log_probabilities, scored = head.paths(request, looked_up, 7)
    assert (paths[1].tolist(), scored[0].tolist()) == (top, [True, True, False, False, False])
    totals = []
    for path, own in zip(paths[2:].tolist(), log_probabilities[2:], strict=True):
        *shared, last = (token for token in path if token != NO_TOKEN)
        assert (shared, last != top[len(shared)]) == (top[: len(shared)], True)
        assert own[len(shared)] == pytest.approx(
            expected[len(shared), tokens[len(shared)].tolist().index(last)], abs=1e-5
        )
        totals.append(own[: len(shared) + 1].sum())
    assert (len(totals), totals) == (6, sorted(totals, reverse=True))
    tree = Tree(find_candidates(request, NgramIndex(), head, 8), AcceptanceModel.prior(greedy=True), 8, branches=True)
    draft = tree.draft(8)
    assert (len(draft.tokens), draft.top_path) == (8, top)
    assert len(set(draft.parents)) < 8  # it branches
