"""From the evidence for each guess to its chance of being right, learned as a reply goes."""

import math
from collections.abc import Sequence
from operator import mul
from typing import NamedTuple, Self


class Evidence(NamedTuple):
    """What speaks for a token after a node of the tree. The same fields also hold the weight of each."""

    constant: float
    depth: float  # log of the node's depth, plus one
    drafter: float  # log of the drafter's probability, plus 2
    match: float  # log of the length of the match that it would make, plus one
    copy: float  # 1 if it followed the longest match last time; the next three are 0 if not
    copy_match: float  # `match` again
    streak: float  # log of how many times in a row it followed
    variety: float  # log of how many different tokens followed
    luck: float  # the noise that the target will add to its logit


# Where the weights start, by whether a reply is greedy and whether the drafter has scored the node.
# They were fitted on training prompts for the bundled drafter.
_PRIORS = {
    (True, True): Evidence(-1.58, 0.15, 0.48, 1.17, 0.12, 0.92, 1.02, -0.82, 0),
    (True, False): Evidence(-2.58, 0.22, 0, 1, 0.28, 0.58, 1.1, -1.09, 0),
    (False, True): Evidence(-2.03, -0.04, 0.41, 1.36, 0.42, 0.73, 0.78, -0.94, 0.35),
    (False, False): Evidence(-3.01, 0.18, 0, 1.12, 0.76, 0.37, 0.98, -1.17, 0.31),
}
_RATES = Evidence(0.06, 0.005, 0.02, 0.005, 0.02, 0.005, 0.005, 0.005, 0.01)
_INHERITED = 0.25  # of what a request has learned, for the requests after it


class Calibration:
    """A softmax over a node's guesses and "none of them", whose score is zero."""

    def __init__(self, weights: Sequence[float]) -> None:
        self.weights = list(weights)

    @classmethod
    def prior(cls, *, greedy: bool, drafted: bool) -> Self:
        return cls(_PRIORS[greedy, drafted])

    def chances(self, guesses: Sequence[Evidence]) -> list[float]:
        odds = [math.exp(min(20, sum(map(mul, self.weights, evidence)))) for evidence in guesses]
        total = 1 + sum(odds)
        return [each / total for each in odds]

    def learn(self, evidence: Evidence, surprise: float) -> None:
        """`surprise` is 1 if the guess was right and 0 if not, less the chance that it was given."""
        self.weights = [w + surprise * rate * x for w, rate, x in zip(self.weights, _RATES, evidence, strict=True)]

    def inherit(self, other: Self) -> None:
        self.weights = [w + _INHERITED * (theirs - w) for w, theirs in zip(self.weights, other.weights, strict=True)]
