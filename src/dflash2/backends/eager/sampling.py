"""Sampling in torch, so that logits stay on a GPU. The engine's `Sampler` defines the result."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dflash2.backends.base import GOLDEN_GAMMA, SORTED_LOGITS, SPLITMIX_ROUNDS, UNDECIDED, Draw
from dflash2.backends.transfer import upload, upload_keys

_ROWS_AT_ONCE = 64  # noise for a whole vocabulary takes about 30 bytes a token


def sample(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    best, tokens = logits.max(1)
    for first in range(0, len(draws), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        if not all(draw.greedy for draw in draws[rows]):
            tokens[rows] = _sample_rows(logits[rows], best[rows, None], tokens[rows], draws[rows])
    return tokens.masked_fill_(~best.isfinite(), UNDECIDED)


def gumbel(keys: Tensor, tokens: Tensor) -> Tensor:
    """SplitMix64, as on the host. Torch has no arithmetic on uint64, and int64 wraps in the same way."""
    bits = tokens * _signed(GOLDEN_GAMMA) + keys
    for shift, factor in SPLITMIX_ROUNDS:
        bits ^= _shift_right(bits, shift)
        bits *= _signed(factor)
    bits ^= _shift_right(bits, 31)
    fractions = _shift_right(bits, 1).float().mul_(2**-63).clamp_(2**-64, 1 - 2**-24)
    return fractions.neg_().log1p_().neg_().log_().neg_()


def _sample_rows(logits: Tensor, best: Tensor, likeliest: Tensor, draws: Sequence[Draw]) -> Tensor:
    settings = upload(np.array([draw[:-1] for draw in draws], np.float32), logits.device)
    greedy, temperature, cutoff, top_k, top_p = settings.T[..., None]
    scores = (logits.float() - best).div_(temperature)
    tokens = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
    undecided = None
    truncated = [each.top_k > 0 or each.top_p < 1 for each in draws if not each.greedy]
    if any(truncated):
        candidates = logits.topk(min(SORTED_LOGITS, logits.shape[1])).indices
        lowest, undecided = _lowest_kept(scores, scores.gather(1, candidates), top_k.long(), top_p)
        cutoff = cutoff.maximum(lowest)
        if all(truncated):
            scores = scores.gather(1, candidates)
            tokens = candidates
    noisy = gumbel(upload_keys([draw.key for draw in draws], logits.device)[:, None], tokens).add_(scores)
    drawn = tokens.gather(1, noisy.masked_fill_(scores < cutoff, -math.inf).argmax(1, keepdim=True))
    if undecided is not None and logits.shape[1] > SORTED_LOGITS:
        drawn.masked_fill_(undecided, UNDECIDED)
    return torch.where(greedy[:, 0] > 0, likeliest, drawn[:, 0])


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
