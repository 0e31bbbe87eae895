"""Gives each request its blocks and its slot, in the target and the proposer, and takes them back."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch

from dflash2.backends.kv_cache import BlockStorage
from dflash2.backends.segments import KV_BLOCK_SIZE, blocks_for
from dflash2.engine.contracts import MAX_DRAFT_NODES, Observer, Proposer, Request, Target
from dflash2.engine.kv_cache.pool import BlockPool
from dflash2.engine.kv_cache.prefix import BlockHashes, Prefix, Snapshot
from dflash2.engine.kv_cache.prefix_cache import Hit, KVLimits, PrefixCache

_MIN_SAVING = KV_BLOCK_SIZE  # tokens; a smaller cache hit is not worth waiting for, or an extra pass for a snapshot
_MAX_REPLY_OPENING = 32  # the tokens that a chat template adds after the last turn


@dataclass(eq=False, kw_only=True)
class CachedRequest(Request):
    """A request as the KV cache sees it."""

    prompt_length: int
    hashes: BlockHashes
    prefill_end: int  # the length up to which it is prefilled. After preemption, that includes the reply so far
    max_hit: int  # the most tokens that it may take from the prefix cache
    # For a hybrid: the lengths at which a prefill chunk ends for a snapshot, and whether to pin it.
    snapshot_points: dict[int, bool] = field(default_factory=dict)

    @property
    def chunk_end(self) -> int:
        return min(self.snapshot_points, default=self.prefill_end)


def storages_of(target: Target, proposer: Proposer | None) -> list[BlockStorage]:
    return [target.storage, proposer.storage] if proposer and proposer.storage else [target.storage]


def draft_rows(proposer: Proposer | None) -> int:
    """The positions that a block table covers beyond a request's tokens."""
    return MAX_DRAFT_NODES if proposer else 0


