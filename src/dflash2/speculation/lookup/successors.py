"""Which token follows the last one, two and three tokens: in a drafter's training replies, or in rejected rows."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from dflash2.engine.contracts import Draft
from dflash2.engine.sampler import Floats, Tokens
from dflash2.speculation.lookup.ngram import NO_TOKEN

CONTEXT = 3  # tokens
FEATURES = 3 * CONTEXT
# Stored tables depend on these. Row i multiplies the i-th of the three tokens, and column n hashes the last n + 1.
_MULTIPLIERS = np.array(
    [
        [0, 0, 0x7F4A7C15F39],
        [0, 0x2545F4914F7, 0x1B873593CC9],
        [0x1E3779B97F5, 0x3F58476D1CF, 0x14D049BB133],
    ]
)
_SLOT_SHIFT = 20
_CHECK_SHIFT = 12
_CERTAIN = 255


class Successors(NamedTuple):
    """A hash table with one entry in each slot. A collision can make a draft worse, but never changes the output."""

    checks: NDArray[np.uint8]  # eight more bits of the context's hash
    tokens: NDArray[np.int32]  # what most often followed it
    shares: NDArray[np.uint8]  # how often, out of 255. It is 0 in an empty slot

    @classmethod
    def empty(cls, slots: int) -> Self:
        return cls(np.zeros(slots, np.uint8), np.zeros(slots, np.int32), np.zeros(slots, np.uint8))

    def add_texts(self, texts: Iterable[Sequence[int]]) -> None:
        """Of the contexts that fall on one slot, the most frequent keeps it, unless an earlier entry there is surer."""
        windows = [sliding_window_view(np.array(text), CONTEXT + 1) for text in texts if len(text) > CONTEXT]
        if not windows:
            return
        grams = np.concatenate(windows)
        pairs = np.stack([(grams[:, :-1] @ _MULTIPLIERS).ravel(), grams[:, -1].repeat(CONTEXT)], 1)
        pairs, counts = np.unique(pairs, axis=0, return_counts=True)
        context = np.unique(pairs[:, 0], return_inverse=True)[1]
        totals = np.bincount(context, counts)[context]
        order = np.lexsort((counts, totals))  # the last write to a slot stays
        shares = np.ceil(_CERTAIN * counts / (totals + 1))
        order = order[shares[order] > self.shares[self._slots(pairs[order, 0])]]
        self._write(pairs[order, 0], pairs[order, 1], shares[order])

    def add_rejected(self, before: Sequence[int], draft: Draft, accepted: Sequence[int], predicted: Tokens) -> None:
        """After a wrong draft token, the target's rows often still predict the text that comes a little later.

        `before` is the text up to the draft's root, and `predicted` the target's likeliest token in each row.
        """
        contexts = [_last(before)]
        for token, parent in zip(draft.tokens, draft.parents, strict=True):
            contexts.append([*contexts[parent + 1][1:], token])
        rows = [row for row in range(len(contexts)) if row not in accepted]
        self._write(np.array(contexts)[rows] @ _MULTIPLIERS, predicted[rows, None], _CERTAIN)

    def continuation(self, text: Sequence[int], depth: int) -> list[int]:
        """Each token follows the longest context that is known. It ends with NO_TOKEN where none is."""
        tokens = _last(text)
        checks, successors, shares = self.checks.data, self.tokens.data, self.shares.data  # quicker to index one by one
        for _ in range(depth):
            oldest, older, newest = tokens[-CONTEXT:]
            for first, second, third in _LONGEST_FIRST:
                hashed = oldest * first + older * second + newest * third
                slot = (hashed >> _SLOT_SHIFT) % len(checks)
                if shares[slot] and checks[slot] == hashed >> _CHECK_SHIFT & 255:
                    tokens.append(successors[slot])
                    break
            else:
                break
        return tokens[CONTEXT:] + [NO_TOKEN] * (CONTEXT + depth - len(tokens))

    def features(self, hashes: Tokens, paths: Tokens) -> Floats:
        """[paths, depth, FEATURES]. By context: whether its successor is the path's, its share if so, and if not."""
        slots = self._slots(hashes)
        shares = self.shares.take(slots) * (self.checks.take(slots) == (hashes >> _CHECK_SHIFT).astype(np.uint8))
        agreeing = shares * (self.tokens.take(slots) == paths[..., None])
        return np.concatenate([agreeing > 0, agreeing / _CERTAIN, (shares - agreeing) / _CERTAIN], 2, dtype=np.float32)

    def _slots(self, hashes: Tokens) -> Tokens:
        return (hashes >> _SLOT_SHIFT) % len(self.checks)

    def _write(self, hashes: Tokens, tokens: Tokens, shares: Floats | int) -> None:
        slots = self._slots(hashes)
        self.checks[slots] = hashes >> _CHECK_SHIFT
        self.tokens[slots] = tokens
        self.shares[slots] = shares


_LONGEST_FIRST = _MULTIPLIERS.T[::-1].tolist()


def context_hashes(text: Sequence[int], paths: Tokens) -> Tokens:
    """[paths, depth, CONTEXT]: of the tokens before each draft token."""
    texts = np.empty((len(paths), CONTEXT + paths.shape[1]), np.int64)
    texts[:, :CONTEXT] = _last(text)
    texts[:, CONTEXT:] = paths
    return texts.take(np.arange(paths.shape[1])[:, None] + np.arange(CONTEXT), 1) @ _MULTIPLIERS


def _last(text: Sequence[int]) -> list[int]:
    return [NO_TOKEN] * (CONTEXT - len(text)) + list(text[-CONTEXT:])
