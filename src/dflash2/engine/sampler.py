"""From logits to a token: penalties, filters, and draws whose noise is a pure function of the seed."""

import math
import secrets
from collections.abc import Iterable, Sequence
from enum import IntEnum
from functools import cache
from typing import NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from dflash2.backends.base import GOLDEN_GAMMA, SORTED_LOGITS, SPLITMIX_ROUNDS, Draw
from dflash2.config.options import SamplingParams
from dflash2.errors import DFlash2Error

Floats = NDArray[np.floating]
Tokens = NDArray[np.integer]

_GREEDY_BELOW = 1e-6  # below this temperature, scores would overflow and the draw is greedy anyway
_Bits = TypeVar("_Bits", int, NDArray[np.uint64])


class NoiseStream(IntEnum):
    """Independent sources of noise for one position."""

    TOKEN = 0  # the target's own sample; a drafter may use the same noise
    PROPOSAL = 1  # the other three serve rejection sampling
    ACCEPTANCE = 2
    CORRECTION = 3


class Distribution(NamedTuple):
    tokens: Tokens
    probabilities: Floats


class Logprobs(NamedTuple):
    """The target's own log probabilities at one position, before any penalty, temperature, filter or grammar."""

    chosen: float
    top: dict[int, float]  # the likeliest first

    @classmethod
    def of(cls, logits: Floats, token: int, count: int) -> Self:
        scores = logits - logits.max()
        scores -= np.log(np.exp(scores).sum())
        best = np.argpartition(-scores, min(count, len(scores) - 1))[:count].tolist() if count else []
        return cls(float(scores[token]), {i: float(scores[i]) for i in sorted(best, key=lambda i: (-scores[i], i))})


def softmax(scores: Floats) -> Floats:
    weights = np.exp(scores.astype(np.float64) - scores.max())
    return weights / weights.sum()


class Sampler:
    """Samples one request's tokens by the Gumbel-max trick. Call `count` with each one, for the penalties."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int], vocab_size: int) -> None:
        self.params = params
        self.temperature = params.temperature or 0.0
        self.greedy = self.temperature < _GREEDY_BELOW
        self.top_k = params.top_k or 0
        self.top_p = params.top_p or 1.0
        self.log_min_p = math.log(params.min_p) if params.min_p else -math.inf
        self._seed = _splitmix64(secrets.randbits(64) if params.seed is None else params.seed % 2**64)
        self._counts: Floats | None = None
        if params.repetition_penalty not in (None, 1) or params.presence_penalty or params.frequency_penalty:
            self._counts = np.zeros(vocab_size, np.float32)
            self._prompt = np.unique(prompt)
        self._biases: Floats | None = None
        if params.logit_bias:
            check_tokens(params.logit_bias, vocab_size, "logit_bias")
            self._biases = np.zeros(vocab_size, np.float32)
            self._biases[list(params.logit_bias)] = list(params.logit_bias.values())

    @property
    def runs_on_device(self) -> bool:
        """Whether `Ops.sample` can stand in for `choose`. Penalties depend on the accepted path, so they cannot."""
        return self._counts is None and self._biases is None and (self.greedy or self.top_k < SORTED_LOGITS)

    def draw(self, position: int) -> Draw:
        """What `Ops.sample` needs to take the token that `choose` would."""
        if self.greedy:
            return Draw()
        key = self.key(NoiseStream.TOKEN, position)
        return Draw(False, self.temperature, self.log_min_p, self.top_k, self.top_p, key)

    def count(self, token: int) -> None:
        if self._counts is not None:
            self._counts[token] += 1

    def choose(self, logits: Floats, position: int) -> int:
        """The token at `position`. It depends on nothing a drafter does."""
        if self.greedy:
            return int(self._penalised(logits).argmax())
        scores, cutoff = self._scores_and_cutoff(logits)
        kept = scores >= cutoff
        if np.count_nonzero(kept) > len(scores) / 8:
            kept &= self._contenders(scores, position)
        tokens = kept.nonzero()[0]
        return int(tokens[(scores[tokens] + self.gumbel(NoiseStream.TOKEN, position, tokens)).argmax()])

    def margin(self, logits: Floats, position: int, first: int, second: int) -> float:
        """The gap between two tokens' scores at `position`, noise included, in units of logits."""
        pair = np.array([first, second])
        scores = self._penalised(logits)[pair]
        if not self.greedy:
            scores = scores + self.temperature * self.gumbel(NoiseStream.TOKEN, position, pair)
        return float(abs(scores[0] - scores[1]))

    def distribution(self, logits: Floats) -> Distribution:
        """What `choose` draws from, in order of token id."""
        scores, cutoff = self._scores_and_cutoff(logits)
        tokens = (scores >= cutoff).nonzero()[0]
        return Distribution(tokens, softmax(scores[tokens]))

    def key(self, stream: NoiseStream, position: int) -> int:
        """64 bits, from which each token's noise is hashed."""
        return _splitmix64((self._seed + position * len(NoiseStream) + stream) % 2**64)

    def uniform(self, stream: NoiseStream, position: int, tokens: Tokens) -> Floats:
        """A number in (0, 1) for each token, fixed by the seed, the stream, the position and the token."""
        return _uniform(self.key(stream, position), tokens)

    def gumbel(self, stream: NoiseStream, position: int, tokens: Tokens) -> Floats:
        """Noise such that the largest of score plus noise is an exact draw from the scores' softmax."""
        return _gumbel(self.uniform(stream, position, tokens))

    def centred_gumbel(self, start: int, tokens: Tokens) -> Floats:
        """The noise that the target will add to [..., positions] tokens from `start` on, scaled and centred on zero."""
        keys = np.array([self.key(NoiseStream.TOKEN, start + step) for step in range(tokens.shape[-1])], np.uint64)
        return (_gumbel(_uniform(keys, tokens)) - np.euler_gamma) * min(1, self.temperature)

    def _noise(self, position: int, token: int) -> float:
        """`gumbel` for one token, without the cost of arrays."""
        bits = _splitmix64((token * GOLDEN_GAMMA + self.key(NoiseStream.TOKEN, position)) % 2**64)
        return -math.log(-math.log1p(-min(max(bits / 2**64, 2**-64), 1 - 2**-24)))

    def _contenders(self, scores: Floats, position: int) -> NDArray[np.bool_]:
        """[vocab]: the tokens whose noise could lift them over the token with the best score.

        Gumbel noise is less than -log(u) for its uniform number u, so comparing u with a threshold rules out
        nearly the whole vocabulary without a logarithm.
        """
        bits = _splitmix64(_token_keys(len(scores)) + self.key(NoiseStream.TOKEN, position))
        bits >>= 33
        thresholds = np.exp(scores + np.float32(math.log(1.01 * 2**31) - self._noise(position, int(scores.argmax()))))
        return bits.astype(np.int32).astype(np.float32) <= thresholds

    def _penalised(self, logits: Floats) -> Floats:
        if self._biases is not None:
            logits = logits + self._biases
        if self._counts is None:
            return logits
        params = self.params
        logits = logits.copy()
        generated = self._counts.nonzero()[0]
        seen = np.concatenate([self._prompt, generated])
        repetition = params.repetition_penalty or 1
        logits[seen] *= np.where(logits[seen] > 0, 1 / repetition, repetition)
        logits[generated] -= (params.presence_penalty or 0) + (params.frequency_penalty or 0) * self._counts[generated]
        return logits

    def _scores_and_cutoff(self, logits: Floats) -> tuple[Floats, float]:
        """Logits over temperature, with the best at zero, and the lowest score that passes the filters."""
        logits = self._penalised(logits)
        scores = (logits - logits.max()) / np.float32(self.temperature)
        cutoff = self.log_min_p
        best = scores
        if 0 < self.top_k < len(scores):
            best = scores[scores >= np.partition(scores, -self.top_k)[-self.top_k]]
            cutoff = max(cutoff, best.min())
        if self.top_p < 1:
            cutoff = max(cutoff, _top_p_cutoff(best, self.top_p))
        return scores, cutoff


