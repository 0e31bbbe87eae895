"""Lookup and the drafter are good at different tokens. Each pass, take whichever is likelier to be right."""

from collections.abc import Sequence

from torch import Tensor

from dflash2.core import Draft, Proposer, Request
from dflash2.proposers.lookup import LookupProposer, Match

TRUSTED_MATCH = 4  # from this length on the drafter is not even run
USEFUL_MATCH = 2
SURE = 0.5


class MergedProposer:
    def __init__(self, drafter: Proposer, lookup: LookupProposer) -> None:
        self.taps = drafter.taps
        self._drafter, self._lookup = drafter, lookup

    def open(self, request: Request) -> None:
        self._drafter.open(request)
        self._lookup.open(request)

    def rewind(self, request: Request, length: int) -> None:
        self._drafter.rewind(request, length)
        self._lookup.rewind(request, length)

    def observe(self, request: Request, features: Tensor) -> None:
        self._drafter.observe(request, features)

    def propose(self, requests: Sequence[Request]) -> list[Draft]:
        matches = {request: self._lookup.match(request) for request in requests}
        doubtful = [request for request, match in matches.items() if match.length < TRUSTED_MATCH]
        drafts = dict(zip(doubtful, self._drafter.propose(doubtful), strict=True))
        return [_better(match, drafts.get(request, Draft())) for request, match in matches.items()]

    def close(self, request: Request) -> None:
        self._drafter.close(request)
        self._lookup.close(request)


def _better(match: Match, draft: Draft) -> Draft:
    if draft.chances:
        objects = draft.chances[0] >= SURE and [draft.tokens[0]] != match.continuation[:1]
        if match.length < USEFUL_MATCH or objects:
            return draft
    return Draft.chain(match.continuation)
