"""N-gram lookup over the replies to earlier requests, in a fixed amount of memory."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dflash2.engine.contracts import MAX_DRAFT_NODES, Request
from dflash2.engine.sampler import Floats, Tokens
from dflash2.speculation.lookup.ngram import NGRAM_SIZES, NO_TOKEN, NgramIndex

# In so much text, a shorter n-gram nearly always occurs, and says little about what follows it.
_SIZES = tuple(size for size in NGRAM_SIZES if size >= 5)
_LONGEST = _SIZES[-1]
# One matmul hashes the n-grams of all sizes that end a window of tokens.
_MULTIPLIERS = np.random.default_rng(1).integers(-(2**63), 2**63, (_LONGEST, len(_SIZES)))
_MULTIPLIERS *= np.arange(_LONGEST, 0, -1)[:, None] <= _SIZES
_BUCKETS_PER_TOKEN = 2 * len(_SIZES)
_MATCHED_SIZES = np.array(NGRAM_SIZES)


class Match(NamedTuple):
    length: int  # the size of the n-gram that matched
    continuation: Tokens  # [MAX_DRAFT_NODES], with NO_TOKEN after the end of its reply


class ReplyHistory:
    """A ring of the latest `capacity` tokens of replies, and a hash table from each n-gram to its latest position.

    A hit is checked against the ring's tokens and their salt, so neither a collision nor an overwritten entry can
    match, and one salt's requests never see another's replies.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._tokens = np.full(_LONGEST + capacity + MAX_DRAFT_NODES, NO_TOKEN, np.int32)
        self._salts = np.zeros(len(self._tokens), np.int64)
        self._positions = np.zeros(_BUCKETS_PER_TOKEN * capacity, np.int32)  # of the token after the n-gram; 0 if none
        self._end = _LONGEST

    @property
    def nbytes(self) -> int:
        return self._tokens.nbytes + self._salts.nbytes + self._positions.nbytes

    def add(self, salt: int, tokens: Sequence[int], reply_start: int) -> None:
        """The end of the prompt is kept too, so that a reply can be matched from its start."""
        prompt = _window(tokens[max(0, reply_start - _LONGEST) : reply_start])
        reply = tokens[reply_start:][: max(0, self._capacity - _LONGEST - 1)]
        if not reply:
            return
        text = np.array([*prompt, *reply, NO_TOKEN])
        start = self._end if self._end + len(text) <= _LONGEST + self._capacity else _LONGEST
        self._end = start + len(text)
        self._tokens[start : self._end] = text
        self._salts[start : self._end] = salt
        buckets = self._buckets(salt, sliding_window_view(text[:-2], _LONGEST))
        self._positions[buckets] = np.arange(start + _LONGEST, self._end - 1)[:, None]

    def find(self, salt: int, window: Tokens, longer_than: int) -> Match | None:
        """The longest n-gram that ends the `window` of a text's last tokens, and what followed it most recently."""
        positions = self._positions[self._buckets(salt, window)].tolist()
        for size, at in zip(reversed(_SIZES), reversed(positions), strict=True):
            if size <= longer_than:
                break
            found = at and self._salts[at] == salt and self._tokens[at] != NO_TOKEN
            if found and (self._tokens[at - size : at] == window[-size:]).all():
                following = self._tokens[at : at + MAX_DRAFT_NODES]
                return Match(size, np.where(np.logical_and.accumulate(following != NO_TOKEN), following, NO_TOKEN))
        return None

    def _buckets(self, salt: int, windows: Tokens) -> Tokens:
        return ((windows @ _MULTIPLIERS ^ salt) >> 16) % len(self._positions)


class HistoryIndex(NgramIndex):
    """A request's own n-grams, and the earlier reply that matches more of its last tokens than they do, if one does."""

    def __init__(self, history: ReplyHistory, request: Request) -> None:
        super().__init__()
        self._salt = salt_hash(request.cache_salt)
        self._history = history
        self._text = request.tokens
        self._reply_start = len(request.tokens)
        self._match: Match | None = None

    def extend(self, tokens: Sequence[int]) -> None:
        super().extend(tokens)
        self._match = self._history.find(self._salt, np.array(_window(self._text[-_LONGEST:])), self.match_length)
        if self._match:
            self.match_length = self._match.length

    def continuations(self, depth: int) -> Tokens:
        own = super().continuations(depth)
        return np.concatenate([self._match.continuation[None, :depth], own]) if self._match else own

    def counts(self, paths: Tokens) -> Floats:
        """The earlier reply counts as one more occurrence of the n-grams that a path shares with it."""
        counts = super().counts(paths)
        if self._match:
            depth = paths.shape[1]
            follows = np.full((len(paths), 1 + depth), True)
            follows[:, 1:] = np.logical_and.accumulate(paths == self._match.continuation[:depth], 1)
            counts += follows[..., None] & (self._match.length + np.arange(1 + depth)[:, None] >= _MATCHED_SIZES)
        return counts

    def close(self) -> None:
        self._history.add(self._salt, self._text, self._reply_start)


def salt_hash(salt: str) -> int:
    return int.from_bytes(hashlib.sha256(salt.encode(errors="surrogatepass")).digest()[:8], signed=True)


def _window(tokens: Sequence[int]) -> list[int]:
    return [NO_TOKEN] * (_LONGEST - len(tokens)) + list(tokens)
