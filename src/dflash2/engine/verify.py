"""The two verification rules. Each gives the token that follows a node; the walk is the same for both."""

import numpy as np

from dflash2.core import Draft
from dflash2.sampling import Distribution, Floats, NoiseStream, Sampler


def next_token(sampler: Sampler, logits: Floats, position: int, draft: Draft, node: int) -> int:
    """The reply's token at `position`, given the target's logits at `node` of the draft (-1: the root).

    Under shared noise it is simply the token that plain decoding would choose. The draft only
    decides whether the logits for the position after it are already known.
    """
    child = node + 1
    if draft.drawn_from and child < len(draft.tokens):
        return _accept_or_correct(sampler, logits, position, draft.tokens[child], draft.drawn_from[child])
    return sampler.choose(logits, position)


def _accept_or_correct(sampler: Sampler, logits: Floats, position: int, guess: int, proposal: Distribution) -> int:
    """Keep `guess` with probability min(1, p / q); otherwise draw from max(p - q, 0), renormalised."""
    target = sampler.distribution(logits)
    p, q = np.zeros((2, len(logits)))
    p[target.tokens], q[proposal.tokens] = target.probabilities, proposal.probabilities
    residual = p - q
    tokens = (residual > 0).nonzero()[0]
    draw = sampler.uniform(NoiseStream.ACCEPTANCE, position, np.zeros(1, np.int64))[0]
    if draw * q[guess] < p[guess] or not len(tokens):
        return guess
    return int(tokens[(np.log(residual[tokens]) + sampler.gumbel(NoiseStream.CORRECTION, position, tokens)).argmax()])
