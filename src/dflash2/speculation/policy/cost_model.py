"""The cost table: how long a target pass takes for each number of rows, learned from the passes that run anyway."""

import math
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise

from dflash2.backends.base import DENSE, Sparsity
from dflash2.speculation import tuning


class CostTable:
    """seconds(rows) = level * shape[rows].

    A machine's speed drifts by tens of percent, which is more than a few rows cost. So the shape is learned only from
    the ratio between consecutive passes, in which the level cancels. The table holds the step in log seconds from
    each number of rows to the next. A measured ratio corrects the steps between the two sizes, each in proportion
    to its variance (a Kalman filter with a diagonal covariance).
    """

    def __init__(self, sparsity: Sparsity = DENSE, *, on_gpu: bool = False) -> None:
        free_rows = tuning.FREE_ROWS_ON_GPU if on_gpu else tuning.FREE_ROWS_ON_CPU
        shape = [math.log(_prior_cost(rows, free_rows, sparsity)) for rows in range(1, tuning.MAX_ROWS + 1)]
        self._prior = [0.0, *(after - before for before, after in pairwise(shape))]  # entry n: from n rows to n + 1
        self._steps = list(self._prior)
        # On a GPU the first pass of a size may compile kernels and capture a graph, so it is not counted.
        self._cold_sizes = set(range(1, tuning.MAX_ROWS + 1) if on_gpu else ())
        self._variances = [tuning.STEP_VARIANCE / max(rows, 1) for rows in range(tuning.MAX_ROWS)]
        self._log_shape = list(accumulate(self._steps))  # entry n is for n + 1 rows
        self._log_level = math.log(0.01)
        self._passes = 0
        self._widest = 0  # the most rows in any comparison
        self._last_timed = [0] * (1 + tuning.MAX_ROWS)  # by rows, the number of the pass
        self._previous: tuple[int, float] | None = None  # the last pass's rows and log seconds

    @property
    def is_measured(self) -> bool:
        """Whether any pass has been timed. Until then its seconds are a guess, which no account may be settled with."""
        return self._passes > 0

    @property
    def has_baseline(self) -> bool:
        """Whether the next pass can be compared with the last one."""
        return self._previous is not None

    def seconds(self, rows: int) -> float:
        return math.exp(self._log_level + self._log_shape[min(rows, tuning.MAX_ROWS) - 1])

    def seconds_between(self, first: int, last: int) -> Iterator[float]:
        """For each number of rows from `first` to `last`."""
        return map(math.exp, map(self._log_level.__add__, self._log_shape[min(first, tuning.MAX_ROWS) - 1 : last]))

    def stalest(self, sizes: Iterable[int]) -> int:
        """Among these numbers of rows, the first of those that were timed longest ago."""
        return min(sizes, key=lambda rows: self._last_timed[min(rows, tuning.MAX_ROWS)])

    def interrupt(self) -> None:
        """Do not compare the next pass with the last one, whose context may be of quite another length."""
        self._previous = None

    def record(self, rows: int, seconds: float) -> None:
        rows = min(rows, tuning.MAX_ROWS)
        if rows in self._cold_sizes:
            self._cold_sizes.remove(rows)
            return
        log_seconds = math.log(max(seconds, 1e-9))
        if self._previous and self._previous[0] != rows:
            self._compare(*min(self._previous, (rows, log_seconds)), *max(self._previous, (rows, log_seconds)))
        self._passes += 1
        self._last_timed[rows] = self._passes
        error = log_seconds - self._log_level - self._log_shape[rows - 1]
        # The first pass is slow for reasons of its own, such as graph capture, so the second starts afresh.
        self._log_level += tuning.LEVEL_RATE * _clip(error, tuning.MAX_LEVEL_ERROR) if self._passes > 2 else error
        self._previous = (rows, log_seconds) if self._passes > 1 else None

    def _compare(self, narrow: int, narrow_log_seconds: float, wide: int, wide_log_seconds: float) -> None:
        steps = self._steps
        variance = sum(self._variances[narrow:wide]) + tuning.TIMING_VARIANCE
        error = _clip(
            wide_log_seconds - narrow_log_seconds - sum(steps[narrow:wide]),
            tuning.OUTLIER_DEVIATIONS * math.sqrt(variance),
        )
        for rows in range(narrow, wide):
            gain = self._variances[rows] / variance
            steps[rows] += gain * error
            self._variances[rows] += (
                tuning.ERROR_TO_VARIANCE * error**2 / (wide - narrow) - gain * self._variances[rows]
            )
        if wide >= self._widest:
            # If the widest passes so far are cheaper than the prior says, so are wider ones.
            self._widest = wide
            scale = min(max(sum(steps[wide // 2 : wide]) / sum(self._prior[wide // 2 : wide]), 0.0), 1.0)
            steps[wide:] = map(scale.__mul__, self._prior[wide:])
        self._log_shape = list(accumulate(steps))


def _prior_cost(rows: int, free_rows: int, sparsity: Sparsity) -> float:
    """A matmul takes about the longer of two times: to read its weights, and to compute its rows.

    Dense weights are read once. With experts, each further row brings in some that no other row uses.
    """
    dense = math.hypot(free_rows, rows)
    routed = math.hypot(free_rows * sparsity.experts_read(rows) / sparsity.active, rows)
    return dense + sparsity.share * (routed - dense)


def _clip(value: float, limit: float) -> float:
    return max(-limit, min(value, limit))
