"""The prefixes of running requests and of the latest finished ones: finding the best for a prompt, and eviction."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from dflash2.backends.segments import KV_BLOCK_SIZE, blocks_for
from dflash2.engine.contracts import Observer
from dflash2.engine.kv_cache.disk import DiskCache
from dflash2.engine.kv_cache.pool import BlockPool
from dflash2.engine.kv_cache.prefix import BlockHashes, Prefix, Snapshot


@dataclass(frozen=True)
class KVLimits:
    """How much KV cache an engine may hold.

    Attributes:
        context: The most tokens in one request, if that is fewer than the target can take.
        blocks: The size of the pool, which holds at least the context. By default it grows as needed.
        states: The most recurrent states, those of running requests and snapshots together.
        prefix_entries: How many finished requests stay cached. With none, running requests share nothing either.
        pass_rows: The most tokens in one pass, of prompts and drafts together. By default, what the device affords.
        disk: Where prefixes are kept across restarts.
    """

    context: int | None = None
    blocks: int | None = None
    states: int | None = None
    prefix_entries: int = 0
    pass_rows: int | None = None
    disk: DiskCache | None = None


class Hit(NamedTuple):
    """What the cache has for a prompt."""

    length: int  # the tokens that need no prefill
    blocks: list[int]  # the blocks that hold those tokens. The last may be partly filled, or go on with other tokens
    snapshots: list[Snapshot]  # the last is at `length`
    common: dict[Prefix, int]  # the tokens that each cached prefix has in common with the prompt, computed or not
    earlier_prompt_tokens: int = 0  # the hit's first tokens that are a whole earlier prompt, perhaps with its reply
    observed: Mapping[Observer, Any] = {}  # that of the prefix which was hit


class PrefixCache:
    def __init__(self, pool: BlockPool, limits: KVLimits, *, recurrent: bool) -> None:
        self.running: list[Prefix] = []
        self.finished: list[Prefix] = []  # the oldest first
        self._pool = pool
        self._limits = limits
        self._recurrent = recurrent

    @property
    def states(self) -> int:
        """The recurrent states that are held."""
        snapshots = {snapshot for prefix in self.finished + self.running for snapshot in prefix.snapshots}
        return len(snapshots) + len(self.running) * self._recurrent

    def lookup(self, prompt: BlockHashes, limit: int) -> Hit:
        """The longest prefix, of up to `limit` tokens, from which prefill can go on."""
        common = {prefix: prompt.common_length(prefix.hashes) for prefix in self.running + self.finished}
        best = Hit(0, [], [], common)
        for prefix, length in common.items():
            length = min(length, prefix.length, limit)
            snapshots = [snapshot for snapshot in prefix.snapshots if snapshot.length <= length]
            if self._recurrent:
                length = snapshots[-1].length if snapshots else 0
            if (length, len(snapshots)) > (best.length, len(best.snapshots)):
                ends = (prefix.history_length, prefix.prompt_length - 1, prefix.prompt_length, prefix.length)
                earlier_prompt_tokens = max((end for end in ends if prefix.history_length <= end <= length), default=0)
                best = Hit(
                    length,
                    prefix.blocks[: blocks_for(length)],
                    snapshots,
                    common,
                    earlier_prompt_tokens,
                    prefix.observed,
                )
        return best

    def fits(self, hit: Hit, blocks: int) -> bool:
        """Whether one more request can run with a table of `blocks`, once all finished prefixes are evicted."""
        if not self.running:
            return True
        if self._limits.states and len(self.running) + 2 > self._limits.states:  # one is left for a snapshot
            return False
        shared = hit.blocks[: hit.length // KV_BLOCK_SIZE]
        held = set(shared).union(*(prefix.blocks for prefix in self.running))
        # A spare block for each running request keeps the newcomer from being preempted at once.
        return len(held) + blocks - len(shared) + len(self.running) <= self._pool.capacity

    def start(self, prefix: Prefix, hit: Hit, blocks: int) -> None:
        """Give a new prefix its table: the hit's full blocks, a copy of its partial one, and empty ones."""
        full = hit.length // KV_BLOCK_SIZE
        self.running.append(prefix)
        prefix.blocks += self._pool.share(hit.blocks[:full])
        prefix.snapshots += hit.snapshots
        prefix.length = hit.length
        for earlier in list(self.finished):
            if hit.common.get(earlier, 0) >= earlier.history_length > 0:  # the same conversation, a turn later
                self._evict(earlier)
        # The oldest prefix will be evicted when this request finishes. A pool without a size limit evicts it now,
        # and reuses its blocks instead of growing.
        if not self._limits.blocks and hit.common and len(self.finished) >= max(1, self._limits.prefix_entries):
            self._evict(self.finished[0])
        self.grow(prefix, blocks)
        if full < len(hit.blocks):  # the partial block may have been freed just now, but nothing has been written since
            self._pool.copy(hit.blocks[full], prefix.blocks[full])
        self.trim_snapshots()

    def grow(self, prefix: Prefix, blocks: int) -> bool:
        """Extend the prefix's block table to `blocks`. False if other running requests hold too much of the pool."""
        while len(prefix.blocks) < blocks:
            while self._pool.full and self.finished:
                self._evict_block()
            if self._pool.full and len(self.running) > 1:
                return False
            prefix.blocks.append(self._pool.allocate())
        return True

    def finish(self, prefix: Prefix) -> None:
        self.running.remove(prefix)
        self.finished.append(prefix)
        self._truncate(prefix, prefix.length)
        if len(self.finished) > self._limits.prefix_entries:
            self._evict(self.finished[0])
        self.trim_snapshots()

    def trim_snapshots(self) -> None:
        """Evict snapshots until `limits.states` holds: first the spare ones, then those of the oldest requests."""
        while self._limits.states and self.states > self._limits.states:
            prefixes = self.finished + self.running
            if not any(prefix.drop_spare_snapshot() for prefix in prefixes):
                victim = next(prefix for prefix in prefixes if prefix.snapshots)
                victim.snapshots.pop()

    def _evict_block(self) -> None:
        """The oldest finished prefix loses its last block, since its start is the likeliest part to be reused."""
        oldest = self.finished[0]
        self._truncate(oldest, (len(oldest.blocks) - 1) * KV_BLOCK_SIZE)

    def _evict(self, prefix: Prefix) -> None:
        self._truncate(prefix, 0)

    def _truncate(self, prefix: Prefix, length: int) -> None:
        prefix.length = length
        prefix.snapshots = [snapshot for snapshot in prefix.snapshots if snapshot.length <= length]
        self._pool.release(prefix.blocks, keep=blocks_for(length))
        if not length:
            self.finished.remove(prefix)
