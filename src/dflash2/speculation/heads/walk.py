"""Walk through a drafter's candidates, taking the best one at each position in turn, on the host or on a GPU."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash2.backends.base import UNDECIDED, Ops
from dflash2.backends.transfer import upload, upload_keys
from dflash2.engine.contracts import Request
from dflash2.engine.sampler import Floats, NoiseStream, Tokens


class Lattice(NamedTuple):
    """The top-k candidates at each draft position, and each one's score after each candidate before it."""

    candidates: Tensor  # [blocks, drafts, k]
    scores: Tensor  # [blocks, drafts, k before, k]; at the first position every row follows the anchor


class DeviceWalk:
    """`Candidates.chain` with shared noise for a whole batch, so that only the tokens are read back."""

    def __init__(self, ops: Ops) -> None:
        self._greedy = ops.capture(_follow)
        self._sampled = ops.capture(lambda tokens, *rest: _follow(tokens, _perturbed(ops, tokens, *rest)))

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
    """[requests, 1]: which of [requests, k] candidates the top path takes, for a head that continues from it."""
    if all(request.sampler.greedy for request in requests):
        return scores.argmax(-1, keepdim=True)
    if ops.capabilities.asynchronous and not rejection:
        noise = _noise(requests, [depth], scores.device)
        return _perturbed(ops, candidates[:, None], scores[:, None, None], *noise)[:, 0].argmax(-1)
    rows = zip(requests, candidates.cpu().numpy(), scores.cpu().numpy(), strict=True)
    taken = [[select_on_host(request, depth, tokens, row, rejection)] for request, tokens, row in rows]
    return torch.tensor(taken, device=scores.device)


def _noise(requests: Sequence[Request], depths: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """The [requests, depths] keys of the target's noise, and each request's temperature, which is 0 if it is greedy."""
    keys = [each.sampler.draw(len(each.tokens) + depth).key for each in requests for depth in depths]
    temperatures = [0 if each.sampler.greedy else each.sampler.temperature for each in requests]
    return upload_keys(keys, device).view(len(requests), -1), upload(np.array(temperatures, np.float32), device)


def _perturbed(ops: Ops, candidates: Tensor, scores: Tensor, keys: Tensor, temperatures: Tensor) -> Tensor:
    """A lattice's scores with the noise of each candidate, in units of logits."""
    return scores + (ops.gumbel(keys[..., None], candidates) * temperatures[:, None, None])[:, :, None]


def _follow(candidates: Tensor, scores: Tensor) -> list[Tensor]:
    """[requests, drafts]: the greedy path's tokens."""
    first, *later = scores.argmax(-1).unbind(1)
    taken = [first[:, :1]]
    for best_after in later:
        taken.append(best_after.gather(1, taken[-1]))
    tokens = candidates.gather(2, torch.stack(taken, 1))[..., 0]
    return [tokens.masked_fill(~scores.flatten(1).sum(1, keepdim=True).isfinite(), UNDECIDED)]


def select_on_host(request: Request, depth: int, candidates: Tokens, scores: Floats, rejection: bool) -> int:
    sampler = request.sampler
    if sampler.greedy:
        return int(scores.argmax())
    stream = NoiseStream.PROPOSAL if rejection else NoiseStream.TOKEN
    noise = sampler.gumbel(stream, len(request.tokens) + depth, candidates)
    return int((scores / sampler.temperature + noise).argmax())
