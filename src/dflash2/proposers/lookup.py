"""Guess that the text goes on as it did the last time it ended this way."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from dflash2.core import Draft, Request

LONGEST_MATCH = 8


class Match(NamedTuple):
    length: int  # of the ending that occurred before; 0 if none did
    continuation: list[int]


class LookupProposer:
    taps = ()

    def __init__(self, drafts: int = 5) -> None:
        self._drafts = drafts
        self._texts: dict[int, str] = {}  # a character for each token, which makes a search one `rfind`

    def open(self, request: Request) -> None:
        self._texts[request.slot] = ""

    def rewind(self, request: Request, length: int) -> None:
        self.open(request)

    def observe(self, request: Request, features: Tensor) -> None:
        """It reads tokens, not features."""

    def propose(self, requests: Sequence[Request]) -> list[Draft]:
        return [Draft.chain(self.match(request).continuation) for request in requests]

    def close(self, request: Request) -> None:
        self._texts.pop(request.slot, None)

    def match(self, request: Request) -> Match:
        """The latest occurrence of the longest ending that occurred before."""
        text = self._texts[request.slot]
        text = self._texts[request.slot] = text + "".join(map(chr, request.tokens[len(text) :]))
        length, end = 0, len(text) - 1
        while length < LONGEST_MATCH and (start := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length += 1
            end = start + length
        if not length:
            return Match(0, [])
        # A copy that catches up with the present goes on copying itself.
        period = len(text) - end
        return Match(length, [request.tokens[end + i % period] for i in range(self._drafts)])
