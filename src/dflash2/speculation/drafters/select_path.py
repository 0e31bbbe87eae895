"""Select one path through a drafter's lattice, taking the best-scoring candidate at each position in turn."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dflash2.core import Draft, Request
from dflash2.sampling import Distribution, Floats, NoiseStream, Tokens, softmax


class HostLattice(NamedTuple):
    """One request's lattice, on the host."""

    candidates: Tokens  # [drafts, k]
    scores: Floats  # [drafts, k predecessors, k]

    def best(self) -> list[int]:
        """The greedy path."""
        tokens = []
        taken = 0
        for candidates, best_after in zip(self.candidates.tolist(), self.scores.argmax(-1).tolist(), strict=True):
            taken = best_after[taken]
            tokens.append(candidates[taken])
        return tokens


def walk(request: Request, lattice: HostLattice, *, rejection: bool) -> Draft:
    """A chain of draft tokens.

    When sampling, the drafter adds the same Gumbel noise that the target will add, and so tends to draw the same
    token. For `rejection` sampling it uses independent noise, and records the distributions that it drew from.
    """
    if request.sampler.greedy:
        return Draft.chain(lattice.best(), drafter=True)
    tokens = []
    drawn_from = []
    taken = 0
    for depth, (candidates, scores) in enumerate(zip(*lattice, strict=True)):
        drawn_from.append(Distribution(candidates, softmax(scores[taken] / request.sampler.params.temperature)))
        taken = _select(request, depth, candidates, scores[taken], rejection)
        tokens.append(int(candidates[taken]))
    return Draft.chain(tokens, drawn_from if rejection else None, drafter=True)


def select_next(
    requests: Sequence[Request], depth: int, candidates: Tensor, scores: Tensor, *, rejection: bool
) -> Tensor:
    """[requests, 1]: which of [requests, k] candidates `walk` will take. Autoregressive drafters continue from it."""
    if all(request.sampler.greedy for request in requests):
        return scores.argmax(-1, keepdim=True)
    rows = zip(requests, candidates.cpu().numpy(), scores.cpu().numpy(), strict=True)
    taken = [[_select(request, depth, tokens, row, rejection)] for request, tokens, row in rows]
    return torch.tensor(taken, device=scores.device)


def _select(request: Request, depth: int, candidates: Tokens, scores: Floats, rejection: bool) -> int:
    sampler = request.sampler
    if sampler.greedy:
        return int(scores.argmax())
    stream = NoiseStream.PROPOSAL if rejection else NoiseStream.TOKEN
    noise = sampler.gumbel(stream, len(request.tokens) + depth, candidates)
    return int((scores / sampler.params.temperature + noise).argmax())
