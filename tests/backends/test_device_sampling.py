"""Sampling and the selector's walk in torch, against the host's."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.scripted import FunctionTarget, Scripted, run_all, tokens_of

from dflash2 import SamplingParams
from dflash2.backends.base import SORTED_LOGITS, UNDECIDED, Capabilities
from dflash2.backends.eager.ops import EagerOps
from dflash2.backends.eager.sampling import sample
from dflash2.engine.contracts import Draft, Request
from dflash2.engine.engine import Engine
from dflash2.engine.sampler import Sampler
from dflash2.errors import NumericalError
from dflash2.speculation.heads.candidates import PairwiseCandidates
from dflash2.speculation.heads.walk import DeviceWalk, Lattice, select_next

VOCAB = 3 * SORTED_LOGITS
GREEDY = SamplingParams()
TRUNCATED = [
    SamplingParams(temperature=1.5, top_k=1),
    SamplingParams(temperature=2, top_k=20),
    SamplingParams(temperature=0.9, top_p=0.8),
    SamplingParams(temperature=3, top_k=50, top_p=0.7, min_p=0.2),
]
WHOLE = [SamplingParams(temperature=1), SamplingParams(temperature=1e-5), SamplingParams(temperature=2, min_p=0.1)]


def seeded(params, seed):
    return Sampler(replace(params, seed=seed), [], VOCAB)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("settings", [[GREEDY], WHOLE, [GREEDY, *TRUNCATED], [GREEDY, *TRUNCATED, *WHOLE]])
def test_every_row_gets_the_hosts_token(settings, dtype):
    """In bfloat16 many logits are equal, also at a filter's edge."""
    rng = random.Random(0)
    logits = (torch.randn(150, VOCAB) * 3).to(dtype)
    logits[:, ::7] = -torch.inf
    logits[:5, 9:] = -torch.inf
    draws = [(seeded(rng.choice(settings), rng.getrandbits(64)), rng.randrange(10**6)) for _ in logits]
    expected = [sampler.choose(row, at) for row, (sampler, at) in zip(logits.float().numpy(), draws, strict=True)]
    assert sample(logits, [sampler.draw(at) for sampler, at in draws]).tolist() == expected


@pytest.mark.parametrize("params", [GREEDY, *TRUNCATED[1:3], WHOLE[0]])
def test_rows_that_are_not_finite_or_too_flat_are_left_to_the_host(params):
    logits = torch.zeros(4, VOCAB)
    logits[0, 5] = torch.nan
    logits[1, 5] = torch.inf
    logits[2] = -torch.inf
    undecided = sample(logits, [seeded(params, 0).draw(0)] * 4) == UNDECIDED
    assert undecided.tolist() == [True, True, True, params in TRUNCATED]


def test_the_walk_takes_the_hosts_path():
    ops = EagerOps()
    ops.capabilities = Capabilities(asynchronous=True)
    lattice = Lattice(torch.randint(VOCAB, (30, 7, 16)), torch.randn(30, 7, 16, 16) * 2)
    lattice.scores[-1, 3, 2, 1] = torch.nan
    for settings in ([GREEDY], [GREEDY, WHOLE[0], *TRUNCATED]):
        requests = [Request([0] * (i + 1), 99, seeded(settings[i % len(settings)], i)) for i in range(30)]
        rows = zip(requests[:-1], lattice.candidates.numpy(), lattice.scores.numpy(), strict=False)
        expected = [PairwiseCandidates(*own).chain(request, rejection=False).tokens for request, *own in rows]
        assert DeviceWalk(ops)(requests, lattice) == [*expected, None]
        step = requests, 2, lattice.candidates[:, 2], lattice.scores[:, 2, 0]
        assert torch.equal(select_next(ops, *step, rejection=False), select_next(EagerOps(), *step, rejection=False))


def engine_on(function, *, asynchronous):
    target = FunctionTarget(function, VOCAB)
    target.capabilities = Capabilities(asynchronous=asynchronous, prefill_chunk=4)
    return Engine(target, Scripted(lambda request: Draft.chain([1, 1, 2])), end_tokens={3})


def test_a_batch_of_every_kind_of_request_gets_the_hosts_tokens():
    table = torch.randn(VOCAB) + torch.tensor(np.pad([0, 12, 11, 9.0], (0, VOCAB - 4)), dtype=torch.float32)
    others = [{"frequency_penalty": 1}, {"logit_bias": {7: 11}}, {"logprobs": 2}, {"min_tokens": 9}, {"top_k": 2000}]
    settings = [GREEDY, *TRUNCATED, *WHOLE, *(SamplingParams(temperature=1, **each) for each in others)]
    settings.append(SamplingParams(temperature=9, top_p=0.9))  # too flat for the device
    requests = [([5] * (i + 1), replace(params, max_tokens=20, seed=i)) for i, params in enumerate(settings)]
    host, device = (run_all(engine_on(lambda _: table, asynchronous=each), requests) for each in (False, True))
    assert device == host
    assert sum(update.accepted for updates in device for update in updates) > 30
    assert len({tuple(tokens_of(updates)) for updates in device}) > 8


def test_logits_that_are_not_finite_end_the_request():
    with pytest.raises(NumericalError):
        run_all(engine_on(lambda _: torch.full([VOCAB], torch.nan), asynchronous=True), [([1], GREEDY)])
