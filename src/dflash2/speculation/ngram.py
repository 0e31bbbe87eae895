"""Where the text ended this way before, what followed there, and how often it has held a guessed stretch."""

import itertools
from collections.abc import Sequence

import numpy as np

from dflash2.sampling import Floats, Tokens

LENGTHS = (1, 2, 3, 5, 8, 16, 32)  # of the stretches that are indexed
NO_TOKEN = -1

_REACH = LENGTHS[-1]
_BEHIND = np.arange(-_REACH, 0)
# The tokens before a place, times the multipliers, plus the salts, are the hashes of the stretches that end there.
_RANDOM = np.random.default_rng(0).integers(-(2**63), 2**63, (1 + _REACH, len(LENGTHS)))
_SALTS, _MULTIPLIERS = _RANDOM[0], _RANDOM[1:] * (-_BEHIND[:, None] <= LENGTHS)
_SPARE_BITS = 8  # 256 cells for each token keep the tables under 3% full
_LEAST_BITS, _MOST_BITS = 18, 23  # 2 MB to 64 MB; past 32,768 tokens they only get fuller


class NgramIndex:
    """Hash tables of the stretches that a token has followed. A collision can only make a guess worse."""

    def __init__(self) -> None:
        self.size = 0
        self.match = 0  # the longest of LENGTHS for which the text's ending came before
        self._text: Tokens = np.full(_REACH, NO_TOKEN)
        self._sources: list[int] = []
        self._clear(_LEAST_BITS)

    def extend(self, tokens: Sequence[int]) -> None:
        first, self.size = len(self._text), self.size + len(tokens)
        self._text = np.concatenate([self._text, np.array(tokens, np.int64)])
        if (bits := min(self.size.bit_length() + _SPARE_BITS, _MOST_BITS)) > self._bits:
            self._clear(bits)
            first = _REACH
        places = np.arange(first, len(self._text) + 1)
        cells = self._cells(self._text, places)
        self._latest[cells[:-1]] = places[:-1, None]
        np.add.at(self._counts, cells[:-1].ravel(), np.float32(1))
        sources = list(itertools.takewhile(bool, self._latest[cells[-1]].tolist()))
        self.match, self._sources = (0, *LENGTHS)[len(sources)], list(dict.fromkeys(reversed(sources)))

    def foretells(self, token: int) -> bool:
        """Whether it is what last followed the longest match."""
        return bool(self._sources) and self._text.item(self._sources[0]) == token

    def copies(self, depth: int) -> Tokens:
        """[copies, depth]: what last followed the text's ending, for each length of it, the longest first."""
        sources = np.array(self._sources, np.int64)[:, None]
        # A copy that catches up with the present goes on copying itself.
        return self._text[sources + np.arange(depth) % (len(self._text) - sources)]

    def counts(self, routes: Tokens) -> Floats:
        """[routes, 1 + depth, lengths]: how often the text holds its own endings, then those after each guess."""
        texts = np.empty((len(routes), _REACH + routes.shape[1]), np.int64)
        texts[:, :_REACH], texts[:, _REACH:] = self._text[-_REACH:], routes
        counts = self._counts.take(self._cells(texts, np.arange(_REACH, texts.shape[1] + 1)))
        return np.minimum.accumulate(counts, 2)  # a stretch that outnumbers its own ending has collided

    def _clear(self, bits: int) -> None:
        self._bits = bits
        self._latest, self._counts = np.zeros(1 << bits, np.int32), np.zeros(1 << bits, np.float32)

    def _cells(self, texts: Tokens, places: Tokens) -> Tokens:
        """[..., places, lengths], for the stretches just before each place. Negative cells count from the end."""
        return (texts.take(places[:, None] + _BEHIND, -1) @ _MULTIPLIERS + _SALTS) >> (64 - self._bits)
