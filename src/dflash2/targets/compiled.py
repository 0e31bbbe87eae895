"""Our decoder with a decode step of static shapes, for torch.compile and CUDA graphs. It has never run on a GPU.

A CUDA graph needs fixed shapes and addresses, and each request has its own blocks. So when one request decodes
alone, its KV cache is copied into a static staging buffer. The graph writes the new tokens' keys and values at the end
of that buffer, from where they are copied back to its blocks. Commits work on the blocks as usual.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.backends.base import Ops
from dflash2.backends.eager.attention import attention_mask
from dflash2.backends.eager.gated_delta import Ancestry, DeltaWeights, RecurrentStates
from dflash2.checkpoint.base import StoredWeights
from dflash2.config.fields import Fields
from dflash2.config.model import ModelConfig
from dflash2.core import MAX_DRAFT_NODES, Segment, TargetOutput
from dflash2.targets.builtin import BuiltinTarget

# A pass is padded to one of these widths, and its context to a power of two. Each combination compiles one graph.
WIDTHS = (1, 16, MAX_DRAFT_NODES + 1)
LEAST_CONTEXT = 1024
_MAX_GRAPHS = 64


@dataclass
class _Stage:
    """A staging buffer, and the slot whose KV cache it holds."""

    storage: Tensor  # [layers, 2, kv_heads, context, head_dim]
    owner: int = -1
    length: int = 0  # the tokens that have been copied from the owner


class _StagedCache:
    """Attention for one pass over a staging buffer, whose last positions take the new tokens."""

    def __init__(self, config: ModelConfig, storage: Tensor, positions: Tensor, ancestry: Ancestry) -> None:
        self._storage = storage
        self._ancestry = ancestry
        context = torch.arange(storage.shape[3] - len(positions), device=positions.device)
        self._masks = [
            attention_mask(visibility, positions, context, ancestry.tree_mask) for visibility in config.layers
        ]

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        self._storage[layer, :, :, -len(keys) :] = torch.stack([keys, values]).transpose(1, 2)
        keys, values = self._storage[layer, :, None]
        heads = F.scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys, values, self._masks[layer], enable_gqa=True
        )
        return heads[0].transpose(0, 1)


class _StagedHybridCache(_StagedCache):
    def __init__(
        self,
        config: ModelConfig,
        storage: Tensor,
        positions: Tensor,
        ancestry: Ancestry,
        states: RecurrentStates,
        state: Tensor,
    ) -> None:
        super().__init__(config, storage, positions, ancestry)
        self._states = states
        self._state = state
        self.journal = states.new_journal(len(positions))

    def recur(self, layer: int, x: Tensor, dt: Tensor, beta: Tensor, weights: DeltaWeights) -> Tensor:
        journal = self.journal[:, layer]
        return self._states.delta_rule(self._state[layer], journal, self._ancestry, x, dt, beta, weights)


class CompiledTarget(BuiltinTarget):
    """Prefill, and batches of several requests, are not compiled."""

    def __init__(self, fields: Fields, files: StoredWeights, ops: Ops) -> None:
        super().__init__(fields, files, ops)
        self._stages: dict[int, _Stage] = {}
        mode = "reduce-overhead" if self.device.type == "cuda" else None
        self._step = torch.compile(self._static_pass, mode=mode, fullgraph=True, dynamic=False)

    @torch.inference_mode()
    def forward(self, segments: Sequence[Segment], taps: tuple[int, ...]) -> list[TargetOutput]:
        slot, _, parents, tokens, *_ = segments[0]
        if len(segments) > 1 or not parents:
            return super().forward(segments, taps)
        segment = self._place(segments[0])
        rows = len(tokens)
        width = next(width for width in WIDTHS if width >= rows)
        padding = width - rows
        positions = F.pad(self._plan([segment]), (0, padding))
        stage = self._stage_for(segment)
        ancestry = Ancestry.of(
            [*parents, *[-1] * padding], self._states.config.kernel_size if self._states else 1, self.device
        )
        ids = torch.tensor([*tokens, *[0] * padding], device=self.device)

        torch.compiler.cudagraph_mark_step_begin()
        state = self._states.slots[slot] if self._states else None
        # By default, the ninth graph is an error. In torch 2.11, torch.compile has no argument for this limit.
        with torch._dynamo.config.patch(recompile_limit=_MAX_GRAPHS):
            logits, tapped, journal = self._step(ids, positions, ancestry, stage.storage, state, taps)
        for layer, (keys, values) in enumerate(stage.storage[:, :, :, -width:][:, :, :, :rows].transpose(2, 3)):
            self.storage.store(layer, keys, values)
        if self._states and journal is not None:
            self._states.journals[slot].copy_(journal[:rows])
        # A CUDA graph overwrites its outputs in the next pass. The hidden states are needed longer, so copy them.
        return [TargetOutput(logits[:rows], torch.cat(tapped, 1)[:rows] if taps else None)]

    def _stage_for(self, segment: Segment) -> _Stage:
        """The smallest staging buffer that fits the slot's KV cache, with the missing tokens copied in."""
        context = max(LEAST_CONTEXT, 1 << (segment.start + WIDTHS[-1] - 1).bit_length())
        if context not in self._stages:
            config = self.storage.config
            shape = len(config.layers), 2, config.num_kv_heads, context, config.head_dim
            self._stages[context] = _Stage(torch.empty(shape, device=self.device, dtype=self.dtype))
            torch._dynamo.mark_static_address(self._stages[context].storage)
        stage = self._stages[context]
        if stage.owner != segment.slot:
            stage.owner = segment.slot
            stage.length = 0
            stage.storage.zero_()  # a NaN would spread even from a masked position
        stage.storage[:, :, :, stage.length : segment.start] = self.storage.gather(segment, stage.length)
        stage.length = segment.start
        return stage

    def _static_pass(
        self,
        tokens: Tensor,
        positions: Tensor,
        ancestry: Ancestry,
        storage: Tensor,
        state: Tensor | None,
        taps: tuple[int, ...],
    ) -> tuple[Tensor, list[Tensor], Tensor | None]:
        staged = self.storage.config, storage, positions, ancestry
        cache = (
            _StagedCache(*staged)
            if self._states is None or state is None
            else _StagedHybridCache(*staged, self._states, state)
        )
        hidden, *tapped = self._model.model(tokens, positions, cache, taps)
        return self._model.head(hidden), tapped, cache.journal if isinstance(cache, _StagedHybridCache) else None
