"""The candidate paths of a draft tree: n-gram lookup's continuations, and paths through a drafter's lattice."""

import itertools
import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dflash2.engine.contracts import Request
from dflash2.engine.sampler import Floats, Tokens
from dflash2.speculation.heads.walk import HostLattice
from dflash2.speculation.lookup.ngram import NO_TOKEN, NgramIndex
from dflash2.speculation.tree.acceptance_model import Evidence

_ACCEPTANCE_BY_RANK = (0.65, 0.13, 0.055, 0.03)  # typical of a position's best candidates; the rest are not used
_MIN_LOG_PROBABILITY = -8.0
_NOISE_WEIGHT = 0.8  # of the target's Gumbel noise; below 1 because the drafter's scores are not the target's
_DEPTH_PER_MATCHED_TOKEN = 4  # limits a lookup continuation


class CandidatePaths(NamedTuple):
    start: int  # the position of their first tokens
    tokens: Tokens  # [paths, depth], with NO_TOKEN after a path's end
    evidence: Evidence
    lookup_paths: int  # this many come first; the rest are the drafter's
    top_path: list[int]  # the drafter's best, if it ran


def find_candidates(
    request: Request, index: NgramIndex, lattice: HostLattice | None, max_nodes: int
) -> CandidatePaths | None:
    """Enough paths for a tree of `max_nodes` nodes, or None if there is nothing to draft."""
    start = len(request.tokens)
    sampler = request.sampler
    drafts = len(lattice.candidates) if lattice else 0
    # A pass yields one token more than it accepts, so a reply's last token is never drafted.
    depth = min(max(drafts, _DEPTH_PER_MATCHED_TOKEN * index.match_length), max_nodes, request.limit - start - 1)
    if depth < 1:
        return None
    continuations = index.continuations(depth)
    if not lattice:
        evidence = Evidence(index.counts(continuations))
        if not sampler.greedy:
            evidence.add_noise(sampler.centred_gumbel(start, continuations))
        return CandidatePaths(start, continuations, evidence, len(continuations), [])

    candidates = lattice.candidates[:depth]
    scores = lattice.scores[:depth]
    if not sampler.greedy:
        scores = scores + _NOISE_WEIGHT * sampler.centred_gumbel(start, candidates.T).T[:, None]
    drafted = _lattice_paths(candidates, scores, 5 + max_nodes // 2)
    tokens = np.full((len(continuations) + len(drafted), depth), NO_TOKEN)
    tokens[: len(continuations)] = continuations
    tokens[len(continuations) :, :drafts] = drafted
    evidence = Evidence(index.counts(tokens))
    evidence.add_drafter(*_log_probabilities(tokens[:, :drafts], candidates, scores))
    return CandidatePaths(start, tokens, evidence, len(continuations), drafted[0].tolist())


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
    detours = itertools.product(range(min(drafts, 16)), range(1, min(k, len(_ACCEPTANCE_BY_RANK))))
    probabilities = {(0,) * drafts: 1.0}
    for pair in itertools.combinations_with_replacement(detours, 2):
        rank_at = dict(pair)
        ranks = tuple(rank_at.get(depth, 0) for depth in range(drafts))
        probabilities[ranks] = math.prod(_ACCEPTANCE_BY_RANK[rank] for rank in ranks[: max(rank_at) + 1])
    return np.array(sorted(probabilities, key=probabilities.__getitem__, reverse=True)).T


def _log_probabilities(tokens: Tokens, candidates: Tokens, scores: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """The drafter's log probability of each of the [paths, drafts] tokens, and whether it has one.

    It has none for a token whose predecessor is not in the lattice.
    """
    found = tokens[..., None] == candidates
    predecessors = np.zeros(tokens.shape, np.intp)
    predecessors[:, 1:] = found[:, :-1].argmax(2)
    scored = np.full(tokens.shape, True)
    scored[:, 1:] = found[:, :-1].any(2)
    rows = scores[np.arange(len(scores)), predecessors]
    rows -= rows.max(2, keepdims=True)
    rows -= np.log(np.exp(rows).sum(2, keepdims=True))
    return rows.max(2, initial=_MIN_LOG_PROBABILITY, where=found), scored
