"""Llama, Qwen2, Qwen3 and Qwen3.5 on our own decoder, with the tokens of all requests packed into one pass."""

import itertools
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from dflash2.backends.base import Function, Ops
from dflash2.checkpoint.base import StoredWeights
from dflash2.checkpoint.decoder import DecoderWeights
from dflash2.config.fields import Fields
from dflash2.config.model import ModelConfig
from dflash2.core import LinearMap, Segment, TargetOutput
from dflash2.kv_cache.hybrid import HybridCache
from dflash2.models.decoder import LanguageModel


class BuiltinTarget:
    supports_trees = True

    def __init__(self, fields: Fields, files: StoredWeights, ops: Ops) -> None:
        config = ModelConfig.parse(fields)
        weights = DecoderWeights(fields, config, files)
        self._model = LanguageModel(ops, config, tied=weights.tied)
        weights.check(self._model.shapes())
        self._model.load(weights.read)

        self.kernels = ops.name
        self.device = ops.device
        self.dtype = ops.dtype
        self.kv_dtype = ops.kv_dtype
        self.vocab_size = config.vocab_size
        self.context_length = config.max_positions
        self.capabilities = ops.capabilities
        self.layer_count = config.depth
        self._ops = ops
        cache = ops.cache(config)
        self._cache = HybridCache(cache, ops.states(config.recurrent)) if config.recurrent else cache
        self._slots = itertools.count()
        self._graphs: dict[tuple[tuple[int, ...], bool], Function] = {}

    def embedding_and_head(self) -> tuple[LinearMap, LinearMap]:
        return self._model.model.embed_tokens, self._model.head

    def open(self, capacity: int) -> int:
        slot = next(self._slots)
        self._cache.open(slot, capacity)
        return slot

    def forward(self, segments: Sequence[Segment], taps: tuple[int, ...]) -> list[TargetOutput]:
        # A decode step needs logits for every row, so its captured graph includes the LM head, which saves
        # torch calls. A prefill chunk needs them for its last row only, and runs the head afterwards.
        decode_only = all(segment.parents for segment in segments)
        if (taps, decode_only) not in self._graphs:
            self._graphs[taps, decode_only] = self._ops.capture(partial(self._pass, taps, decode_only))
        positions = self._cache.plan(segments)
        tokens = torch.tensor([token for segment in segments for token in segment.tokens], device=self.device)
        final, *tapped = self._graphs[taps, decode_only](tokens, positions)

        sizes = [segment.rows for segment in segments]
        features = _split(torch.cat(tapped, 1), sizes) if taps else [None] * len(segments)
        logits = _split(final, sizes)
        if not decode_only:
            scored = [rows if segment.parents else rows[-1:] for segment, rows in zip(segments, logits, strict=True)]
            logits = _split(self._model.head(torch.cat(scored)), [len(rows) for rows in scored])
        return [TargetOutput(*pair) for pair in zip(logits, features, strict=True)]

    def commit(self, slot: int, rows: Sequence[int]) -> None:
        self._cache.commit(slot, rows)

    def rewind(self, slot: int, length: int, capacity: int) -> int:
        return self._cache.rewind(slot, length, capacity)

    def close(self, slot: int) -> None:
        self._cache.close(slot)

    def _pass(self, taps: tuple[int, ...], with_head: bool, tokens: Tensor, positions: Tensor) -> list[Tensor]:
        hidden, *tapped = self._model.model(tokens, positions, self._cache, taps)
        return [self._model.head(hidden) if with_head else hidden, *tapped]


def _split(rows: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return rows.split(sizes) if len(sizes) > 1 else [rows]
