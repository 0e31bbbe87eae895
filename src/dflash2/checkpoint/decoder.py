"""A target's weights under the names of our decoder's parameters."""

from collections.abc import Mapping

import torch

from dflash2.checkpoint.base import OTHER_PARTS, StoredWeights, as_floats
from dflash2.config.fields import Fields
from dflash2.config.model import ModelConfig
from dflash2.quantisation.matrix import Weight

_HEAD = "lm_head.weight"
_EMBEDDING = "model.embed_tokens.weight"
_QUERIES = "self_attn.q_proj."
_GATES = "self_attn.gate_proj."
_ROWS_AT_ONCE = 1024  # so that a quantised table is never dequantised whole


class DecoderWeights:
    """Our names differ from the stored ones in two ways.

    A checkpoint with a vision tower has the prefix `model.language_model.`. And gated attention stores one `q_proj`,
    with each head's query rows followed by its gate rows, which we load as two matrices.
    """

    def __init__(self, fields: Fields, config: ModelConfig, files: StoredWeights) -> None:
        self._config = config
        self._files = files
        nested = "model.language_model."
        self._prefix = nested if any(name.startswith(nested) for name in files.names) else "model."
        self.tied = any(each.get("tie_word_embeddings", bool, False) for each in (fields, fields.text_model()))
        # Some tied checkpoints store the head as well. As in transformers, one that differs is used.
        if self.tied and _HEAD in files.names and self._stored(_EMBEDDING) in files.names:
            self.tied = _same_values(self.read(_HEAD), self.read(_EMBEDDING))

    def stored_shapes(self, expected: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        return {
            self._stored(name): (2 * shape[0], *shape[1:]) if self._is_half(name) else shape
            for name, shape in expected.items()
        }

    def check(self, expected: Mapping[str, tuple[int, ...]]) -> None:
        unused = [name for name in self._files.names if OTHER_PARTS.match(name) or name.endswith("rotary_emb.inv_freq")]
        self._files.check(self.stored_shapes(expected), ignore=[_HEAD, *unused])

    def read(self, name: str) -> Weight:
        stored = self._files.read(self._stored(name))
        if not self._is_half(name):
            return stored
        rows = torch.arange(len(stored)).view(self._config.num_heads, 2, -1)
        return stored[rows[:, int(_GATES in name)].flatten()]

    def _stored(self, name: str) -> str:
        return name.replace("model.", self._prefix, 1).replace(_GATES, _QUERIES)

    def _is_half(self, name: str) -> bool:
        return self._config.gated_attention and (_QUERIES in name or _GATES in name)


def _same_values(first: Weight, second: Weight) -> bool:
    if tuple(first.shape) != tuple(second.shape):
        return False
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return torch.equal(first, second)
    pieces = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(first), _ROWS_AT_ONCE))
    return all(torch.equal(as_floats(first[rows]).float(), as_floats(second[rows]).float()) for rows in pieces)
