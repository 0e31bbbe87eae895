"""Where the text ended this way before, and what followed there."""

from collections.abc import Iterable
from typing import NamedTuple

# An ending has a suffix in about as many states as it has distinct repeats. Only a loop has more than this.
_MOST_SUFFIXES = 32


class Match(NamedTuple):
    """The longest ending of some text that the indexed text holds."""

    state: int
    length: int


class Precedent(NamedTuple):
    """What followed an ending the last time."""

    token: int
    streak: int  # how many times in a row it did
    variety: int  # how many different tokens ever did


class Index:
    """A suffix automaton: it takes a token, or follows a guessed one, in constant time on average.

    A state stands for the stretches of text that end at the same places. State 0 is the empty one.
    """

    def __init__(self) -> None:
        self.size = 0
        self._edges: list[dict[int, int]] = [{}]
        self._shorter = [-1]  # the state of the longest suffix that ends at more places
        self._longest = [0]
        self._latest = [(-1, 0)]  # a token and its streak
        self._whole = 0

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._note(token)
            self._append(token)

    def ending(self) -> Match:
        """The match of the indexed text itself with its own past."""
        state = max(0, self._shorter[self._whole])
        return Match(state, self._longest[state])

    def after(self, match: Match, token: int) -> Match:
        """The match once `token` is added."""
        state, length = match
        while token not in self._edges[state]:
            if not state:
                return Match(0, 0)
            state = self._shorter[state]
            length = self._longest[state]
        return Match(self._edges[state][token], length + 1)

    def precedents(self, match: Match) -> list[Precedent]:
        """That of the match, and that of the longest shorter match which went on otherwise."""
        found: list[Precedent] = []
        # A copy that catches up with the present goes on copying itself.
        state = self._shorter[match.state] if match.state == self._whole else match.state
        for _ in range(_MOST_SUFFIXES):
            if state <= 0 or len(found) == 2:
                break
            token, streak = self._latest[state]
            if not found or token != found[0].token:
                found.append(Precedent(token, streak, len(self._edges[state])))
            state = self._shorter[state]
        return found

    def _note(self, token: int) -> None:
        state = self._whole
        for _ in range(_MOST_SUFFIXES):
            if state <= 0:
                break
            latest, streak = self._latest[state]
            self._latest[state] = token, streak + 1 if latest == token else 1
            state = self._shorter[state]

    def _append(self, token: int) -> None:
        edges, shorter, longest = self._edges, self._shorter, self._longest
        self.size += 1
        state, self._whole = self._whole, self._add({}, 0, self.size, (-1, 0))
        while state >= 0 and token not in edges[state]:
            edges[state][token] = self._whole
            state = shorter[state]
        if state < 0:
            return
        seen = edges[state][token]
        if longest[seen] > longest[state] + 1:  # only its shorter stretches end here too, so it splits
            split = self._add(edges[seen].copy(), shorter[seen], longest[state] + 1, self._latest[seen])
            while state >= 0 and edges[state][token] == seen:
                edges[state][token] = split
                state = shorter[state]
            shorter[seen] = seen = split
        shorter[self._whole] = seen

    def _add(self, edges: dict[int, int], shorter: int, longest: int, latest: tuple[int, int]) -> int:
        self._edges.append(edges)
        self._shorter.append(shorter)
        self._longest.append(longest)
        self._latest.append(latest)
        return len(self._edges) - 1
