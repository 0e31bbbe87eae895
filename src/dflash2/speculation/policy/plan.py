"""How much of each request's tree a pass verifies."""

from collections import Counter
from collections.abc import Mapping
from itertools import accumulate, chain, repeat, takewhile
from operator import add, itemgetter, truediv
from typing import Self

from dflash2.core import Request
from dflash2.speculation.policy.cost_model import MOST_ROWS, CostModel
from dflash2.speculation.tree.tree import Tree

_LEAST_CHANCE = 0.04  # a node below it is not worth even the bookkeeping
_chance, _owner = itemgetter(0), itemgetter(1)


class Plan:
    """`roots` counts the requests in the pass, with a tree or without."""

    def __init__(self, trees: dict[Request, Tree], nodes: Mapping[Request, int], roots: int, costs: CostModel) -> None:
        self.trees, self.nodes = trees, nodes
        self._accepted = {request: sum(trees[request].chances[:count]) for request, count in nodes.items()}
        self.tokens: float = roots + sum(self._accepted.values())
        self.seconds: float = costs.seconds[min(roots + sum(nodes.values()), MOST_ROWS) - 1]
        self.rate = self.tokens / self.seconds

    @classmethod
    def whole(cls, trees: dict[Request, Tree], roots: int, costs: CostModel) -> Self:
        return cls(trees, {request: len(tree.chances) for request, tree in trees.items()}, roots, costs)

    @classmethod
    def fastest(cls, trees: dict[Request, Tree], roots: int, costs: CostModel, spent: float) -> Self:
        """The likeliest nodes of the whole batch, as many as give most tokens a second, `spent` seconds included."""
        # Iterators that run in C, which at these sizes is quicker than arrays.
        nodes = chain(*(zip(tree.chances, repeat(request)) for request, tree in trees.items()))
        ranked = sorted(nodes, key=_chance, reverse=True)
        chances = takewhile(_LEAST_CHANCE.__le__, map(_chance, ranked))

        # For a pass with no node, with the likeliest, with the two likeliest, and so on.
        tokens = accumulate(chances, initial=float(roots))
        seconds = map(add, repeat(spent), costs.seconds[min(roots, MOST_ROWS) - 1 :])
        rates = list(map(truediv, tokens, seconds))

        best = rates.index(max(rates))
        taken = ranked[: best // 2 if costs.curious else best]
        return cls(trees, Counter(map(_owner, taken)), roots, costs)

    def accepted(self, request: Request) -> float:
        """How many of its nodes are expected to be."""
        return self._accepted.get(request, 0)
