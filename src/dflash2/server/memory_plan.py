"""How much memory a server may hold, settled before the first request from what each part reports."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from dflash2.backends.segments import KV_BLOCK_SIZE, blocks_for
from dflash2.config.serving import ServeSettings
from dflash2.engine.contracts import Observer, Proposer, Target
from dflash2.engine.kv_cache.manager import draft_rows, storages_of
from dflash2.engine.kv_cache.prefix import MAX_SNAPSHOTS
from dflash2.engine.kv_cache.prefix_cache import KVLimits
from dflash2.errors import DFlash2Error, notices
from dflash2.util.system import memory_limit, resident_bytes

_FREE_MEMORY_SHARE = {"cuda": 0.8}  # elsewhere half, since other programs need the memory too
_SHORTEST_CONTEXT = 64
_ROWS_PER_REQUEST = 4  # in a decode step of a full batch
# The recurrent states that are set aside before the context is fitted: as many as a quarter of the memory holds,
# within these bounds. One of them is for the copy that is made before an older snapshot is evicted.
_FEWEST_STATES = 2
_ENOUGH_STATES = 8


@dataclass(frozen=True)
class MemoryPlan:
    """Sizes are in bytes. `--cache-gb` covers the blocks and the states."""

    limits: KVLimits
    context: int
    requests: int
    blocks: int
    block_bytes: int  # of target and drafter together
    states: int
    state_bytes: int
    working_bytes: int  # a pass's buffers, and each running request's n-gram table and pending hidden states
    other_bytes: Mapping[str, int]  # by what they are for

    @classmethod
    def make(
        cls,
        target: Target,
        proposer: Proposer | None,
        settings: ServeSettings,
        other_bytes: Mapping[str, int] = {},
        observers: Sequence[Observer] = (),
    ) -> Self:
        if settings.context and settings.context > target.context_length:
            raise DFlash2Error(
                f"--context is {settings.context:,}, and the model takes {target.context_length:,} tokens. Lower it."
            )
        wanted = settings.context or target.context_length
        block_bytes = sum(storage.block_bytes for storage in storages_of(target, proposer)) or 1

        def working_bytes(context: int) -> int:
            buffers = target.pass_bytes(target.capabilities.prefill_chunk, _ROWS_PER_REQUEST * settings.max_requests)
            return buffers + settings.max_requests * sum(
                each.request_bytes(context) for each in (proposer, *observers) if each
            )

        beside_cache = working_bytes(wanted), sum(other_bytes.values())
        memory = settings.cache_gb * 1e9 if settings.cache_gb else _default_memory(target.device, *beside_cache)
        states = int(min(max(_FEWEST_STATES, memory / 4 // (target.state_bytes(wanted) or 1)), _ENOUGH_STATES))

        def needed(context: int) -> float:
            return (context + draft_rows(proposer)) * block_bytes / KV_BLOCK_SIZE + states * target.state_bytes(context)

        context = bisect_right(range(1, wanted + 1), memory, key=needed)
        if context < wanted:
            problem = (
                f"A context of {wanted:,} tokens needs {needed(wanted) / 1e9:.3g} GB of KV cache, "
                f"and there are {memory / 1e9:.3g} GB, which hold {context:,} tokens."
            )
            if settings.context or context < _SHORTEST_CONTEXT:
                raise DFlash2Error(f"{problem} Lower --context, raise --cache-gb, or use a smaller model.")
            notices.warning("%s That is the context, unless you raise --cache-gb.", problem)

        # What one full context leaves goes half to more states and the rest to more blocks, as far as they are of use.
        conversations = settings.max_requests + settings.max_idle
        state_bytes = target.state_bytes(context)
        usable_states = 2 + settings.max_requests + (conversations * MAX_SNAPSHOTS if settings.max_idle else 0)
        states = min(states + int((memory - needed(context)) / 2 // state_bytes), usable_states) if state_bytes else 0
        table = blocks_for(context + draft_rows(proposer))
        blocks = min(max(table, int((memory - states * state_bytes) // block_bytes)), conversations * (table + 1))
        limits = KVLimits(context, blocks, max(0, states - 1), settings.max_idle)
        sizes = blocks, block_bytes, states, state_bytes, working_bytes(context), other_bytes
        return cls(limits, context, settings.max_requests, *sizes)

    @property
    def total_bytes(self) -> int:
        cache_bytes = self.blocks * self.block_bytes + self.states * self.state_bytes
        return cache_bytes + self.working_bytes + sum(self.other_bytes.values())

    def __str__(self) -> str:
        parts = [
            f"{self.blocks * self.block_bytes / 1e9:.3g} GB of KV cache "
            f"({self.blocks * KV_BLOCK_SIZE:,} tokens of {self.block_bytes / KV_BLOCK_SIZE / 1e3:.3g} KB)",
            self.states
            and f"{self.states * self.state_bytes / 1e9:.3g} GB of recurrent states "
            f"({self.states} of {self.state_bytes / 1e6:.3g} MB)",
            f"{self.working_bytes / 1e9:.3g} GB of working memory",
            *(f"{size / 1e9:.3g} GB for {purpose}" for purpose, size in self.other_bytes.items()),
        ]
        return (
            f"Context: {self.context:,} tokens, for {self.requests} requests at once and {self.limits.prefix_entries} "
            f"cached conversations. Memory beside the weights: at most {self.total_bytes / 1e9:.3g} GB, which is "
            f"{', '.join(part for part in parts if part)}."
        )


def _default_memory(device: torch.device, working_bytes: int, other_bytes: int) -> float:
    free = memory_limit(device) - ((resident_bytes() or 0) if device.type == "cpu" else 0)
    share = min(max(0, free), 1e15) * _FREE_MEMORY_SHARE.get(device.type, 0.5)
    memory = max(share - working_bytes - other_bytes, share / 2)
    # What a card has beyond the share is needed for activations and CUDA graphs, so a pass cannot borrow from it.
    return min(memory, max(0, share - working_bytes)) if device.type == "cuda" else memory
