"""Whether a model fits in a device's memory, judged from its config and sizes alone."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import torch

from dflash2.config.options import MAX_WIDTH, ModelOptions
from dflash2.config.serving import ServeSettings
from dflash2.engine.scheduler import pass_sizes
from dflash2.errors import DFlash2Error, FitError
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.models.families import family_of
from dflash2.speculation.heads.pruned import pruned_entries
from dflash2.speculation.proposers.network import MAX_PENDING_ROWS
from dflash2.util.fields import Fields
from dflash2.util.system import memory_limit

INT8_BYTES = 1.06  # for each weight, with its share of a scale
CARD_RESERVE = 0.3e9  # for CUDA graphs, activations, sampling and the allocator's rounding
FEWEST_STATES = 2  # a running request's recurrent state, and the copy that is made for a snapshot

_LEAST_CONTEXT = 1024
_PADDING = 1.007  # of weights in a card's layout
_ROUNDED_DRAFTER = 0.6  # of its size in 16 bits, since its tables and `fc` are not rounded to int8


@dataclass(frozen=True)
class Needs:
    """In bytes. Only on a card do the last three count, since there the KV cache cannot be swapped out."""

    weights: float
    drafter: float = 0
    working: float = 0  # for the smallest passes, and a hybrid's states
    token: int = 0  # of the model's KV cache
    drafter_token: int = 0

    @classmethod
    def of(cls, config: Fields, weights: float, drafter: DrafterFiles | None, options: ModelOptions) -> Self:
        itemsize = 4 if options.kv_cache_dtype == "float32" else 2
        requests = ServeSettings.max_requests
        needs = cls(weights * (INT8_BYTES / 2 if options.weights == "int8" else 1))
        with suppress(DFlash2Error):  # of a family that we do not know, only the weights count
            model = family_of(config).config()
            working = model.pass_bytes(0, pass_sizes(0, requests)[-1], 2) + FEWEST_STATES * model.state_bytes(itemsize)
            needs = replace(
                needs, working=CARD_RESERVE + working, token=max(1, model.kv_bytes(itemsize, windowed=False))
            )
        if not drafter:
            return needs
        own = drafter.config
        size = drafter.size * (1 if drafter.quantised else _ROUNDED_DRAFTER)
        head = pruned_entries(own.backbone.vocab_size) * (own.backbone.hidden_size * INT8_BYTES + 4 * own.head.rank)
        pending = requests * MAX_PENDING_ROWS * len(own.taps) * own.target_width * 2
        return replace(needs, drafter=size + head + pending, drafter_token=own.backbone.kv_bytes(itemsize))

    def check(self, device: torch.device, context: int | None = None) -> None:
        """Refuse what does not fit, and name a change that works."""
        limit = memory_limit(device)
        if self._total(device, context) <= limit:
            return
        parts = [f"its weights need {_gigabytes(self.weights)}"]
        if self.drafter:
            parts.append(f"its drafter's {_gigabytes(self.drafter)}")
        if cache := self._total(device, context) - self._total(device, context, weights_only=True):
            parts.append(f"a context of {context or _LEAST_CONTEXT:,} tokens {_gigabytes(cache)}")
        if context and self._total(device, None) <= limit:
            spare = (limit - self._total(device, None)) // (self.token + self.drafter_token)
            fix = f"Use --context {int(1 + spare // _LEAST_CONTEXT) * _LEAST_CONTEXT}"
        elif replace(self, drafter=0, drafter_token=0)._total(device, context) <= limit:
            fix = "Use strategy lookup, which needs no drafter"
        elif device.type == "cpu":
            fix = "Use a smaller model, or weights int8 if about half of the stored size would fit"
        else:
            fix = "Use a smaller model or device cpu, or export the drafter to an engine that spans several GPUs"
        has = f"the {device.type} device has {_gigabytes(limit)}"
        raise FitError(f"The model does not fit: {', '.join(parts)}, and {has}. {fix}.")

    def fits(self, device: torch.device, context: int | None) -> bool:
        return self._total(device, context) <= memory_limit(device)

    def _total(self, device: torch.device, context: int | None, *, weights_only: bool = False) -> float:
        weights = self.weights + self.drafter
        if device.type != "cuda":
            return weights
        cache = self.working + ((context or _LEAST_CONTEXT) + MAX_WIDTH) * (self.token + self.drafter_token)
        return weights * _PADDING + (0 if weights_only or not self.token else cache)


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:.3g} GB"
