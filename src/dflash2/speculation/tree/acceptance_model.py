"""Predict each draft token's acceptance probability, with a logistic model that learns during decoding."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dflash2.engine.contracts import MAX_DRAFT_NODES
from dflash2.engine.sampler import Floats
from dflash2.speculation import tuning
from dflash2.speculation.lookup.ngram import NGRAM_SIZES
from dflash2.speculation.lookup.successors import FEATURES

NodeIndices = tuple[NDArray[np.intp], ...]  # the paths and the depths of some draft tokens

# The columns of the model's input, and of its weights.
_BIAS, _DEPTH, _NOISE, _LOG_PROBABILITY, _PROBABILITY = range(5)
_COUNTS_WITH = slice(5, 5 + len(NGRAM_SIZES))  # of the n-grams that end with the draft token
_COUNTS_BEFORE = slice(_COUNTS_WITH.stop, _COUNTS_WITH.stop + len(NGRAM_SIZES))  # of those that end just before it
_SUCCESSORS = slice(_COUNTS_BEFORE.stop, _COUNTS_BEFORE.stop + 2 * FEATURES)  # rejected rows', then training replies'

# The initial weights, by whether decoding is greedy and whether the drafter has scored the token.
# scripts/fit_calibration.py fits such weights on training prompts. The first three rows of each are from a fit without
# successor tables, since a published drafter has no n-grams, and a GPU no rejected rows.
_PRIORS = {
    (True, True): (
        (-2.78, 0.25, 0, 0.05, 3.9),
        (0.07, 0.56, 1.29, 1.46, 1.78, 2.25, 2.43),
        (-0.16, -0.49, -0.11, -0.67, -0.66, -1.09, -0.81),
        (0.51, 0.27, -0.03, 0.51, 0.27, -0.03, -0.35, -0.25, -0.34),
        (-0.33, -0.16, 0.44, 0.81, 1.24, 1.19, -0.1, -0.42, -0.44),
    ),
    (True, False): (
        (-0.98, 0.4, 0, 0, 0),
        (0.17, 0.47, 2.05, 1, 1.62, 2.73, 3.93),
        (-0.37, -0.79, -0.16, -0.95, -0.55, -1.72, -1.12),
        (0.13, -0.03, -0.21, 0.13, -0.03, -0.21, 0.05, -0.57, 0.32),
        (-0.24, 0.41, 0.35, 1.04, 1.07, 1.69, 0.43, -1.11, -0.46),
    ),
    (False, True): (
        (-2.82, 0.22, 0, 0.09, 3.45),
        (0.19, 0.67, 1.34, 1.37, 1.65, 2.24, 2.08),
        (-0.24, -0.37, -0.11, -0.32, -0.4, -0.82, -0.52),
        (0.56, 0.17, 0.26, 0.56, 0.17, 0.26, -0.35, -0.21, -0.27),
        (-0.33, 0.04, 0.3, 0.84, 0.99, 1.03, -0.12, -0.3, -0.37),
    ),
    (False, False): (
        (-1.25, 0.39, 0.3, 0, 0),
        (0.3, 0.68, 1.88, 1.23, 1, 2.95, 3.42),
        (-0.59, -0.72, -0.33, -0.37, 0.13, -1.24, -0.97),
        (0.11, -0.24, -0.04, 0.11, -0.24, -0.04, -0.68, -0.31, -0.52),
        (0.62, -0.62, 0.42, 1.34, 0.79, 1.2, 0.52, 0.31, -0.71),
    ),
}
_LEARNING_RATES = np.array([0.06, 0.005, 0.01, 0.005, 0.06, *[0.006] * (_SUCCESSORS.stop - 5)], np.float32)
_LOG_DEPTHS = np.log1p(np.arange(MAX_DRAFT_NODES, dtype=np.float32))


class Evidence:
    """The acceptance model's input for [paths, depth] draft tokens. `counts` comes from `NgramIndex.counts`.

    Attributes:
        columns: [paths, depth, inputs].
        scored: [paths, depth], 1 where the drafter has scored the token and 0 elsewhere.
    """

    def __init__(self, counts: Floats) -> None:
        counts = np.log1p(counts)
        shape = len(counts), counts.shape[1] - 1
        self.scored = np.zeros(shape, np.intp)
        self.columns = np.zeros((*shape, _SUCCESSORS.stop), np.float32)
        self.columns[..., _BIAS] = 1
        self.columns[..., _DEPTH] = _LOG_DEPTHS[: shape[1]]
        self.columns[..., _COUNTS_WITH] = counts[:, 1:]
        self.columns[..., _COUNTS_BEFORE] = counts[:, :-1]

    def add_noise(self, centred_gumbel: Floats) -> None:
        """The Gumbel noise that the target's sampler will add to each token's logit."""
        self.columns[..., _NOISE] = centred_gumbel

    def add_successors(self, features: Sequence[Floats]) -> None:
        """From `Successors.features`, of one table or of both."""
        for first, own in zip(range(_SUCCESSORS.start, _SUCCESSORS.stop, FEATURES), features, strict=False):
            self.columns[..., first : first + FEATURES] = own

    def add_drafter(self, log_probabilities: Floats, scored: NDArray[np.bool_]) -> None:
        """Both are [paths, drafts]."""
        drafts = scored.shape[1]
        self.scored[:, :drafts] = scored
        self.columns[:, :drafts, _LOG_PROBABILITY] = (2 + log_probabilities) * scored  # about zero on average
        self.columns[:, :drafts, _PROBABILITY] = np.exp(log_probabilities) * scored


class AcceptanceModel:
    """`weights` is [2, inputs]: one row for tokens that the drafter has not scored, and one for those that it has."""

    def __init__(self, weights: Floats) -> None:
        self.weights = weights.copy()

    @classmethod
    def prior(cls, *, greedy: bool) -> Self:
        return cls(np.array([np.concatenate(_PRIORS[greedy, scored]) for scored in (False, True)], np.float32))

    def predict(self, evidence: Evidence) -> Floats:
        """[paths, depth]: the probability that each token is accepted, given that its parent is."""
        logits = np.vecdot(self.weights.take(evidence.scored, 0), evidence.columns)
        return 0.5 + 0.5 * np.tanh(logits / 2)  # the logistic function, in a form that cannot overflow

    def learn(self, evidence: Evidence, nodes: NodeIndices, errors: Floats) -> None:
        """One gradient step. An error is the outcome (1 if accepted, else 0) minus the predicted probability."""
        np.add.at(self.weights, evidence.scored[nodes], errors[:, None] * _LEARNING_RATES * evidence.columns[nodes])

    def merge(self, other: Self) -> None:
        """Take over part of what a finished request's copy has learned."""
        self.weights += tuning.MERGE_RATE * (other.weights - self.weights)
