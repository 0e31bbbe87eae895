"""Merge one request's candidate paths into a draft tree. There is no Python loop over nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from dflash2.engine.contracts import Draft, common_length
from dflash2.speculation import tuning
from dflash2.speculation.lookup.ngram import NO_TOKEN
from dflash2.speculation.tree.acceptance_model import AcceptanceModel, NodeIndices
from dflash2.speculation.tree.candidates import CandidatePaths


class Tree:
    """A node is a prefix of a candidate path. Where paths share a prefix, the first of them owns the node.

    Attributes:
        probabilities: The acceptance probabilities of the `max_nodes` likeliest nodes, in descending order. A parent
            is at least as likely as its children, so the first n nodes form a tree for any n. Without `branches`,
            the nodes are those of the best path.
    """

    def __init__(self, paths: CandidatePaths, model: AcceptanceModel, max_nodes: int, *, branches: bool) -> None:
        self.paths = paths
        self.start = paths.start
        self._model = model
        tokens = paths.tokens
        count, depth = tokens.shape
        present = tokens != NO_TOKEN
        # These three are [paths, depth].
        self._owners = np.logical_and.accumulate(tokens[:, None] == tokens, 2).argmax(1)
        self._is_node = (self._owners == np.arange(count)[:, None]) & present
        self._conditional = model.predict(paths.evidence) * present
        probabilities = self._conditional.cumprod(1)
        if branches:
            order = np.where(self._is_node, -probabilities, 1).argsort(None, "stable")
            self._order = order[: min(max_nodes, np.count_nonzero(self._is_node))]
        else:
            best = probabilities.sum(1).argmax()
            self._order = (self._owners[best] * depth + np.arange(depth))[present[best]]
        self.probabilities: list[float] = probabilities.take(self._order).tolist()

    def draft(self, count: int) -> Draft:
        """The likeliest `count` nodes."""
        if not count:
            return Draft(top_path=self.paths.top_path)
        tokens = self.paths.tokens
        paths, depths = np.divmod(self._order[:count], tokens.shape[1])
        in_draft = np.full((len(tokens), 1 + tokens.shape[1]), -1)  # each node's index; column 0 is the root
        in_draft[paths, depths + 1] = np.arange(count)
        parents = in_draft[self._owners[paths, depths - 1], depths]
        return Draft(tokens[paths, depths].tolist(), parents.tolist(), self.paths.top_path)

    def added_by_source(self, count: int) -> list[float]:
        """The first `count` probabilities. If the drafter ran, those of nodes on lookup's paths are left out."""
        first = self.paths.lookup_paths * self.paths.tokens.shape[1] if self.paths.top_path else 0
        return list(compress(self.probabilities, (self._order[:count] >= first).tolist()))

    def top_probabilities(self) -> list[float]:
        """The acceptance probabilities along the drafter's top path, if it ran."""
        top = self.paths.lookup_paths
        return self._conditional[top : top + 1, : len(self.paths.top_path)].cumprod().tolist()

    def outcomes(self, generated: Sequence[int]) -> tuple[NodeIndices, NDArray[np.bool_]]:
        """The nodes whose parents match the `generated` tokens, verified or not, and whether each matches too."""
        depth = min(len(generated), self._is_node.shape[1])
        matches = self.paths.tokens[:, :depth] == generated[:depth]
        reached = self._is_node[:, :depth].copy()
        reached[:, 1:] &= np.logical_and.accumulate(matches[:, :-1], 1)
        nodes = reached.nonzero()
        return nodes, matches[nodes]

    def learn(self, generated: Sequence[int]) -> float:
        """Train the acceptance model on the tokens that the target generated after this tree's root.

        Returns:
            The prediction error for the drafter's first token: outcome minus probability. It is 0 if the drafter
            did not run, or if lookup had that token too.
        """
        nodes, matches = self.outcomes(generated)
        self._model.learn(self.paths.evidence, nodes, matches - self._conditional[nodes])
        top = self.paths.lookup_paths
        if not (generated and self.paths.top_path and self._is_node[top, 0]):
            return 0
        return (generated[0] == self.paths.top_path[0]) - float(self._conditional[top, 0])


@dataclass
class AcceptanceRate:
    """How often a token of the top path has lately been right, given that those before it were."""

    accepted: float = 4
    rejected: float = 1

    @property
    def value(self) -> float:
        return self.accepted / (self.accepted + self.rejected)

    def learn(self, path: Sequence[int], generated: Sequence[int]) -> None:
        matched = common_length(path, generated)
        self.accepted = tuning.CHAIN_RATE_DECAY * self.accepted + matched
        self.rejected = tuning.CHAIN_RATE_DECAY * self.rejected + (matched < min(len(path), len(generated)))


class Chain:
    """The drafter's top path, in a `Tree`'s place where building one would keep a GPU waiting too long."""

    def __init__(self, start: int, path: Sequence[int], rate: AcceptanceRate) -> None:
        self.start = start
        self.probabilities = [rate.value ** (depth + 1) for depth in range(len(path))]
        self._path = path
        self._rate = rate

    def draft(self, count: int) -> Draft:
        return Draft(self._path[:count], range(-1, count - 1), self._path)

    def added_by_source(self, count: int) -> list[float]:
        return self.probabilities[:count]

    def learn(self, generated: Sequence[int]) -> float:
        self._rate.learn(self._path, generated)
        return (generated[0] == self._path[0]) - self.probabilities[0] if generated else 0
