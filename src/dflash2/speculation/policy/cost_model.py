"""What a pass costs by its rows, learned from the passes that run anyway."""

import math
from collections import Counter, deque
from statistics import median

import numpy as np

from dflash2.sampling import Floats

MOST_ROWS = 256

_KNOTS = np.array([*range(1, 14), 16, 18, 24, 32, 48, 64, 96, 128, MOST_ROWS])
# [rows - 1, knots]: the curve is straight between knots, on logarithmic axes.
_BLEND = np.stack(
    [np.interp(np.log(np.arange(1, MOST_ROWS + 1)), np.log(_KNOTS), one) for one in np.eye(len(_KNOTS))], 1
)
# The covariance of a random walk along the curve: nearby widths cost alike.
_WALK = np.minimum.outer(np.log(_KNOTS), np.log(_KNOTS))
_USUAL = np.log(np.hypot(1, _KNOTS / 7) / 100)  # a few rows are nearly free, and many cost in proportion

# All in variance of log seconds.
_NOISE = 0.08**2  # of one timing
_DRIFT = 0.012**2 + 0.002**2 * _WALK  # from pass to pass: of the machine's pace, and of the curve's shape
_DOUBT = 0.04**2  # of a width whose timing was a surprise
_OUTLIER = 2.0  # standard deviations
_OPTIMISM = 1.0  # standard deviations


class CostModel:
    """A Kalman filter on the logarithm of the seconds, for one size of batch and one length of context.

    A width that has not run lately is uncertain, is priced a little low, and so gets tried again.
    """

    def __init__(self, like: "CostModel | None" = None) -> None:
        """It starts from the shape of the curve that it is `like`."""
        self._mean: Floats = (like._mean if like else _USUAL).copy()
        self._covariance = 25 + 0.3**2 * _WALK + 0.06**2 * np.eye(len(_KNOTS))
        self._drafts: deque[float] = deque(maxlen=5)
        self._passes = 0
        self._seen: Counter[int] = Counter()
        self._price()

    @property
    def draft_seconds(self) -> float:
        """The drafter's time for each request. Zero until it has been seen often enough to judge."""
        return median(self._drafts) if len(self._drafts) > 2 else 0

    @property
    def curious(self) -> bool:
        """Whether to try a narrow pass. Optimism alone would not find a tall step behind the usual width."""
        return self._passes % (16 if self._passes < 64 else 128) == 7

    def break_even(self, requests: int) -> float:
        """The chance at which one guess for each of these requests would just pay for its row."""
        rows = min(requests, MOST_ROWS // 2)
        return self._likely[2 * rows - 1] / self._likely[rows - 1] - 1

    def record_draft(self, seconds: float) -> None:
        self._drafts.append(seconds)

    def record_pass(self, rows: int, seconds: float) -> None:
        self._passes += 1
        self._seen[rows] += 1
        if self._seen[rows] > 12 and self._seen[rows] % 4:  # an update is worth 1% of a small model's pass
            return
        if self._passes <= 2:  # the first is often slow for reasons of its own, so the second starts afresh
            self._covariance += 25
        blend = _BLEND[min(rows, MOST_ROWS) - 1]
        error = math.log(max(seconds, 1e-9)) - float((self._mean * blend).sum())
        self._covariance += _DRIFT
        if abs(error) > _OUTLIER * math.sqrt(_NOISE):  # a stall, or a step in the curve: then it will happen again
            self._covariance += np.diag(blend * _DOUBT)
        shared = (self._covariance * blend).sum(1)  # not a matrix product, which would wake BLAS's threads
        variance = float((shared * blend).sum()) + _NOISE
        most = _OUTLIER * math.sqrt(variance)
        self._mean += shared * (max(-most, min(error, most)) / variance)
        self._covariance -= shared[:, None] * (shared / variance)
        if self._seen[rows] <= 12 or not self._seen[rows] % 12:
            self._price()

    def _price(self) -> None:
        variances = self._covariance.diagonal()
        surest = variances.argmin()
        hopeful = self._mean - _OPTIMISM * np.sqrt(variances - variances[surest])
        # A row never makes a pass cheaper.
        hopeful[surest:] = np.maximum.accumulate(hopeful[surest:])
        hopeful[surest::-1] = np.minimum.accumulate(hopeful[surest::-1])
        self.seconds: list[float] = np.exp((_BLEND * hopeful).sum(1)).tolist()  # by rows, less one
        self._likely: list[float] = np.exp((_BLEND * self._mean).sum(1)).tolist()
