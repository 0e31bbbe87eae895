"""Select one path through a drafter's lattice, taking the best-scoring candidate at each position in turn."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash2.backends.base import Ops
from dflash2.backends.eager.sampling import UNDECIDED, Draw, gumbel, noise_keys
from dflash2.backends.transfer import upload
from dflash2.engine.contracts import Draft, Request
from dflash2.engine.sampler import Distribution, Floats, NoiseStream, Tokens, softmax
from dflash2.speculation.drafter.network import Lattice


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
        drawn_from.append(Distribution(candidates, softmax(scores[taken] / request.sampler.temperature)))
        taken = _select(request, depth, candidates, scores[taken], rejection)
        tokens.append(int(candidates[taken]))
    return Draft.chain(tokens, drawn_from if rejection else None, drafter=True)


class DeviceWalk:
    """`walk` with shared noise for a whole batch, so that only the tokens are read back."""

    def __init__(self, ops: Ops) -> None:
        self._greedy = ops.capture(_follow)
        self._sampled = ops.capture(lambda tokens, scores, *noise: _follow(tokens, _perturbed(tokens, scores, *noise)))

    def __call__(self, requests: Sequence[Request], lattice: Lattice) -> list[list[int] | None]:
        """Each request's path, or None if its scores are not finite."""
        if all(request.sampler.greedy for request in requests):
            (paths,) = self._greedy(*lattice)
        else:
            depths = range(lattice.candidates.shape[1])
            (paths,) = self._sampled(*lattice, *_noise(requests, depths, lattice.scores.device))
        return [None if path[0] == UNDECIDED else path for path in paths.tolist()]


def select_next(
    ops: Ops, requests: Sequence[Request], depth: int, candidates: Tensor, scores: Tensor, *, rejection: bool
) -> Tensor:
    """[requests, 1]: which of [requests, k] candidates `walk` will take. Autoregressive drafters continue from it."""
    if all(request.sampler.greedy for request in requests):
        return scores.argmax(-1, keepdim=True)
    if ops.capabilities.asynchronous and not rejection:
        noise = _noise(requests, [depth], scores.device)
        return _perturbed(candidates[:, None], scores[:, None, None], *noise)[:, 0].argmax(-1)
    rows = zip(requests, candidates.cpu().numpy(), scores.cpu().numpy(), strict=True)
    taken = [[_select(request, depth, tokens, row, rejection)] for request, tokens, row in rows]
    return torch.tensor(taken, device=scores.device)


def _noise(requests: Sequence[Request], depths: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """The [requests, depths] keys of the target's noise, and each request's temperature, which is 0 if it is greedy."""
    draws = [Draw(request.sampler, len(request.tokens) + depth) for request in requests for depth in depths]
    temperatures = [0 if each.sampler.greedy else each.sampler.temperature for each in requests]
    return noise_keys(draws, device).view(len(requests), -1), upload(np.array(temperatures, np.float32), device)


def _perturbed(candidates: Tensor, scores: Tensor, keys: Tensor, temperatures: Tensor) -> Tensor:
    """A lattice's scores with the noise of each candidate, in units of logits."""
    return scores + (gumbel(keys[..., None], candidates) * temperatures[:, None, None])[:, :, None]


def _follow(candidates: Tensor, scores: Tensor) -> list[Tensor]:
    """[requests, drafts]: the greedy path's tokens."""
    first, *later = scores.argmax(-1).unbind(1)
    taken = [first[:, :1]]
    for best_after in later:
        taken.append(best_after.gather(1, taken[-1]))
    tokens = candidates.gather(2, torch.stack(taken, 1))[..., 0]
    return [tokens.masked_fill(~scores.flatten(1).sum(1, keepdim=True).isfinite(), UNDECIDED)]


def _select(request: Request, depth: int, candidates: Tokens, scores: Floats, rejection: bool) -> int:
    sampler = request.sampler
    if sampler.greedy:
        return int(scores.argmax())
    stream = NoiseStream.PROPOSAL if rejection else NoiseStream.TOKEN
    noise = sampler.gumbel(stream, len(request.tokens) + depth, candidates)
    return int((scores / sampler.temperature + noise).argmax())
