"""A cached prefix: the chained hashes that name its tokens, its block table, and snapshots of its recurrent state."""

import hashlib
from array import array
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any

from dflash2.backends.segments import KV_BLOCK_SIZE, State
from dflash2.engine.contracts import Observer, common_length

MAX_SNAPSHOTS = 6  # of one prefix
_MAX_PINNED = 3


class BlockHashes:
    """Each block's hash covers the hash before it, so equal hashes mean equal prefixes, under the same salt.

    Args:
        tokens: A request's own list, which grows.
        token_shift: How many of the tokens after a position its KV cache depends on.
    """

    def __init__(self, tokens: list[int], salt: str, token_shift: int) -> None:
        self.tokens = tokens
        self.token_shift = token_shift
        self._chain = [hashlib.sha256(salt.encode(errors="surrogatepass")).digest()]  # entry n is for n blocks

    def of(self, length: int) -> bytes:
        """The hash of the first `length` tokens."""
        blocks, rest = divmod(length, KV_BLOCK_SIZE)
        while (block := len(self._chain) - 1) < blocks:
            self._chain.append(self._extend(block, KV_BLOCK_SIZE))
        return self._extend(blocks, rest) if rest else self._chain[blocks]

    def common_length(self, other: "BlockHashes") -> int:
        """How many leading tokens have the same KV cache in both texts."""
        known = min(len(self.tokens), len(other.tokens)) - self.token_shift
        starts = range(0, known + 1, KV_BLOCK_SIZE)
        block = bisect_left(starts, True, key=lambda start: self.of(start) != other.of(start)) - 1
        if block < 0:  # the salts differ
            return 0
        rest = common_length(self._tokens_of(block, KV_BLOCK_SIZE), other._tokens_of(block, KV_BLOCK_SIZE))
        return max(0, block * KV_BLOCK_SIZE + rest - self.token_shift)

    def _tokens_of(self, block: int, count: int) -> list[int]:
        start = block * KV_BLOCK_SIZE
        return self.tokens[start : start + count + self.token_shift]

    def _extend(self, block: int, count: int) -> bytes:
        return hashlib.sha256(self._chain[block] + array("q", self._tokens_of(block, count))).digest()


@dataclass(eq=False)
class Snapshot:
    """A recurrent state cannot be truncated, so a hybrid resumes only where a copy of it was kept."""

    length: int
    state: State
    pinned: bool = False  # later prompts are likely to diverge here


@dataclass(eq=False)
class Prefix:
    """What one request, running or finished, holds in the pool."""

    hashes: BlockHashes
    prompt_length: int
    history_length: int  # of the prompt without the opening of the reply's turn, which a template may rewrite
    blocks: list[int] = field(default_factory=list)
    length: int = 0  # the tokens that others may reuse. Their KV cache is final, in the target and the drafter
    snapshots: list[Snapshot] = field(default_factory=list)  # shortest first; other prefixes may hold them too
    observed: dict[Observer, Any] = field(default_factory=dict)  # as in `Request`

    def add_snapshot(self, snapshot: Snapshot) -> None:
        self.snapshots.append(snapshot)
        if len(self.snapshots) > MAX_SNAPSHOTS:
            self.drop_spare_snapshot()

    def drop_spare_snapshot(self) -> bool:
        """Thin out the snapshots by one, keeping them densest near the end of the text, where prompts usually diverge.

        Returns False if all are needed: the last two for the next turn, the first pinned ones for other conversations,
        and the last pinned one for when a template rewrites this conversation.
        """
        pinned = [snapshot for snapshot in self.snapshots if snapshot.pinned]
        needed = pinned[: _MAX_PINNED - 1] + pinned[-1:] + self.snapshots[-2:]
        lengths = [0, *(snapshot.length for snapshot in self.snapshots)]

        def relative_gap(index: int) -> float:
            after = lengths[index + 2]
            return (after - lengths[index]) / (1 + lengths[-1] - after)

        if spare := [index for index, snapshot in enumerate(self.snapshots) if snapshot not in needed]:
            del self.snapshots[min(spare, key=relative_gap)]
        return bool(spare)
