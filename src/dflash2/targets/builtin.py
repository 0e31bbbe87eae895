"""Llama, Qwen2 and Qwen3 on our own decoder, with all spans packed into one pass."""

import itertools
from collections.abc import Sequence
from functools import partial

import torch

from dflash2.checkpoint.weights import WeightFiles
from dflash2.config.fields import Fields
from dflash2.config.stack import StackConfig
from dflash2.core import Output, Span, Table
from dflash2.models.decoder import LanguageModel
from dflash2.ops.cache import Segment
from dflash2.ops.reference import Function, Ops

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


class BuiltinTarget:
    supports_trees = True

    def __init__(self, fields: Fields, files: WeightFiles, ops: Ops) -> None:
        config = StackConfig.parse(fields)
        tied = fields.get("tie_word_embeddings", bool, False)
        # Some tied checkpoints store the head as well. As in transformers, one that differs is used.
        if tied and _HEAD in files.names and _EMBEDDING in files.names:
            tied = torch.equal(files.read(_HEAD), files.read(_EMBEDDING))
        self._model = LanguageModel(ops, config, tied=tied)
        derived = [name for name in files.names if name.endswith("rotary_emb.inv_freq")]
        files.check(self._model.shapes(), ignore=[_HEAD, *derived])
        self._model.load(files.read)

        self.kernels, self.device, self.dtype = ops.name, ops.device, ops.dtype
        self.vocab_size, self.context_length = config.vocab_size, config.max_positions
        self.layer_count = len(config.layers)
        self._ops, self._cache = ops, ops.cache(config)
        self._slots = itertools.count()
        self._passes: dict[tuple[int, ...], Function] = {}

    def tables(self) -> tuple[Table, Table]:
        return self._model.model.embed_tokens, self._model.head

    def open(self, capacity: int) -> int:
        slot = next(self._slots)
        self._cache.open(slot, capacity)
        return slot

    def forward(self, spans: Sequence[Span], taps: tuple[int, ...]) -> list[Output]:
        if taps not in self._passes:
            self._passes[taps] = self._ops.capture(partial(self._model.model, attend=self._cache, taps=taps))
        sizes = [len(span.tokens) for span in spans]
        positions = self._cache.plan([Segment(span.slot, len(span.tokens), span.parents) for span in spans])
        tokens = torch.tensor([token for span in spans for token in span.tokens], device=self.device)
        hidden, *tapped = self._passes[taps](tokens, positions)

        scored = [rows if span.parents else rows[-1:] for span, rows in zip(spans, hidden.split(sizes), strict=True)]
        logits = self._model.head(torch.cat(scored)).split([rows.shape[0] for rows in scored])
        features = torch.cat(tapped, 1).split(sizes) if taps else [None] * len(spans)
        return [Output(*pair) for pair in zip(logits, features, strict=True)]

    def commit(self, slot: int, rows: Sequence[int]) -> None:
        self._cache.commit(slot, rows)

    def close(self, slot: int) -> None:
        self._cache.close(slot)
