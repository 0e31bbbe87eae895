"""How much KV cache a server may hold, settled before the first request."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from dflash2.config.serving import ServeSettings
from dflash2.core import MAX_DRAFT_NODES
from dflash2.errors import DFlash2Error, notices
from dflash2.kv_cache.prefix_cache import KVBudget
from dflash2.system import memory_limit, resident_bytes

if TYPE_CHECKING:
    from dflash2.loader.model import LoadedModel

_FREE_MEMORY_SHARE = {"cuda": 0.8}  # elsewhere half, since other programs need the memory too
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
        model_context = loaded.target.context_length
        if settings.context and settings.context > model_context:
            raise DFlash2Error(
                f"--context is {settings.context:,}, and the model takes {model_context:,} tokens. Lower it."
            )
        token_bytes, slot_bytes = _cache_bytes(loaded)
        budget = settings.cache_gb * 1e9 if settings.cache_gb else _default_budget(loaded)
        overhead = MAX_DRAFT_NODES + math.ceil(slot_bytes / token_bytes)
        context = settings.context or model_context
        tokens = int(budget / token_bytes)
        if (fitting := max(0, tokens - overhead)) < context:
            problem = (
                f"A context of {context:,} tokens needs {(context + overhead) * token_bytes / 1e9:.3g} GB of KV cache, "
                f"and there are {budget / 1e9:.3g} GB, which hold {fitting:,} tokens."
            )
            if settings.context or fitting < _SHORTEST_CONTEXT:
                raise DFlash2Error(f"{problem} Lower --context, raise --cache-gb, or use a smaller model.")
            notices.warning("%s That is the context, unless you raise --cache-gb.", problem)
            context = fitting
        tokens = min(tokens, (settings.max_requests + settings.max_idle) * (context + overhead))
        return cls(KVBudget(context, tokens, settings.max_idle, overhead), context, token_bytes, settings.max_requests)

    def __str__(self) -> str:
        tokens = self.budget.tokens or 0
        gigabytes = tokens * self.token_bytes / 1e9
        return (
            f"Context: {self.context:,} tokens. KV cache: at most {gigabytes:.3g} GB, or {tokens:,} "
            f"tokens of {self.token_bytes / 1e3:.3g} KB, for {self.requests} requests at once and "
            f"{self.budget.prefix_entries} cached conversations."
        )


def _default_budget(loaded: "LoadedModel") -> float:
    device = loaded.target.device
    free = memory_limit(device) - ((resident_bytes() or 0) if device.type == "cpu" else 0)
    return min(max(0, free), 1e15) * _FREE_MEMORY_SHARE.get(device.type, 0.5)


def _cache_bytes(loaded: "LoadedModel") -> tuple[int, int]:
    """Bytes for each token and for each slot, target and drafter together. Unknown layers count as full attention."""
    config = loaded.config
    values = config.values | config.section("text_config").values

    def field(*keys: str, default: int = 0) -> int:
        return next((values[key] for key in keys if isinstance(values.get(key), int)), default)

    heads = field("num_attention_heads", "n_head", "n_heads", default=1)
    head_dim = field("head_dim", default=field("hidden_size", "n_embd", "d_model", default=4096) // heads)
    recurrent = list(values.get("layer_types", ())).count("linear_attention")
    attention_layers = max(1, loaded.target.layer_count - recurrent)
    token_bytes = (
        2 * attention_layers * field("num_key_value_heads", default=heads) * head_dim * loaded.target.dtype.itemsize
    )
    drafts = MAX_DRAFT_NODES // 4
    if drafter := loaded.drafter_or_mtp:
        backbone = drafter.backbone
        drafts = drafter.drafts + 1
        itemsize = 2 if loaded.target.dtype == torch.bfloat16 else 4  # a drafter never runs in float16
        token_bytes += 2 * len(backbone.layers) * backbone.num_kv_heads * backbone.head_dim * itemsize
    state = 4 * math.prod(map(field, ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")))
    return token_bytes, recurrent * state * (_SAVED_STATES + drafts)
