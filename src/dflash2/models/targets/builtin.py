"""A model on our own decoder, with the tokens of all requests packed into one pass."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dflash2.backends.base import Function, LinearMap, Ops, Sparsity
from dflash2.backends.kv_groups import KVGroups, Window
from dflash2.backends.recurrent import RecurrentStates
from dflash2.backends.segments import Segment, TargetOutput
from dflash2.backends.transfer import upload
from dflash2.models.decoder import LanguageModel
from dflash2.models.spec import ExpertsSpec
from dflash2.models.targets.base import PagedTarget
from dflash2.models.weights import DecoderWeights
from dflash2.util.fields import Fields
from dflash2.weights.base import StoredWeights, as_floats


class _Caches(KVGroups):
    """What the layers call: attention layers call it, and recurrent layers call its `recur`."""

    recur: RecurrentStates


class _Snapshot(NamedTuple):
    recurrent: Tensor | None
    windows: list[Window]


class BuiltinTarget(PagedTarget):
    supports_trees = True
    portable_states = True

    def __init__(self, fields: Fields, files: StoredWeights, ops: Ops, *, dequantise: bool = False) -> None:
        weights = DecoderWeights(fields, files)
        self._config = config = weights.config
        model = LanguageModel(ops, config, tied=weights.tied)
        weights.check(model.shapes())
        model.load(lambda name: as_floats(weights.read(name)) if dequantise else weights.read(name))
        self.vocab_size = config.vocab_size
        self.context_length = config.max_positions
        self.layer_count = config.depth
        if config.experts:
            self.sparsity = _sparsity(model, config.experts)
        self._bind(model)

    def on(self, ops: Ops) -> Self:
        """A target with the same weights and empty caches, which computes with `ops`."""
        other = copy.copy(self)
        other._bind(self.model.on(ops))
        return other

    def embedding_and_head(self) -> tuple[LinearMap, LinearMap]:
        return self.model.model.embed_tokens, self.model.head

    def state_bytes(self, length: int) -> int:
        return self.storage.window_bytes(length) + (self._states.state_bytes if self._states else 0)

    def pass_bytes(self, prefill_rows: int, decode_rows: int) -> int:
        return self._config.pass_bytes(prefill_rows, decode_rows, self.dtype.itemsize)

    def forward(self, segments: Sequence[Segment], taps: tuple[int, ...]) -> list[TargetOutput]:
        # A decode step needs logits for every row, so its captured graph includes the LM head, which saves
        # torch calls. A prefill chunk needs them for its last row only, and runs the head afterwards.
        decode_only = all(segment.parents for segment in segments)
        if (taps, decode_only) not in self._graphs:
            self._graphs[taps, decode_only] = self.ops.capture(partial(self._pass, taps, decode_only))
        positions = self._plan([self._place(segment) for segment in segments])
        tokens = upload([token for segment in segments for token in segment.tokens], self.device)
        final, *tapped = self._graphs[taps, decode_only](tokens, positions)

        sizes = [segment.rows for segment in segments]
        features = _split(torch.cat(tapped, 1), sizes) if taps else [None] * len(segments)
        logits = _split(final, sizes)
        if not decode_only:
            scored = [rows if segment.parents else rows[-1:] for segment, rows in zip(segments, logits, strict=True)]
            logits = _split(self.model.logits(torch.cat(scored)), [len(rows) for rows in scored])
        return [TargetOutput(*pair) for pair in zip(logits, features, strict=True)]

    def snapshot(self, slot: int) -> _Snapshot:
        recurrent = self._states.slots[slot].clone() if self._states else None
        return _Snapshot(recurrent, self.storage.snapshot(slot, self.slots[slot].length))

    def state_to_bytes(self, state: _Snapshot) -> list[Tensor]:
        recurrent = [] if state.recurrent is None else [state.recurrent.cpu().flatten().view(torch.uint8)]
        return recurrent + self.storage.read_windows(state.windows)

    def state_from_bytes(self, length: int, data: Tensor) -> _Snapshot:
        size = self._states.state_bytes if self._states else 0
        recurrent = data[:size].view(torch.float32).clone() if size else None
        return _Snapshot(recurrent, self.storage.write_windows(length, data[size:]))

    def close(self, slot: int) -> None:
        super().close(slot)
        self.storage.close(slot)
        if self._states:
            del self._states.slots[slot]

    def _bind(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model
        self.ops = ops = model.ops
        self.kernels = ops.name
        self.device = ops.device
        self.dtype = ops.dtype
        self.kv_dtype = ops.kv_dtype
        self.capabilities = ops.capabilities
        self.storage = _Caches(self._config.attention_layers, ops.cache)
        self._states = ops.states(recurrent) if (recurrent := self._config.recurrent_layers) else None
        if self._states:
            self.storage.recur = self._states
        self._graphs: dict[tuple[tuple[int, ...], bool], Function] = {}

    def _start(self, slot: int, length: int, state: _Snapshot | None) -> None:
        self.storage.open(slot, length, state.windows if state else None)
        if self._states:
            self._states.open(slot, state.recurrent if state else None)

    def _plan(self, segments: Sequence[Segment]) -> Tensor:
        if self._states:
            self._states.plan(segments)
        return self.storage.plan(segments)

    def _keep(self, segment: Segment, rows: Sequence[int]) -> None:
        self.storage.keep_path(segment, rows)
        if self._states:
            self._states.commit(segment.slot, rows)

    def _pass(self, taps: tuple[int, ...], with_head: bool, tokens: Tensor, positions: Tensor) -> list[Tensor]:
        hidden, *tapped = self.model.model(tokens, positions, self.storage, taps)
        return [self.model.logits(hidden) if with_head else hidden, *tapped]


def _sparsity(model: LanguageModel, experts: ExpertsSpec) -> Sparsity:
    sizes = {name: math.prod(shape) for name, shape in model.shapes().items()}
    routed = sum(size for name, size in sizes.items() if ".experts." in name)
    looked_up = sizes["model.embed_tokens.weight"] if model.lm_head else 0
    looked_up += sizes.get("model.layer_inputs.table.weight", 0)
    active = routed * experts.active / experts.count
    return Sparsity(experts.count, experts.active, share=active / (active + sum(sizes.values()) - routed - looked_up))


def _split(rows: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return rows.split(sizes) if len(sizes) > 1 else [rows]
