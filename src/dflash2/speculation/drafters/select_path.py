"""The selector's walk: one path through the lattice, a best step at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dflash2.core import Draft, Request
from dflash2.sampling import Distribution, Floats, NoiseStream, Tokens, softmax


class HostLattice(NamedTuple):
    """One request's lattice, on the host."""

    candidates: Tokens  # [drafts, k]
    scores: Floats  # [drafts, k before, k]

    def best(self) -> list[int]:
        """The greedy walk."""
        tokens, taken = [], 0
        for offered, choices in zip(self.candidates.tolist(), self.scores.argmax(-1).tolist(), strict=True):
            taken = choices[taken]
            tokens.append(offered[taken])
        return tokens


def walk(request: Request, paths: HostLattice, *, rejection: bool) -> Draft:
    """A sampled walk adds the very noise that the target will add, and so tends to draw what it draws.

    For `rejection` sampling it draws on its own instead, and says from which distributions.
    """
    if request.sampler.greedy:
        return Draft.chain(paths.best(), drafter=True)
    tokens, drawn_from, taken = [], [], 0
    for depth, (offered, pairs) in enumerate(zip(*paths, strict=True)):
        drawn_from.append(Distribution(offered, softmax(pairs[taken] / request.sampler.params.temperature)))
        taken = _step(request, depth, offered, pairs[taken], rejection)
        tokens.append(int(offered[taken]))
    return Draft.chain(tokens, drawn_from if rejection else None, drafter=True)


def foresee(requests: Sequence[Request], depth: int, candidates: Tensor, scores: Tensor, *, rejection: bool) -> Tensor:
    """[requests, 1]: which of its [k] candidates each walk will take, for a drafter that goes on from that token."""
    if all(request.sampler.greedy for request in requests):
        return scores.argmax(-1, keepdim=True)
    rows = zip(requests, candidates.cpu().numpy(), scores.cpu().numpy(), strict=True)
    taken = [[_step(request, depth, offered, row, rejection)] for request, offered, row in rows]
    return torch.tensor(taken, device=scores.device)


def _step(request: Request, depth: int, offered: Tokens, scores: Floats, rejection: bool) -> int:
    sampler, stream = request.sampler, NoiseStream.PROPOSAL if rejection else NoiseStream.TOKEN
    if sampler.greedy:
        return int(scores.argmax())
    noise = sampler.gumbel(stream, len(request.tokens) + depth, offered)
    return int((scores / sampler.params.temperature + noise).argmax())
