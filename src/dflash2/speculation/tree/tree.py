"""One request's routes merged into a tree, with its nodes in order of their chance. All of it is whole arrays."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dflash2.core import Draft
from dflash2.speculation.ngram import NO_TOKEN
from dflash2.speculation.tree.acceptance_model import AcceptanceModel, Guesses
from dflash2.speculation.tree.candidates import CandidatePaths


class Tree:
    """A node is a beginning of a route, and belongs to the first route that has it.

    `chances` are those of the likeliest `room` nodes, best first, so any number of them is a tree.
    Without `branches` they are the nodes of the best route.
    """

    def __init__(self, routes: CandidatePaths, calibration: AcceptanceModel, room: int, *, branches: bool) -> None:
        self.routes, self._calibration = routes, calibration
        tokens = routes.tokens
        count, depth = tokens.shape
        real = tokens != NO_TOKEN
        self._owners = np.logical_and.accumulate(tokens[:, None] == tokens, 2).argmax(1)
        self._nodes = (self._owners == np.arange(count)[:, None]) & real
        self._steps = calibration.chances(routes.evidence) * real
        chances = self._steps.cumprod(1)
        if branches:
            order = np.where(self._nodes, -chances, 1).argsort(None, "stable")
            self._order = order[: min(room, np.count_nonzero(self._nodes))]
        else:
            best = chances.sum(1).argmax()
            self._order = (self._owners[best] * depth + np.arange(depth))[real[best]]
        self.chances: list[float] = chances.take(self._order).tolist()

    def draft(self, count: int) -> Draft:
        """The likeliest `count` nodes."""
        if not count:
            return Draft(top_path=self.routes.top_path)
        tokens = self.routes.tokens
        routes, depths = np.divmod(self._order[:count], tokens.shape[1])
        places = np.full((len(tokens), 1 + tokens.shape[1]), -1)  # in the draft; a route's first is the root
        places[routes, depths + 1] = np.arange(count)
        parents = places[self._owners[routes, depths - 1], depths]
        return Draft(tokens[routes, depths].tolist(), parents.tolist(), self.routes.top_path)

    def judged(self, said: Sequence[int]) -> tuple[Guesses, NDArray[np.bool_]]:
        """Every guess along the way that the target went, verified or not, and whether it was right."""
        depth = min(len(said), self._nodes.shape[1])
        right, reached = self.routes.tokens[:, :depth] == said[:depth], self._nodes[:, :depth].copy()
        reached[:, 1:] &= np.logical_and.accumulate(right[:, :-1], 1)
        guesses = reached.nonzero()
        return guesses, right[guesses]

    def learn(self, said: Sequence[int]) -> None:
        guesses, right = self.judged(said)
        self._calibration.learn(self.routes.evidence, guesses, right - self._steps[guesses])
