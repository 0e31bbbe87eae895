"""Sampled frequencies against exact probabilities, which come from transformers' own logit processors."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from helpers.scripted import FunctionTarget, Scripted, run, run_all, tokens_of

from dflash2 import DFlash2Error, SamplingParams
from dflash2.config import options
from dflash2.engine.contracts import Draft
from dflash2.engine.engine import Engine
from dflash2.engine.sampler import NoiseStream, Sampler
from dflash2.speculation.heads.candidates import PairwiseCandidates

VOCAB = 8
SAMPLES = 3000
LOGITS = torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(1))  # by the last token
LOGITS[:, 7] = LOGITS.max(1).values + 0.3  # the target's favourite, which the drafter never offers
FILTERS = {
    "temperature": SamplingParams(temperature=0.7),
    "top-k": SamplingParams(temperature=1.3, top_k=3),
    "top-p": SamplingParams(temperature=1.0, top_p=0.8),
    "min-p": SamplingParams(temperature=1.0, min_p=0.3),
}


def exact(logits, params):
    params = params.with_defaults(options.GREEDY)
    processors = [transformers.TemperatureLogitsWarper(params.temperature), transformers.TopPLogitsWarper(params.top_p)]
    processors.insert(1, transformers.TopKLogitsWarper(params.top_k or len(logits)))
    processors.append(transformers.MinPLogitsWarper(params.min_p))
    return transformers.LogitsProcessorList(processors)(None, logits[None].double())[0].softmax(0).numpy()


def drafter(rejection):
    """A real walk over a lattice that disagrees with the target, and whose pair scores reorder it sharply."""
    candidates = np.tile(np.arange(1, 5), (3, 1))
    scores = np.random.default_rng(2).normal(size=(3, 4, 4)).astype(np.float32) * 2
    return Scripted(lambda request: PairwiseCandidates(candidates, scores).chain(request, rejection=rejection))


def misfit(params, proposer):
    """How many standard deviations the chi-square of three verified tokens lies above its expectation."""
    # The first token comes from prefill, and the last two are there to leave room for drafts.
    target = FunctionTarget(lambda text: LOGITS[text[-1]] if len(text) > 1 else torch.eye(VOCAB)[0] * 99, VOCAB)
    requests = [([0], replace(params, max_tokens=5, seed=seed)) for seed in range(SAMPLES)]
    results = run_all(Engine(target, proposer, max_requests=100, prefill_rows=100), requests)
    assert sum(update.accepted for updates in results for update in updates) > SAMPLES / 20
    counts = Counter(tuple(tokens_of(updates)[1:4]) for updates in results)

    steps = np.stack([exact(row, params) for row in LOGITS])
    replies = list(itertools.product(range(VOCAB), repeat=3))
    expected = np.array([steps[0, a] * steps[a, b] * steps[b, c] for a, b, c in replies]) * SAMPLES
    seen = np.array([counts[reply] for reply in replies])
    assert not seen[expected == 0].any()
    rare = expected < 5
    seen, expected = (np.append(each[~rare], each[rare].sum()) for each in (seen, expected))
    freedom = len(seen) - 1
    return (((seen - expected) ** 2 / np.maximum(expected, 1)).sum() - freedom) / (2 * freedom) ** 0.5


@pytest.mark.parametrize("rejection", [False, True], ids=["noise", "rejection"])
@pytest.mark.parametrize("name", FILTERS)
def test_joint_frequencies_are_the_targets(name, rejection):
    assert misfit(FILTERS[name], drafter(rejection)) < 3.5


def test_the_same_test_fails_rejection_sampling_that_shares_its_noise(monkeypatch):
    uniform = Sampler.uniform
    monkeypatch.setattr(Sampler, "uniform", lambda self, _, *rest: uniform(self, NoiseStream.PROPOSAL, *rest))
    assert misfit(FILTERS["temperature"], drafter(rejection=True)) > 6


def test_the_same_test_fails_with_other_probabilities_than_were_drawn_from():
    honest = drafter(rejection=True)

    def flattened(request):
        draft = honest.script(request)
        return replace(draft, drawn_from=[each._replace(probabilities=np.full(4, 0.25)) for each in draft.drawn_from])

    assert misfit(FILTERS["temperature"], Scripted(flattened)) > 6


@pytest.mark.parametrize("rejection", [False, True], ids=["noise", "rejection"])
def test_a_drafter_that_knows_the_distribution_is_always_accepted(rejection):
    target = FunctionTarget(lambda _: LOGITS[0], VOCAB)
    candidates = np.tile(np.arange(VOCAB), (3, 1))
    scores = np.tile(LOGITS[0].numpy(), (3, VOCAB, 1))
    proposer = Scripted(lambda request: PairwiseCandidates(candidates, scores).chain(request, rejection=rejection))
    updates = run(target, proposer, [0], SamplingParams(max_tokens=81, temperature=1.5, seed=0))
    assert [update.accepted for update in updates[1:]] == [3] * 20


@pytest.mark.parametrize("rejection", [False, True], ids=["noise", "rejection"])
def test_a_seed_repeats_beside_other_traffic_and_no_seed_does_not(target, rejection):
    seeded = SamplingParams(30, 3.0, seed=-7)
    unseeded = SamplingParams(30, 3.0)
    alone = tokens_of(run(target, drafter(rejection), [4, 5], seeded))
    traffic = [([4, 5], unseeded), ([9] * 40, unseeded), ([4, 5], seeded), ([4, 5], unseeded)]
    replies = [tokens_of(updates) for updates in run_all(Engine(target, drafter(rejection)), traffic)]
    assert replies[2] == alone
    assert replies[0] != replies[3]


@pytest.mark.parametrize("seed", range(20))
def test_filters_combine_as_in_transformers(seed):
    rng = np.random.default_rng(seed)
    choices = {"temperature": [0.3, 1.0, 2.0], "top_k": [0, 1, 20, 999], "top_p": [0.1, 0.9, 1.0], "min_p": [0.0, 0.05]}
    params = SamplingParams(**{name: rng.choice(values).item() for name, values in choices.items()})
    logits = rng.normal(size=500).astype(np.float32) * 3
    tokens, probabilities = Sampler(params, [0], 500).distribution(logits)
    expected = exact(torch.from_numpy(logits), params)
    assert tokens.tolist() == expected.nonzero()[0].tolist()
    assert probabilities == pytest.approx(expected[tokens], rel=1e-4)


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        ({}, [1, 1, 1, 1, 1, 1]),
        ({"presence_penalty": 1.5}, [1, 2, 1, 1, 1, 1]),
        ({"frequency_penalty": 0.6}, [1, 1, 2, 1, 2, 1]),
        ({"repetition_penalty": 4.0}, [2, 3, 1, 1, 1, 1]),  # it alone counts the prompt
    ],
)
def test_penalties_count_accepted_drafts_and_never_rejected_ones(penalty, expected):
    target = FunctionTarget(lambda _: torch.tensor([-1.0, 4.0, 3.0, 1.4]), 4)
    for proposer in (None, Scripted(lambda _: Draft.chain([1] * 4)), Scripted(lambda _: Draft.chain([2] * 4))):
        assert tokens_of(run(target, proposer, [1], SamplingParams(max_tokens=6, **penalty))) == expected


@pytest.mark.parametrize(
    "bad",
    [
        *({"max_tokens": value} for value in (0, 2.5, True)),
        *({"temperature": value} for value in (-1, float("nan"), "hot")),
        *({"stop": value} for value in ("", [""], [1], 5, ["x"] * 65)),
        *({"top_p": 0}, {"top_p": 1.1}, {"top_k": -1}, {"min_p": 2}, {"seed": "1"}),
        *({"repetition_penalty": 0}, {"presence_penalty": float("inf")}),
    ],
    ids=lambda bad: str(bad)[:30],
)
def test_a_bad_setting_is_refused_by_name(bad):
    with pytest.raises(DFlash2Error, match=next(iter(bad))):
        SamplingParams(**bad)


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"min_p": 1e-4}, {"top_k": 3}])
def test_passing_over_the_long_shots_changes_no_draw(options):
    logits = np.random.default_rng(0).normal(-8.5, 0.7, 5000).astype(np.float32)
    tokens = []
    logits[7] = 0
    sampler = Sampler(SamplingParams(temperature=1, seed=1, **options), [0], len(logits))
    kept = sampler.distribution(logits).tokens
    for position in range(300):
        tokens.append(sampler.choose(logits, position))
        assert tokens[-1] == kept[(logits[kept] + sampler.gumbel(NoiseStream.TOKEN, position, kept)).argmax()]
    assert (logits[tokens] < -7).sum() > 50 or "top_k" in options
