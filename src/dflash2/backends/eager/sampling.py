"""Sampling in torch, so that logits stay on a GPU. `Sampler` defines the result, and its noise is keyed alike."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash2.backends.transfer import upload
from dflash2.engine.sampler import GOLDEN_GAMMA, SPLITMIX_ROUNDS, NoiseStream, Sampler

UNDECIDED = -1  # in place of a token, where the host must look at the row itself
CANDIDATES = 1024  # top-k and top-p sort only so many of a row's best logits
_ROWS_AT_ONCE = 64  # noise for a whole vocabulary takes about 30 bytes a token


class Draw(NamedTuple):
    """One token to sample."""

    sampler: Sampler
    position: int


def can_sample(sampler: Sampler) -> bool:
    """Penalties depend on the accepted path, which only the host knows."""
    return not sampler.adjusts_logits and (sampler.greedy or sampler.top_k < CANDIDATES)


def sample(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """[rows]: what `Sampler.choose` takes from each of [rows, vocab] logits. It reads nothing back from the device.

    A row is `UNDECIDED` if its logits are not finite, or if its filters keep more than `CANDIDATES` tokens.
    """
    best, tokens = logits.max(1)
    for first in range(0, len(draws), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        if not all(draw.sampler.greedy for draw in draws[rows]):
            tokens[rows] = _sample_rows(logits[rows], best[rows, None], tokens[rows], draws[rows])
    return tokens.masked_fill_(~best.isfinite(), UNDECIDED)


def noise_keys(draws: Sequence[Draw], device: torch.device) -> Tensor:
    """[draws]: the key of each one's noise, as int64."""
    keys = np.array([sampler.key(NoiseStream.TOKEN, position) for sampler, position in draws], np.uint64)
    return upload(keys.view(np.int64), device)


def gumbel(keys: Tensor, tokens: Tensor) -> Tensor:
    """`Sampler.gumbel` for keys and tokens that broadcast. Torch has no arithmetic on uint64, and int64 wraps alike."""
    bits = tokens * _signed(GOLDEN_GAMMA) + keys
    for shift, factor in SPLITMIX_ROUNDS:
        bits ^= _shift_right(bits, shift)
        bits *= _signed(factor)
    bits ^= _shift_right(bits, 31)
    fractions = _shift_right(bits, 1).float().mul_(2**-63).clamp_(2**-64, 1 - 2**-24)
    return fractions.neg_().log1p_().neg_().log_().neg_()


def _sample_rows(logits: Tensor, best: Tensor, likeliest: Tensor, draws: Sequence[Draw]) -> Tensor:
    samplers = [draw.sampler for draw in draws]
    settings = upload(np.array([_settings(sampler) for sampler in samplers], np.float32), logits.device)
    temperature, cutoff, top_k, top_p, greedy = settings.T[..., None]
    scores = (logits.float() - best).div_(temperature)
    tokens = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
    undecided = None
    truncated = [each.top_k > 0 or each.top_p < 1 for each in samplers if not each.greedy]
    if any(truncated):
        candidates = logits.topk(min(CANDIDATES, logits.shape[1])).indices
        lowest, undecided = _lowest_kept(scores, scores.gather(1, candidates), top_k.long(), top_p)
        cutoff = cutoff.maximum(lowest)
        if all(truncated):
            scores = scores.gather(1, candidates)
            tokens = candidates
    noisy = gumbel(noise_keys(draws, logits.device)[:, None], tokens).add_(scores)
    drawn = tokens.gather(1, noisy.masked_fill_(scores < cutoff, -math.inf).argmax(1, keepdim=True))
    if undecided is not None and logits.shape[1] > CANDIDATES:
        drawn.masked_fill_(undecided, UNDECIDED)
    return torch.where(greedy[:, 0] > 0, likeliest, drawn[:, 0])


def _settings(sampler: Sampler) -> tuple[float, ...]:
    if sampler.greedy:
        return 1, 0, 0, 1, True
    return sampler.temperature, sampler.log_min_p, sampler.top_k, sampler.top_p, False


def _lowest_kept(scores: Tensor, candidates: Tensor, top_k: Tensor, top_p: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, 1]: the lowest score that top-k and then top-p keep, and whether they reach past the sorted candidates."""
    last = candidates.shape[1] - 1
    kth = candidates.gather(1, (top_k - 1).clamp(0, last)).masked_fill_(top_k == 0, -math.inf)
    total = scores.exp().masked_fill_(scores < kth, 0).sum(1, keepdim=True)
    short = (candidates.exp().cumsum(1) < top_p * total).sum(1, keepdim=True)
    nucleus = candidates.gather(1, short.clamp_(max=last)).masked_fill_(top_p == 1, -math.inf)
    lowest = kth.maximum(nucleus)
    return lowest, (lowest <= candidates[:, -1:]) & (lowest > -math.inf)


def _shift_right(bits: Tensor, shift: int) -> Tensor:
    """With zeros shifted in, whatever the sign."""
    return (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
