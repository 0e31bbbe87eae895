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
from dflash2.engine.scheduler import ROWS_PER_REQUEST, affordable_rows, pass_sizes
from dflash2.errors import FitError, notices
from dflash2.loader.fit import CARD_RESERVE, FEWEST_STATES
from dflash2.util.system import memory_limit, resident_bytes

_HOST_SHARE = 0.5  # of the free memory, since other programs need it too
_CARD_SHARE = 0.9  # unless --context asks for more
_SHORTEST_CONTEXT = 64
# The recurrent states that are set aside before the context is fitted: as many as a quarter of the memory
# holds, up to this.
_ENOUGH_STATES = 8


@dataclass(frozen=True)
class MemoryPlan:
    """Sizes are in bytes. `--cache-gb` covers the blocks and the states. For a card, the host's memory is left out."""

    limits: KVLimits
    context: int
    requests: int
    blocks: int
    block_bytes: int  # of target and drafter together
    states: int
    state_bytes: int
    working_bytes: int  # a pass's buffers, and each running request's pending hidden states and n-gram table
    other_bytes: Mapping[str, int]  # by what they are for

    @classmethod
    def make(
        cls,
        target: Target,
        proposer: Proposer | None,
        settings: ServeSettings,
        asked_context: int | None = None,
        other_bytes: Mapping[str, int] = {},
        observers: Sequence[Observer] = (),
    ) -> Self:
        wanted = asked_context or target.context_length
        block_bytes = sum(storage.block_bytes for storage in storages_of(target, proposer)) or 1

        on_card = target.device.type == "cuda"
        decode_rows = ROWS_PER_REQUEST * settings.max_requests
        usual_rows = target.capabilities.prefill_chunk + decode_rows
        pass_rows = affordable_rows(target, settings.max_requests)

        def working_bytes(context: int) -> int:
            held = (
                each.request_bytes(context, on_host=on_host)
                for each in (proposer, *observers)
                for on_host in ([False] if on_card else [False, True])
                if each
            )
            buffers = target.pass_bytes(min(pass_rows, usual_rows) - decode_rows, decode_rows)
            return buffers + settings.max_requests * sum(held)

        def needed(context: int) -> float:
            return (context + draft_rows(proposer)) * block_bytes / KV_BLOCK_SIZE + states * target.state_bytes(context)

        def unclaimed() -> float:
            """All of a card but what the passes and the other parts need."""
            return memory_limit(target.device) - CARD_RESERVE - working_bytes(wanted) - sum(other_bytes.values())

        if settings.cache_gb:
            memory = settings.cache_gb * 1e9
        elif on_card:
            memory = max(0, unclaimed() - (1 - _CARD_SHARE) * memory_limit(target.device))
        else:
            memory = _host_memory(target.device, working_bytes(wanted) + sum(other_bytes.values()))
        states = int(min(max(FEWEST_STATES, memory / 4 // (target.state_bytes(wanted) or 1)), _ENOUGH_STATES))
        # A context that was asked for comes before spare states, and on a card before a margin and large passes.
        if asked_context and needed(wanted) > memory:
            states = FEWEST_STATES
        if asked_context and needed(wanted) > memory and on_card and not settings.cache_gb:
            smaller = [rows for rows in pass_sizes(usual_rows - decode_rows, settings.max_requests) if rows < pass_rows]
            while smaller and needed(wanted) > unclaimed():
                pass_rows = smaller.pop(0)
            memory = max(0, min(needed(wanted), unclaimed()))

        context = bisect_right(range(1, wanted + 1), memory, key=needed)
        if context < wanted:
            problem = (
                f"A context of {wanted:,} tokens needs {needed(wanted) / 1e9:.3g} GB of KV cache, "
                f"and there are {memory / 1e9:.3g} GB, which hold {context:,} tokens."
            )
            if asked_context or context < _SHORTEST_CONTEXT:
                shorter = f"Use --context {context}" if context >= _SHORTEST_CONTEXT else "Use a smaller model"
                raise FitError(
                    f"{problem} {shorter}{'' if on_card and not settings.cache_gb else ', or raise --cache-gb'}."
                )
            notices.warning("%s That is the context, unless you raise --cache-gb.", problem)

        # What one full context leaves goes half to more states and the rest to more blocks, as far as they are of use.
        conversations = settings.max_requests + settings.max_idle
        state_bytes = target.state_bytes(context)
        usable_states = 2 + settings.max_requests + (conversations * MAX_SNAPSHOTS if settings.max_idle else 0)
        states = min(states + int((memory - needed(context)) / 2 // state_bytes), usable_states) if state_bytes else 0
        table = blocks_for(context + draft_rows(proposer))
        blocks = min(max(table, int((memory - states * state_bytes) // block_bytes)), conversations * (table + 1))
        limits = KVLimits(context, blocks, max(0, states - 1), settings.max_idle, pass_rows)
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
            and f"{self.states * self.state_bytes / 1e9:.3g} GB of recurrent states or sliding windows "
            f"({self.states}, each {self.state_bytes / 1e6:.3g} MB)",
            f"{self.working_bytes / 1e9:.3g} GB of working memory",
            *(f"{size / 1e9:.3g} GB for {purpose}" for purpose, size in self.other_bytes.items()),
        ]
        return (
            f"Context: {self.context:,} tokens, for {self.requests} requests at once and {self.limits.prefix_entries} "
            f"cached conversations. Memory beside the weights: at most {self.total_bytes / 1e9:.3g} GB, which is "
            f"{', '.join(part for part in parts if part)}."
        )


def _host_memory(device: torch.device, other_bytes: int) -> float:
    share = _HOST_SHARE * max(0, memory_limit(device) - (resident_bytes() if device.type == "cpu" else 0))
    return max(share - other_bytes, share / 2)