def _top_p_cutoff(scores: Floats, top_p: float) -> float:
    """The score at which the best tokens reach `top_p` of the probability. The long tail is never sorted."""
    weights = np.exp(scores)
    total = float(weights.sum(dtype=np.float64))
    # All the tokens below this weight together hold less than what is to be left out.
    best = np.sort(scores[weights >= (1 - top_p) * total / len(scores) / 2])[::-1]
    reached = np.exp(best).cumsum(dtype=np.float64).searchsorted(top_p * total)
    return float(best[min(int(reached), len(best) - 1)])


def check_tokens(tokens: Iterable[int], vocab_size: int, name: str) -> None:
    if outside := [token for token in tokens if not 0 <= token < vocab_size]:
        raise DFlash2Error(f"{name} holds token {outside[0]}. This model's ids run from 0 to {vocab_size - 1}.")


def _uniform(keys: int | NDArray[np.uint64], tokens: Tokens) -> Floats:
    bits = tokens.astype(np.uint64) * GOLDEN_GAMMA
    bits += keys
    bits = _splitmix64(bits)
    fractions = (bits >> 1).view(np.int64).astype(np.float32) * np.float32(2**-63)
    return np.minimum(np.maximum(fractions, 2**-64), 1 - 2**-24)  # quicker than `clip` on small arrays


def _gumbel(fractions: Floats) -> Floats:
    """Gumbel noise from uniform fractions. Those near zero give the largest noise, since floats are densest there."""
    return -np.log(-np.log1p(-fractions))


@cache
def _token_keys(vocab_size: int) -> NDArray[np.uint64]:
    return np.arange(vocab_size, dtype=np.uint64) * np.uint64(GOLDEN_GAMMA)


def _splitmix64(bits: _Bits) -> _Bits:
    """The SplitMix64 finaliser. It overwrites an array."""
    for shift, factor in SPLITMIX_ROUNDS:
        bits ^= bits >> shift
        bits *= factor
        if isinstance(bits, int):
            bits %= 2**64
    bits ^= bits >> 31
    return bits
