"""How much cache a server may hold, settled before the first request."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from dflash2.config.fields import Fields
from dflash2.config.serving import ServeSettings
from dflash2.core import MAX_DRAFT_NODES
from dflash2.errors import DFlash2Error, notices
from dflash2.kv_cache.prefix_cache import KVBudget
from dflash2.system import memory_limit, resident_bytes

if TYPE_CHECKING:
    from dflash2.loader.model import LoadedModel

_SHARE = {"cuda": 0.8}  # of the free memory; half where other programs need it too
_SHORTEST_CONTEXT = 64
_SAVED_STATES = 3  # a recurrent slot's own, and those that a later turn may go back to


@dataclass(frozen=True)
class MemoryPlan:
    budget: KVBudget
    context: int
    token_bytes: int
    requests: int

    @classmethod
    def make(cls, loaded: "LoadedModel", settings: ServeSettings) -> "MemoryPlan":
        most = loaded.target.context_length
        if settings.context and settings.context > most:
            raise DFlash2Error(f"--context is {settings.context:,}, and the model takes {most:,} tokens. Lower it.")
        token_bytes, slot_bytes = _cache_bytes(loaded)
        budget = settings.cache_gb * 1e9 if settings.cache_gb else _spare_bytes(loaded)
        overhead = MAX_DRAFT_NODES + math.ceil(slot_bytes / token_bytes)
        context, tokens = settings.context or most, int(budget / token_bytes)
        if (fits := max(0, tokens - overhead)) < context:
            problem = (
                f"A context of {context:,} tokens needs {(context + overhead) * token_bytes / 1e9:.3g} GB of cache, "
                f"and there are {budget / 1e9:.3g} GB, which hold {fits:,} tokens."
            )
            if settings.context or fits < _SHORTEST_CONTEXT:
                raise DFlash2Error(f"{problem} Lower --context, raise --cache-gb, or use a smaller model.")
            notices.warning("%s That is the context, unless you raise --cache-gb.", problem)
            context = fits
        tokens = min(tokens, (settings.max_requests + settings.max_idle) * (context + overhead))
        return cls(KVBudget(context, tokens, settings.max_idle, overhead), context, token_bytes, settings.max_requests)

    def __str__(self) -> str:
        tokens = self.budget.tokens or 0
        return (
            f"Context: {self.context:,} tokens. Cache: at most {tokens * self.token_bytes / 1e9:.3g} GB, or {tokens:,} "
            f"tokens of {self.token_bytes / 1e3:.3g} KB, for {self.requests} requests at once and "
            f"{self.budget.idle_slots} idle conversations."
        )


def _spare_bytes(loaded: "LoadedModel") -> float:
    device = loaded.target.device
    free = memory_limit(device) - ((resident_bytes() or 0) if device.type == "cpu" else 0)
    return min(max(0, free), 1e15) * _SHARE.get(device.type, 0.5)


def _cache_bytes(loaded: "LoadedModel") -> tuple[int, int]:
    """For each token and for each slot, target and drafter together. Unknown layers count as full attention."""
    config = Fields.read(loaded.folder / "config.json")
    values = config.values | config.section("text_config").values

    def size(*keys: str, default: int = 0) -> int:
        return next((values[key] for key in keys if isinstance(values.get(key), int)), default)

    heads = size("num_attention_heads", "n_head", "n_heads", default=1)
    head_dim = size("head_dim", default=size("hidden_size", "n_embd", "d_model", default=4096) // heads)
    recurrent = list(values.get("layer_types", ())).count("linear_attention")
    attending = max(1, loaded.target.layer_count - recurrent)
    token_bytes = 2 * attending * size("num_key_value_heads", default=heads) * head_dim * loaded.target.dtype.itemsize
    drafts = MAX_DRAFT_NODES // 4
    if drafter := loaded.drafter_or_mtp:
        backbone, drafts = drafter.backbone, drafter.drafts + 1
        itemsize = 2 if loaded.target.dtype == torch.bfloat16 else 4  # a drafter never runs in float16
        token_bytes += 2 * len(backbone.layers) * backbone.num_kv_heads * backbone.head_dim * itemsize
    state = 4 * math.prod(map(size, ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")))
    return token_bytes, recurrent * state * (_SAVED_STATES + drafts)
