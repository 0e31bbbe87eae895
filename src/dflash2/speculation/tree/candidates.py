"""The continuations that a tree is made of: walks through a drafter's lattice, and copies of earlier text."""

import itertools
import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dflash2.core import Request
from dflash2.sampling import Floats, Tokens
from dflash2.speculation.drafters.select_path import HostLattice
from dflash2.speculation.ngram import NO_TOKEN, NgramIndex
from dflash2.speculation.tree.acceptance_model import Evidence

_USUAL_CHANCES = (0.65, 0.13, 0.055, 0.03)  # of a position's best candidates; the rest hardly ever make a tree
_LEAST_SCORE = -8.0  # of the drafter's log probabilities
_TRUST_IN_LUCK = 0.8  # below 1, since the drafter's scores are not the target's
_COPY_REACH = 4  # a copy runs at most this many times as far as its match


class CandidatePaths(NamedTuple):
    start: int  # the position of their first tokens
    tokens: Tokens  # [routes, depth], with NO_TOKEN after a route's end
    evidence: Evidence
    top_path: list[int]  # the drafter's, if it ran


def find_candidates(request: Request, index: NgramIndex, paths: HostLattice | None, room: int) -> CandidatePaths | None:
    """Enough routes for a tree of `room` nodes, unless there are none."""
    start, sampler = len(request.tokens), request.sampler
    drafts = len(paths.candidates) if paths else 0
    # A pass yields one token more than it accepts, so a reply's last token needs no guess.
    depth = min(max(drafts, _COPY_REACH * index.match), room, request.limit - start - 1)
    if depth < 1:
        return None
    copies = index.copies(depth)
    if not paths:
        evidence = Evidence(index.counts(copies))
        if not sampler.greedy:
            evidence.add_luck(sampler.centred_gumbel(start, copies))
        return CandidatePaths(start, copies, evidence, [])

    candidates, scores = paths.candidates[:depth], paths.scores[:depth]
    if not sampler.greedy:
        scores = scores + _TRUST_IN_LUCK * sampler.centred_gumbel(start, candidates.T).T[:, None]
    walks = _walks(candidates, scores, 5 + room // 2)
    tokens = np.full((len(walks) + len(copies), depth), NO_TOKEN)
    tokens[: len(walks), :drafts], tokens[len(walks) :] = walks, copies
    evidence = Evidence(index.counts(tokens))
    evidence.add_drafter(*_log_probabilities(tokens[:, :drafts], candidates, scores))
    return CandidatePaths(start, tokens, evidence, walks[0].tolist())


def _walks(candidates: Tokens, scores: Floats, count: int) -> Tokens:
    """[count, drafts]: the selector's own walk, and others that take a lesser step once or twice."""
    ranked, columns = (-scores).argsort(), [np.int64(0)]
    for own, ranks in zip(ranked, _ranks(*candidates.shape)[:, :count], strict=True):
        columns.append(own[columns[-1], ranks])
    return candidates[np.arange(len(candidates)), np.array(columns[1:]).T]


@cache
def _ranks(drafts: int, k: int) -> Tokens:
    """[drafts, walks]: which of its best steps each walk takes, the walks that are usually worth most first."""
    detours = itertools.product(range(min(drafts, 16)), range(1, min(k, len(_USUAL_CHANCES))))
    worth = {(0,) * drafts: 1.0}
    for detour in itertools.combinations_with_replacement(detours, 2):
        taken = dict(detour)
        ranks = tuple(taken.get(depth, 0) for depth in range(drafts))
        worth[ranks] = math.prod(_USUAL_CHANCES[rank] for rank in ranks[: max(taken) + 1])
    return np.array(sorted(worth, key=worth.__getitem__, reverse=True)).T


def _log_probabilities(tokens: Tokens, candidates: Tokens, scores: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """The drafter's for each of the [routes, drafts] tokens, and whether it knows the token before."""
    found = tokens[..., None] == candidates
    before, scored = np.zeros(tokens.shape, np.intp), np.full(tokens.shape, True)
    before[:, 1:], scored[:, 1:] = found[:, :-1].argmax(2), found[:, :-1].any(2)
    rows = scores[np.arange(len(scores)), before]
    rows -= rows.max(2, keepdims=True)
    rows -= np.log(np.exp(rows).sum(2, keepdims=True))
    return rows.max(2, initial=_LEAST_SCORE, where=found), scored
