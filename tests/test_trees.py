"""Lookup, calibration and trees, each against a slow and obvious computation."""

import itertools
import math
import random

import numpy as np
import pytest

from dflash2 import SamplingParams
from dflash2.core import Request
from dflash2.proposers.calibration import Calibration, Evidence
from dflash2.proposers.costs import CostCurve
from dflash2.proposers.lookup import Index
from dflash2.proposers.tree import Tree, grow
from dflash2.proposers.walk import Paths
from dflash2.sampling import Sampler, Stream


def indexed(text):
    index = Index()
    for start in range(0, len(text), 3):
        index.extend(text[start : start + 3])
    return index


def ends_of(text, ending, *, last):
    return [end for end in range(len(ending), last + 1) if text[end - len(ending) : end] == ending]


@pytest.mark.parametrize("seed", range(60))
def test_lookup_finds_the_longest_match_and_what_followed_it_last(seed):
    rng = random.Random(seed)
    alphabet = [0, 1, 55_296, 200_000][: rng.randint(1, 4)]
    text, guessed = rng.choices(alphabet, k=rng.randint(1, 30)), []
    index = indexed(text)
    match = index.ending()
    for _ in range(8):
        whole = text + guessed
        endings = [whole[-n:] for n in range(min(len(whole), len(text)), 0, -1)]
        held = [ending for ending in endings if ends_of(text, ending, last=len(text) - (not guessed))]
        assert match.length == (len(held[0]) if held else 0)

        followers = [[text[end] for end in ends_of(text, ending, last=len(text) - 1)] for ending in endings]
        expected = {}
        for tokens in filter(None, followers):
            streak = len(list(itertools.takewhile(tokens[-1].__eq__, reversed(tokens))))
            expected.setdefault(tokens[-1], (tokens[-1], streak, len(set(tokens))))
        assert index.precedents(match) == list(expected.values())[:2]
        guessed.append(rng.choice([*alphabet, *alphabet, 7]))
        match = index.after(match, guessed[-1])


def tree_for(text, paths=None, limit=1000):
    request = Request(list(text), limit, Sampler(SamplingParams(), text, 100))
    calibrations = {drafted: Calibration.prior(greedy=True, drafted=drafted) for drafted in (False, True)}
    return Tree(request, indexed(text), calibrations, paths)


def random_paths(rng, drafts=3, k=5):
    candidates = np.array([rng.permutation(12)[:k] for _ in range(drafts)])
    return Paths(candidates, rng.normal(0, 2, (drafts, k, k)).astype(np.float32))


def path_of(tree, node):
    return (*path_of(tree, tree.parents[node]), tree.tokens[node]) if node >= 0 else ()


@pytest.mark.parametrize("seed", range(10))
def test_trees_take_the_likeliest_paths_of_the_whole_batch(seed):
    rng = np.random.default_rng(seed)
    texts = [rng.integers(8, size=20).tolist() for _ in range(3)]
    trees = [tree_for(text, random_paths(rng), limit=25) for text in texts]

    def every_chance(tree, parent, chance):
        for guess in tree.offer(0, parent):
            yield chance * guess.chance
            yield from every_chance(tree, guess, chance * guess.chance)

    expected = sorted((chance for tree in trees for chance in every_chance(tree, tree.root(), 1)), reverse=True)
    assert [chance for _, chance in itertools.islice(grow(trees, branches=True), 40)] == pytest.approx(expected[:40])
    for tree in trees:
        paths = [path_of(tree, node) for node in range(len(tree.tokens))]
        assert len(set(paths)) == len(paths)
        assert all(len(path) <= 4 for path in paths)  # a fifth token ends the reply, and needs no guess


def sure_of(tokens):
    """A lattice whose first column is `tokens`, and all but certain."""
    candidates = np.array([[token, 90, 91, 92] for token in tokens])
    return Paths(candidates, np.tile(np.float32([9, 0, 0, 0]), (len(tokens), 4, 1)))


def test_a_copy_runs_past_the_block():
    text = [*range(40), 50, *range(20)]
    tree = tree_for(text, sure_of([20, 21, 22]))
    list(itertools.islice(grow([tree], branches=True), 12))
    assert path_of(tree, 11) == tuple(range(20, 32))


def test_lookup_goes_on_from_the_drafters_tokens():
    tree = tree_for([*range(20), 50], sure_of([3, 4, 5]))
    list(itertools.islice(grow([tree], branches=False), 6))
    assert (tree.tokens, tree.parents) == ([3, 4, 5, 6, 7, 8], [-1, 0, 1, 2, 3, 4])


def test_a_calibration_comes_to_give_the_true_chances():
    rng, calibration = random.Random(0), Calibration.prior(greedy=True, drafted=True)
    guesses = [Evidence(1, 0, score, 0, 0, 0, 0, 0, 0) for score in (2, -1)]
    given = []
    for _ in range(3000):
        given.append(calibration.chances(guesses))
        right = rng.choices([0, 1, None], [0.2, 0.3, 0.5])[0]
        for i, (evidence, chance) in enumerate(zip(guesses, given[-1], strict=True)):
            calibration.learn(evidence, (i == right) - chance)
    assert np.mean(given[1000:], 0) == pytest.approx([0.2, 0.3], abs=0.03)


def test_a_drafter_sees_the_very_noise_that_the_target_adds():
    sampler, tokens = Sampler(SamplingParams(temperature=1, seed=-5), [0], 10), np.arange(0, 200_000, 997)
    luck = [sampler.luck(77, token) + np.euler_gamma for token in tokens.tolist()]
    assert luck == pytest.approx(sampler.gumbel(Stream.TOKEN, 77, tokens).tolist(), abs=1e-3)


def test_the_cost_curve_finds_a_step_through_noise_stalls_and_a_change_of_pace():
    rng, curve = random.Random(0), CostCurve()

    def true(rows):
        return 0.3 * (1 + 0.02 * rows + 0.7 * (rows > 6))

    for count in range(600):
        rows, stall = rng.randint(3, 10), 30 if count % 40 == 0 else 1
        curve.record_pass(rows, true(rows) * (1 if count < 400 else 2) * stall * math.exp(rng.gauss(0, 0.05)))
    assert curve.seconds[2:10] == pytest.approx([2 * true(rows) for rows in range(3, 11)], rel=0.12)
