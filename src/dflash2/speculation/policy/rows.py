"""Choose how many draft tokens a pass verifies, and share them among the requests of the batch."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, chain, repeat
from operator import add, itemgetter, neg, truediv

from dflash2.speculation import tuning
from dflash2.speculation.policy.account import TimeAccount
from dflash2.speculation.policy.cost_model import CostTable


class Ranking:
    """The nodes of a batch's trees, likeliest first. `trees` has each request's acceptance probabilities.

    The loops over nodes run in C iterators, which at these sizes are quicker than NumPy.
    """

    def __init__(self, trees: Sequence[Sequence[float]]) -> None:
        self.roots = len(trees)
        nodes = chain.from_iterable(map(zip, trees, map(repeat, range(len(trees)))))
        ranked = sorted(nodes, key=itemgetter(0), reverse=True)[: max(0, tuning.MAX_ROWS - self.roots)]
        self.size = len(ranked)
        self._probabilities = list(map(itemgetter(0), ranked))
        self._requests = list(map(itemgetter(1), ranked))

    def tokens(self, count: int) -> float:
        """The tokens that a pass is expected to yield if it verifies the first `count` nodes."""
        return self.roots + sum(self._probabilities[:count])

    def fastest(self, costs: CostTable, overhead: float) -> tuple[int, float]:
        """The number of nodes that gives the most tokens per second, and that throughput."""
        usable = bisect_right(self._probabilities, -tuning.MIN_NODE_PROBABILITY, key=neg)
        tokens = accumulate(self._probabilities[:usable], initial=float(self.roots))
        seconds = map(add, repeat(overhead), costs.seconds_between(self.roots, self.roots + usable))
        throughputs = list(map(truediv, tokens, seconds))
        best = max(throughputs)
        return throughputs.index(best), best

    def probe(self, costs: CostTable, count: int) -> int:
        """No nodes, or from half to twice `count`: whichever pass has gone longest without a timing.

        The result may exceed `size` by one for each request, so that a batch without drafts can try a wider pass.
        """
        roots = self.roots
        most = min(2 * count + roots, max(self.size, roots), tuning.MAX_ROWS - roots)
        return costs.stalest([roots, *range(roots + most, roots + count // 2 - 1, -1)]) - roots

    def split(self, count: int) -> list[int]:
        """How many of the first `count` nodes each request has."""
        counts = Counter(self._requests[:count])
        return [counts[request] for request in range(self.roots)]


class RowChooser:
    """Learns what a pass costs by its rows, and picks the number of nodes that gives the most tokens a second.

    Now and then it picks another number, as a probe, so that the cost table stays true for the widths nearby.
    """

    def __init__(self, costs: CostTable) -> None:
        self.costs = costs
        self.throughput = 1.0  # expected of the latest pass, in tokens a second
        self._probes = TimeAccount()
        self._probe: tuple[int, float] | None = None  # the rows that the cost table advised, and the tokens gained

    def break_even(self, requests: int) -> float:
        """The probability of acceptance at which one draft token for each request just pays for its rows."""
        return self.costs.seconds(2 * requests) / self.costs.seconds(requests) - 1

    def fastest(self, ranking: Ranking, overhead: float, least_throughput: float) -> int:
        """`overhead` is the seconds of a step outside the pass. Below `least_throughput`, no node is taken."""
        # Before the first timing a pass's seconds are a guess. A real overhead could dwarf that guess, and then
        # any number of rows would seem to pay.
        count, self.throughput = ranking.fastest(self.costs, overhead if self.costs.is_measured else 0)
        self._probe = None
        return count if self.throughput >= least_throughput else 0

    def probe(self, ranking: Ranking, count: int, plain_seconds: float) -> int:
        """The nodes to verify: `count`, unless a probe is due."""
        if not (self.costs.has_baseline and self._probes.allows(plain_seconds)):
            return count
        probed = ranking.probe(self.costs, count)
        self._probe = ranking.roots + count, ranking.tokens(probed) - ranking.tokens(count)
        return probed

    def timed(self, rows: int, seconds: float) -> None:
        self.costs.record(rows, seconds)
        if self._probe:
            advised_rows, tokens = self._probe
            advised = self.costs.seconds(advised_rows)
            self._probes.settle(
                tokens / self.throughput + advised - self.costs.seconds(rows), tuning.PROBE_COST * advised
            )
