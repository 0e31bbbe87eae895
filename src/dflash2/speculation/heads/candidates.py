"""What a head gives for one request: a chain of draft tokens, or candidate paths with their log probabilities."""

import itertools
import math
from abc import ABC, abstractmethod
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dflash2.engine.contracts import Draft, Request
from dflash2.engine.sampler import Distribution, Floats, Tokens, softmax
from dflash2.speculation import tuning
from dflash2.speculation.heads.walk import select_on_host
from dflash2.speculation.lookup.ngram import NO_TOKEN


class HeadPaths(NamedTuple):
    tokens: Tokens  # [paths, depth], with NO_TOKEN after a path's end
    log_probabilities: Floats  # [paths, depth]: of each token, given those before it
    scored: NDArray[np.bool_]  # [paths, depth]: false where the head cannot tell


class Candidates(ABC):
    """One request's part of a `Lattice`, on the host. A subclass says for which paths its scores hold."""

    def __init__(self, tokens: Tokens, scores: Floats) -> None:
        self.tokens = tokens  # [drafts, k]
        self.scores = scores  # [drafts, k before, k]

    def chain(self, request: Request, *, rejection: bool = False) -> Draft:
        """The head's top path.

        When sampling, the head adds the same Gumbel noise that the target will add, and so tends to draw the same
        token. For `rejection` sampling it uses independent noise, and records the distributions that it drew from.
        """
        columns = self._walk(request, rejection)
        tokens = self.tokens[range(len(columns)), columns].tolist()
        if not rejection or request.sampler.greedy:
            return Draft.chain(tokens, drafter=True)
        rows = self.scores[range(len(columns)), [0, *columns[:-1]]] / request.sampler.temperature
        return Draft.chain(tokens, list(map(Distribution, self.tokens, map(softmax, rows))), drafter=True)

    @abstractmethod
    def paths(self, request: Request, given: Tokens, count: int) -> HeadPaths:
        """The [paths, depth] paths that are `given`, and then up to `count` of the head's own, its top path first."""

    def _walk(self, request: Request, rejection: bool = False) -> list[int]:
        """The index of the candidate that the top path takes at each position."""
        columns = [0]
        if request.sampler.greedy:
            for best_after in self.scores.argmax(-1).tolist():
                columns.append(best_after[columns[-1]])
        else:
            for depth, (tokens, scores) in enumerate(zip(self.tokens, self.scores, strict=True)):
                columns.append(select_on_host(request, depth, tokens, scores[columns[-1]], rejection))
        return columns[1:]

    def _noisy_scores(self, request: Request, depth: int) -> Floats:
        """Those of the first `depth` positions, with a share of the noise that the target's sampler will add."""
        if request.sampler.greedy:
            return self.scores[:depth]
        noise = request.sampler.centred_gumbel(len(request.tokens), self.tokens[:depth].T).T
        return self.scores[:depth] + tuning.NOISE_WEIGHT * noise[:, None]


class PairwiseCandidates(Candidates):
    """A score depends on the one token before it, so every path through the lattice has its probability."""

    def paths(self, request: Request, given: Tokens, count: int) -> HeadPaths:
        candidates = self.tokens[: given.shape[1]]
        scores = self._noisy_scores(request, len(candidates))
        tokens = np.concatenate([given, _lattice_paths(candidates, scores, count)])
        found = tokens[..., None] == candidates
        predecessors = np.zeros(tokens.shape, np.intp)
        predecessors[:, 1:] = found[:, :-1].argmax(2)
        scored = np.full(tokens.shape, True)
        scored[:, 1:] = found[:, :-1].any(2)
        rows = _log_softmax(scores[np.arange(len(scores)), predecessors])
        return HeadPaths(tokens, rows.max(2, initial=tuning.MIN_LOG_PROBABILITY, where=found), scored)


class PrefixCandidates(Candidates):
    """A score depends on the whole prefix, and the head ran along its top path. Other paths end as they leave it."""

    def paths(self, request: Request, given: Tokens, count: int) -> HeadPaths:
        depths = np.arange(given.shape[1])
        candidates = self.tokens[depths]
        columns = self._walk(request)[: len(depths)]
        top = candidates[depths, columns]
        rows = _log_softmax(self._noisy_scores(request, len(depths))[depths, [0, *columns[:-1]]])
        totals = rows + (rows[depths, columns].cumsum() - rows[depths, columns])[:, None]
        totals[depths, columns] = -np.inf
        leaves_at, taken = np.divmod((-totals).argsort(None)[: min(count - 1, totals.size - len(top))], rows.shape[1])
        detours = np.where(depths < leaves_at[:, None], top, NO_TOKEN)
        detours[np.arange(len(detours)), leaves_at] = candidates[leaves_at, taken]
        tokens = np.concatenate([given, top[None], detours])
        scored = np.full(tokens.shape, True)
        scored[:, 1:] = np.logical_and.accumulate(tokens[:, :-1] == top[:-1], 1)
        return HeadPaths(
            tokens, np.where(tokens[..., None] == candidates, rows, tuning.MIN_LOG_PROBABILITY).max(2), scored
        )


def _log_softmax(scores: Floats) -> Floats:
    scores = scores - scores.max(-1, keepdims=True)
    return scores - np.log(np.exp(scores).sum(-1, keepdims=True))


def _lattice_paths(candidates: Tokens, scores: Floats, count: int) -> Tokens:
    """[count, drafts]: the top path, and then paths that take a lower-ranked candidate once or twice."""
    ranked = (-scores).argsort()
    columns = [np.int64(0)]
    for by_predecessor, ranks in zip(ranked, _rank_patterns(*candidates.shape)[:, :count], strict=True):
        columns.append(by_predecessor[columns[-1], ranks])
    return candidates[np.arange(len(candidates)), np.array(columns[1:]).T]


@cache
def _rank_patterns(drafts: int, k: int) -> Tokens:
    """[drafts, paths]: the rank of the candidate that each path takes at each depth, the likeliest paths first."""
    detours = itertools.product(range(min(drafts, 16)), range(1, min(k, len(tuning.ACCEPTANCE_BY_RANK))))
    probabilities = {(0,) * drafts: 1.0}
    for pair in itertools.combinations_with_replacement(detours, 2):
        rank_at = dict(pair)
        ranks = tuple(rank_at.get(depth, 0) for depth in range(drafts))
        probabilities[ranks] = math.prod(tuning.ACCEPTANCE_BY_RANK[rank] for rank in ranks[: max(rank_at) + 1])
    return np.array(sorted(probabilities, key=probabilities.__getitem__, reverse=True)).T
