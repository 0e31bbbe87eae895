"""Trees of guesses from a drafter's lattice and from lookup, grown likeliest node first."""

import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from math import exp, log, log1p
from typing import NamedTuple

from dflash2.core import MAX_DRAFT_NODES, Request
from dflash2.proposers.calibration import Calibration, Evidence
from dflash2.proposers.lookup import Index, Match
from dflash2.proposers.walk import Paths

_DRAFTED_GUESSES = 4  # for each node; the rest of the lattice's candidates hardly ever make a tree
_LONGEST_MATCH = 48  # a longer one is no surer
_LEAST_SCORE = -8.0  # of the drafter's log probabilities


class Guess(NamedTuple):
    chance: float  # if its parent is right
    token: int
    evidence: Evidence
    depth: int
    match: Match
    column: int | None  # its place among the lattice's candidates at its depth


class Tree:
    """One request's guesses for one pass. Every node asks both sources, so each can go on from the other's token."""

    def __init__(
        self, request: Request, index: Index, calibrations: Mapping[bool, Calibration], paths: Paths | None = None
    ) -> None:
        self.request, self.paths, self.start = request, paths, len(request.tokens)
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self._index, self._calibrations = index, calibrations
        self._offered: dict[int, tuple[Calibration, list[Guess]]] = {}

    def root(self) -> Guess:
        return Guess(1, self.request.tokens[-1], Evidence._make([0] * 9), 0, self._index.ending(), 0)

    def offer(self, node: int, parent: Guess) -> list[Guess]:
        """What may follow `parent`, which is the tree's `node`."""
        depth, sampler = parent.depth, self.request.sampler
        if self.start + depth + 1 >= self.request.limit:
            return []
        candidates, scores = self._row(parent)
        columns = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[:_DRAFTED_GUESSES]
        tokens: dict[int, int | None] = {candidates[column]: column for column in columns}
        precedents = self._index.precedents(parent.match)
        for token, _, _ in precedents:
            tokens[token] = candidates.index(token) if token in candidates else None

        matches, evidence, remoteness = [], [], log1p(depth)
        for token, column in tokens.items():
            matches.append(self._index.after(parent.match, token))
            drafter = 2 + max(_LEAST_SCORE, min(scores) if column is None else scores[column]) if scores else 0
            match = log1p(min(matches[-1].length, _LONGEST_MATCH))
            copy = 0.0, 0.0, 0.0, 0.0
            if precedents and token == precedents[0].token:
                copy = 1, match, log(precedents[0].streak), log(precedents[0].variety)
            evidence.append(Evidence(1, remoteness, drafter, match, *copy, sampler.luck(self.start + depth, token)))
        calibration = self._calibrations[bool(scores)]
        guesses = list(
            map(
                Guess,
                calibration.chances(evidence),
                tokens,
                evidence,
                itertools.repeat(depth + 1),
                matches,
                tokens.values(),
            )
        )
        self._offered[node] = calibration, guesses
        return guesses

    def learn(self) -> None:
        """Follow what the target went on to say, and tell the calibrations about every guess along the way."""
        children = {pair: node for node, pair in enumerate(zip(self.parents, self.tokens, strict=True))}
        node: int | None = -1
        for token in self.request.tokens[self.start :]:
            if node not in self._offered:
                break
            calibration, guesses = self._offered[node]
            for guess in guesses:
                if abs(surprise := (guess.token == token) - guess.chance) > 0.03:
                    calibration.learn(guess.evidence, surprise)
            node = children.get((node, token))

    def _row(self, parent: Guess) -> tuple[list[int], list[float]]:
        """The drafter's candidates after `parent` and their log probabilities, unless the path has left the lattice."""
        if self.paths is None or parent.column is None or parent.depth >= len(self.paths.candidates):
            return [], []
        scores = self.paths.scores[parent.depth, parent.column].tolist()
        best = max(scores)
        total = best + log(sum([exp(score - best) for score in scores]))
        return self.paths.candidates[parent.depth].tolist(), [score - total for score in scores]


def grow(trees: Sequence[Tree], *, branches: bool) -> Iterator[tuple[Tree, float]]:
    """Add the likeliest node that any of the trees lacks, again and again. Yields whose it is, and its chance."""
    heap: list[tuple[float, int, Tree, int, Guess]] = []
    order = itertools.count()

    def offer(tree: Tree, node: int, parent: Guess, chance: float) -> None:
        guesses = tree.offer(node, parent)
        for guess in guesses if branches or not guesses else [max(guesses)]:
            heapq.heappush(heap, (-chance * guess.chance, next(order), tree, node, guess))

    for tree in trees:
        offer(tree, -1, tree.root(), 1)
    while heap:
        negated, _, tree, parent, guess = heapq.heappop(heap)
        if len(tree.tokens) < MAX_DRAFT_NODES:
            tree.tokens.append(guess.token)
            tree.parents.append(parent)
            yield tree, -negated
            offer(tree, len(tree.tokens) - 1, guess, -negated)
