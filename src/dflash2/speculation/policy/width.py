"""Choose how many draft tokens a pass verifies, and share them among the requests of the batch."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, chain, repeat
from operator import add, itemgetter, neg, truediv

from dflash2.speculation.policy.cost_model import MAX_ROWS, CostTable

_MIN_PROBABILITY = 0.04  # a less likely node does not repay even its bookkeeping


class Ranking:
    """The nodes of a batch's trees, likeliest first. `trees` has each request's acceptance probabilities.

    The loops over nodes run in C iterators, which at these sizes are quicker than NumPy.
    """

    def __init__(self, trees: Sequence[Sequence[float]]) -> None:
        self._roots = len(trees)
        nodes = chain.from_iterable(map(zip, trees, map(repeat, range(len(trees)))))
        ranked = sorted(nodes, key=itemgetter(0), reverse=True)[: max(0, MAX_ROWS - self._roots)]
        self.size = len(ranked)
        self._probabilities = list(map(itemgetter(0), ranked))
        self._requests = list(map(itemgetter(1), ranked))

    def tokens(self, count: int) -> float:
        """The tokens that a pass is expected to yield if it verifies the first `count` nodes."""
        return self._roots + sum(self._probabilities[:count])

    def fastest(self, costs: CostTable, overhead: float) -> tuple[int, float]:
        """The number of nodes that gives the most tokens per second, and that throughput."""
        usable = bisect_right(self._probabilities, -_MIN_PROBABILITY, key=neg)
        tokens = accumulate(self._probabilities[:usable], initial=float(self._roots))
        seconds = map(add, repeat(overhead), costs.seconds_between(self._roots, self._roots + usable))
        throughputs = list(map(truediv, tokens, seconds))
        best = max(throughputs)
        return throughputs.index(best), best

    def probe(self, costs: CostTable, count: int) -> int:
        """No nodes, or from half to twice `count`: whichever pass has gone longest without a timing.

        The result may exceed `size` by one for each request, so that a batch without drafts can try a wider pass.
        """
        roots = self._roots
        most = min(2 * count + roots, max(self.size, roots), MAX_ROWS - roots)
        return costs.stalest([roots, *range(roots + most, roots + count // 2 - 1, -1)]) - roots

    def split(self, count: int) -> list[int]:
        """How many of the first `count` nodes each request has."""
        counts = Counter(self._requests[:count])
        return [counts[request] for request in range(self._roots)]
