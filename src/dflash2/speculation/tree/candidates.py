"""The candidate paths of a draft tree: n-gram lookup's continuations, and the paths of a drafter's head."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dflash2.engine.contracts import Request
from dflash2.engine.sampler import Tokens
from dflash2.speculation import tuning
from dflash2.speculation.heads.candidates import Candidates
from dflash2.speculation.lookup.ngram import NO_TOKEN, NgramIndex
from dflash2.speculation.lookup.successors import Successors, context_hashes
from dflash2.speculation.tree.acceptance_model import Evidence


class CandidatePaths(NamedTuple):
    start: int  # the position of their first tokens
    tokens: Tokens  # [paths, depth], with NO_TOKEN after a path's end
    evidence: Evidence
    lookup_paths: int  # this many come first; the rest are the drafter's, and then one from each table
    top_path: list[int]  # the drafter's best, if it ran


def find_candidates(
    request: Request, index: NgramIndex, head: Candidates | None, max_nodes: int, tables: Sequence[Successors] = ()
) -> CandidatePaths | None:
    """Enough paths for a tree of `max_nodes` nodes, or None if there are none. The `tables` add to a `head`."""
    start = len(request.tokens)
    sampler = request.sampler
    drafts = len(head.tokens) if head else 0
    # A pass yields one token more than it accepts, so a reply's last token is never drafted.
    depth = min(max(drafts, tuning.DEPTH_PER_MATCHED_TOKEN * index.match_length), max_nodes, request.limit - start - 1)
    if depth < 1:
        return None
    continuations = index.continuations(depth)
    if not head:
        evidence = Evidence(index.counts(continuations))
        if not sampler.greedy:
            evidence.add_noise(sampler.centred_gumbel(start, continuations))
        return CandidatePaths(start, continuations, evidence, len(continuations), [])

    count = tuning.BASE_HEAD_PATHS + max_nodes // 2
    given = continuations[:, :drafts]
    if tables:
        given = np.concatenate([[table.continuation(request.tokens, given.shape[1]) for table in tables], given])
    paths = head.paths(request, given, count)
    order = np.arange(len(tables) - len(paths.tokens), len(tables))  # the tables' paths go last
    drafted = paths.tokens[order]
    tokens = np.full((len(drafted), depth), NO_TOKEN)
    tokens[:, :drafts] = drafted
    tokens[: len(continuations)] = continuations
    evidence = Evidence(index.counts(tokens))
    evidence.add_drafter(paths.log_probabilities[order], paths.scored[order])
    if tables:
        hashes = context_hashes(request.tokens, tokens)
        evidence.add_successors([table.features(hashes, tokens) for table in tables])
    return CandidatePaths(start, tokens, evidence, len(continuations), drafted[len(continuations)].tolist())
