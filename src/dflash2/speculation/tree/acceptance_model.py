"""From the evidence for each guess to its chance of being right, learned as a reply goes."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from dflash2.core import MAX_DRAFT_NODES
from dflash2.sampling import Floats
from dflash2.speculation.ngram import LENGTHS

Guesses = tuple[NDArray[np.intp], ...]  # their routes, and their depths

# The columns of evidence, and of its weights.
_CONSTANT, _DEPTH, _LUCK, _LOG_PROBABILITY, _PROBABILITY = range(5)
_WITH = slice(5, 5 + len(LENGTHS))  # how often the text holds each stretch that ends with the guess
_BEFORE = slice(_WITH.stop, _WITH.stop + len(LENGTHS))  # and each that ends just before it

# Where the weights start, by whether a reply is greedy and whether the drafter has scored the guess.
# scripts/fit_calibration.py fits such weights on training prompts.
_PRIORS = {
    (True, True): (
        (-2.78, 0.25, 0, 0.05, 3.9),
        (0.07, 0.56, 1.29, 1.46, 1.78, 2.25, 2.43),
        (-0.16, -0.49, -0.11, -0.67, -0.66, -1.09, -0.81),
    ),
    (True, False): (
        (-0.98, 0.4, 0, 0, 0),
        (0.17, 0.47, 2.05, 1, 1.62, 2.73, 3.93),
        (-0.37, -0.79, -0.16, -0.95, -0.55, -1.72, -1.12),
    ),
    (False, True): (
        (-2.82, 0.22, 0, 0.09, 3.45),
        (0.19, 0.67, 1.34, 1.37, 1.65, 2.24, 2.08),
        (-0.24, -0.37, -0.11, -0.32, -0.4, -0.82, -0.52),
    ),
    (False, False): (
        (-1.25, 0.39, 0.3, 0, 0),
        (0.3, 0.68, 1.88, 1.23, 1, 2.95, 3.42),
        (-0.59, -0.72, -0.33, -0.37, 0.13, -1.24, -0.97),
    ),
}
_RATES = np.array([0.06, 0.005, 0.01, 0.005, 0.06, *[0.006] * (2 * len(LENGTHS))], np.float32)
_INHERITED = 0.25  # how far the shared weights move towards those of a request that ends
_REMOTENESS = np.log1p(np.arange(MAX_DRAFT_NODES, dtype=np.float32))


class Evidence:
    """What speaks for each of [routes, depth] guesses, if the guess before it is right. `counts` are the index's."""

    def __init__(self, counts: Floats) -> None:
        counts = np.log1p(counts)
        routes, depth = len(counts), counts.shape[1] - 1
        self.scored = np.zeros((routes, depth), np.intp)
        self.columns = columns = np.zeros((routes, depth, _BEFORE.stop), np.float32)
        columns[..., _CONSTANT], columns[..., _DEPTH] = 1, _REMOTENESS[:depth]
        columns[..., _WITH], columns[..., _BEFORE] = counts[:, 1:], counts[:, :-1]

    def add_luck(self, centred_gumbel: Floats) -> None:
        self.columns[..., _LUCK] = centred_gumbel

    def add_drafter(self, log_probabilities: Floats, scored: NDArray[np.bool_]) -> None:
        drafts = scored.shape[1]
        self.scored[:, :drafts] = scored
        self.columns[:, :drafts, _LOG_PROBABILITY] = (2 + log_probabilities) * scored  # about zero on average
        self.columns[:, :drafts, _PROBABILITY] = np.exp(log_probabilities) * scored


class AcceptanceModel:
    """Two logistic models: for the guesses that the drafter has not scored, and for those that it has."""

    def __init__(self, weights: Floats) -> None:
        self.weights = weights.copy()

    @classmethod
    def prior(cls, *, greedy: bool) -> Self:
        return cls(np.array([np.concatenate(_PRIORS[greedy, scored]) for scored in (False, True)], np.float32))

    def chances(self, evidence: Evidence) -> Floats:
        scores = np.vecdot(self.weights.take(evidence.scored, 0), evidence.columns)
        return 0.5 + 0.5 * np.tanh(scores / 2)  # the logistic function, in a form that cannot overflow

    def learn(self, evidence: Evidence, guesses: Guesses, surprises: Floats) -> None:
        """A surprise is 1 if the guess was right and 0 if not, less the chance that it was given."""
        np.add.at(self.weights, evidence.scored[guesses], surprises[:, None] * _RATES * evidence.columns[guesses])

    def inherit(self, other: Self) -> None:
        self.weights += _INHERITED * (other.weights - self.weights)