class KVCacheManager:
    """A request that does not `speculate` has no drafter KV cache, so it neither reuses nor leaves a prefix."""

    def __init__(
        self,
        target: Target,
        proposer: Proposer | None,
        observers: Sequence[Observer],
        limits: KVLimits,
        end_tokens: Collection[int],
    ) -> None:
        self.context_length = min(limits.context or target.context_length, target.context_length)
        self.token_shift = proposer.token_shift if proposer else 0
        self.pool = BlockPool(target.allocator, storages_of(target, proposer), limits.blocks)
        self._recurrent = target.state_bytes(1) > 0
        self.prefix_cache = PrefixCache(self.pool, limits, recurrent=self._recurrent)
        self._target = target
        self._proposer = proposer
        self._observers = observers
        self._limits = limits
        self._end_tokens = end_tokens
        self._draft_rows = draft_rows(proposer)
        self._prefixes: dict[CachedRequest, Prefix] = {}  # of the running requests

    def lookup(self, request: CachedRequest) -> Hit:
        if not self._shares(request):
            return Hit(0, [], [], {})
        return self.prefix_cache.lookup(request.hashes, request.max_hit)

    def waits_for_shared_prefill(self, request: CachedRequest, hit: Hit) -> bool:
        """Whether the request should wait, because a running one is about to prefill a prefix that both share."""
        for leader, prefix in self._prefixes.items():
            common = min(hit.common.get(prefix, 0), request.max_hit, leader.prefill_end)
            if self._shares(leader) and common > leader.computed and common >= hit.length + _MIN_SAVING:
                self._snapshot_near(leader, common)
                return True
        return False

    def can_allocate(self, request: CachedRequest, hit: Hit) -> bool:
        return self.prefix_cache.fits(hit, self._blocks_needed(request))

    def allocate(self, request: CachedRequest, hit: Hit) -> None:
        """Give the request blocks for all of its tokens, and a slot that goes on from the hit or from the disk."""
        turn_ends = self._turn_ends(request)
        prefix = Prefix(request.hashes, request.prompt_length, turn_ends[-1], request.blocks)
        request.observed = prefix.observed = dict(hit.observed)
        self._prefixes[request] = prefix
        self.prefix_cache.start(prefix, hit, self._blocks_needed(request))
        state = hit.snapshots[-1].state if hit.snapshots else None
        disk = self._limits.disk if self._shares(request) else None
        if disk and (restored := disk.restore(self.pool, prefix, request.max_hit)):
            state = restored.state
            prefix.add_snapshot(restored)
            self.prefix_cache.trim_snapshots()
        request.computed = prefix.length
        request.slot = self._target.attach(request.blocks, request.computed, state)
        for observer in self._observers if request.speculate else ():
            observer.open(request)
        if self._recurrent and self._shares(request):
            self._plan_snapshots(request, hit, turn_ends)

    def grow(self, request: CachedRequest) -> bool:
        """Extend the request's block table for the next pass. False if that needs another request to be preempted."""
        blocks = self._blocks_needed(request)
        return len(request.blocks) >= blocks or self.prefix_cache.grow(self._prefixes[request], blocks)

    def publish(self, request: CachedRequest) -> None:
        """After a prefill chunk, let other requests reuse what this one has computed."""
        if not self._shares(request):
            return
        prefix = self._prefixes[request]
        prefix.length = self._flush(request, min(request.computed, request.prefill_end - self.token_shift))
        if self._recurrent and (request.computed < request.prefill_end or request.snapshot_points):
            pinned = request.snapshot_points.pop(request.computed, False)
            prefix.add_snapshot(Snapshot(request.computed, self._target.snapshot(request.slot), pinned))
            self.prefix_cache.trim_snapshots()

    @torch.inference_mode()
    def release(self, request: CachedRequest, *, keep: bool) -> None:
        """Take back the request's slot and blocks. With `keep`, its KV cache stays in the prefix cache."""
        prefix = self._prefixes.pop(request, None)
        if not prefix:
            return
        prefix.length = 0
        try:
            if keep and self._shares(request):
                self._keep(request, prefix)
        finally:
            self.prefix_cache.finish(prefix)
            request.blocks = []
            request.computed = 0
            request.snapshot_points = {}
            if request.slot >= 0:
                self._target.close(request.slot)
                for observer in self._observers if request.speculate else ():
                    observer.close(request)
                request.observed = {}
                request.slot = -1

    def _keep(self, request: CachedRequest, prefix: Prefix) -> None:
        prefix.length = self._flush(request, request.computed)
        latest = prefix.snapshots[-1].length if prefix.snapshots else 0
        if self._recurrent and prefix.length == request.computed > latest:
            prefix.add_snapshot(Snapshot(request.computed, self._target.snapshot(request.slot)))
        if self._limits.disk:
            self._limits.disk.save(self.pool, prefix)

    def _shares(self, request: CachedRequest) -> bool:
        return request.speculate and self._limits.prefix_entries > 0

    def _blocks_needed(self, request: CachedRequest) -> int:
        return blocks_for(len(request.tokens) + self._draft_rows)

    def _flush(self, request: CachedRequest, length: int) -> int:
        return self._proposer.flush(request, length) if self._proposer else length

    def _turn_ends(self, request: CachedRequest) -> list[int]:
        """The lengths after each turn of the prompt. A prompt that is no chat counts as one turn."""
        prompt = request.tokens[: request.prompt_length - 1]
        ends = [at + 1 - self.token_shift for at, token in enumerate(prompt) if at and token in self._end_tokens]
        return ends if ends and ends[-1] + _MAX_REPLY_OPENING >= len(prompt) else [*ends, len(prompt)]

    def _plan_snapshots(self, request: CachedRequest, hit: Hit, turn_ends: list[int]) -> None:
        """Plan snapshots where a later prompt is likely to diverge from this one.

        That is after the system prompt, after the last turn, and where cached prompts diverge from it. When the user
        speaks again, Qwen's templates drop all reasoning since the user last spoke. So the last turn's snapshot is
        pinned, unless the prompt merely extends an earlier one, as a tool's result does.
        """
        diverged = [common for prefix, common in hit.common.items() if common < prefix.prompt_length - self.token_shift]
        extends = len(diverged) < len(hit.common)
        snapshot_points = {turn_ends[-1]: not extends, turn_ends[0]: True}
        request.snapshot_points = {
            at: pinned for at, pinned in snapshot_points.items() if at > max(request.computed, _MIN_SAVING)
        }
        self._snapshot_near(request, min(max(diverged, default=0), request.max_hit))

    def _snapshot_near(self, request: CachedRequest, length: int) -> None:
        """Pin a snapshot at `length`, unless the request gets one shortly before that anyway."""
        if not self._recurrent:
            return
        snapshots = self._prefixes[request].snapshots
        latest = max(
            at for at in (0, *(snapshot.length for snapshot in snapshots), *request.snapshot_points) if at <= length
        )
        if length >= latest + _MIN_SAVING and length > request.computed:
            request.snapshot_points[length] = True
