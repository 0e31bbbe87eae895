"""N-gram lookup (prompt lookup decoding) over one request's prompt and reply."""

import sys
from collections.abc import Sequence

import numpy as np

from dflash2.engine.sampler import Floats, Tokens

NGRAM_SIZES = (1, 2, 3, 5, 8, 16, 32)
NO_TOKEN = -1

_LONGEST = NGRAM_SIZES[-1]
_OFFSETS = np.arange(-_LONGEST, 0)
# One matmul hashes all n-grams that end before a position: preceding tokens @ multipliers + salts.
_RANDOM = np.random.default_rng(0).integers(-(2**63), 2**63, (1 + _LONGEST, len(NGRAM_SIZES)))
_SALTS = _RANDOM[0]
_MULTIPLIERS = _RANDOM[1:] * (-_OFFSETS[:, None] <= NGRAM_SIZES)
_SPARE_BITS = 8  # 256 buckets for each token keep the table under 3% full
_MIN_BITS = 18  # 1 MB
_MAX_BITS = 23  # 32 MB; past 32,768 tokens the table only gets fuller


def index_bytes(tokens: int) -> int:
    """The size of an `NgramIndex` over so many tokens, nearly all of which is its table."""
    return 4 << _table_bits(tokens)


def _table_bits(tokens: int) -> int:
    return min(max(tokens.bit_length() + _SPARE_BITS, _MIN_BITS), _MAX_BITS)


class NgramIndex:
    """Finds earlier occurrences of the text's last n tokens, and counts n-grams.

    Matching runs in every pass, so it is a plain string search, which takes microseconds. The hash table of counts
    is updated only when a tree is built. A hash collision can make a draft worse, but never changes the output.
    """

    def __init__(self) -> None:
        self.size = 0
        self.match_length = 0  # the largest n in NGRAM_SIZES for which the last n tokens occurred before
        self._string = ""  # one character for each token
        self._match_ends: list[int] = []  # the longest match first
        self._unhashed: list[int] = []
        self._tokens: Tokens = np.full(_LONGEST, NO_TOKEN)  # the hashed tokens, after padding
        self._reset_table(_MIN_BITS)

    def extend(self, tokens: Sequence[int]) -> None:
        self.size += len(tokens)
        self._unhashed += tokens
        self._string += "".join([chr(token % sys.maxunicode) for token in tokens])
        self._match_ends = []
        self.match_length = 0
        end = self.size - 1  # a token must follow the match
        for size in NGRAM_SIZES:
            # A longer match contains a shorter one, so each search resumes where the last one stopped.
            start = self._string.rfind(self._string[-size:], 0, end)
            if start < 0:
                break
            end = start + size
            self.match_length = size
            if end not in self._match_ends:
                self._match_ends.insert(0, end)

    def continuations(self, depth: int) -> Tokens:
        """[matches, depth]: the tokens that followed the latest match of each size, the longest match first."""
        self._hash_new_tokens()
        starts = np.array(self._match_ends, np.int64)[:, None] + _LONGEST
        # A continuation that reaches the end of the text repeats itself.
        return self._tokens[starts + np.arange(depth) % (len(self._tokens) - starts)]

    def counts(self, paths: Tokens) -> Floats:
        """[paths, 1 + depth, sizes]: how often n-grams occur in the text with a token after them.

        `paths` is [paths, depth]. Entry [p, d] is for the n-grams that end the text plus d tokens of path p.
        """
        self._hash_new_tokens()
        texts = np.empty((len(paths), _LONGEST + paths.shape[1]), np.int64)
        texts[:, :_LONGEST] = self._tokens[-_LONGEST:]
        texts[:, _LONGEST:] = paths
        counts = self._counts.take(self._buckets(texts, np.arange(_LONGEST, texts.shape[1] + 1)))
        return np.minimum.accumulate(counts, 2)  # only a collision makes an n-gram more common than its suffix

    def close(self) -> None:
        """Is called when the index's request has ended."""

    def _hash_new_tokens(self) -> None:
        if not self._unhashed:
            return
        first = len(self._tokens)
        self._tokens = np.concatenate([self._tokens, self._unhashed])
        self._unhashed = []
        if (bits := _table_bits(self.size)) > self._bits:
            self._reset_table(bits)
            first = _LONGEST
        buckets = self._buckets(self._tokens, np.arange(first, len(self._tokens)))
        np.add.at(self._counts, buckets.ravel(), np.float32(1))

    def _reset_table(self, bits: int) -> None:
        self._bits = bits
        self._counts = np.zeros(1 << bits, np.float32)

    def _buckets(self, texts: Tokens, ends: Tokens) -> Tokens:
        """[..., ends, sizes], for the n-grams just before each end. Negative buckets index from the table's end."""
        return (texts.take(ends[:, None] + _OFFSETS, -1) @ _MULTIPLIERS + _SALTS) >> (64 - self._bits)
