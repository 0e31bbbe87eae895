"""A target's weights under the names of our decoder's parameters."""

import re
from collections.abc import Collection, Mapping

import torch

from dflash2.errors import DFlash2Error, UnsupportedError
from dflash2.models.families import family_of
from dflash2.models.family import Shape, Source
from dflash2.util.fields import Fields
from dflash2.weights.base import OTHER_PARTS, StoredWeights, as_floats
from dflash2.weights.matrix import Weight, concatenate

_HEAD = "lm_head.weight"
_EMBEDDING = "model.embed_tokens.weight"
_EXPERTS = re.compile(r"(.*\.experts)\.(gate|up|down)_proj\.weight")
_ROWS_AT_ONCE = 1024  # so that a quantised table is never dequantised whole


class DecoderWeights:
    """Most parameters are stored as they are, under whatever prefix the embedding table has in place of `model.`.

    The others are the experts, and whatever the family stores in a way of its own.
    """

    def __init__(self, fields: Fields, files: StoredWeights) -> None:
        self._family = family = family_of(fields)
        self.config = family.config()
        self._files = files
        endings = [name.removeprefix("model.") for name in self._spellings(_EMBEDDING)]
        self._prefix = _only_prefix(files.names, endings, "model.")
        self._head_prefix = _only_prefix(files.names, [_HEAD], "")
        usual = family.defaults.get("tie_word_embeddings", False)
        self.tied = any(each.get("tie_word_embeddings", bool, usual) for each in (fields, fields.text_model()))
        # Some tied checkpoints store the head as well. As in transformers, one that differs is used.
        if self.tied and self._is_stored(_HEAD) and self._is_stored(_EMBEDDING):
            self.tied = _same_values(self.read(_HEAD), self.read(_EMBEDDING))

    def stored_shapes(self, expected: Mapping[str, Shape]) -> dict[str, Shape]:
        sources = ((self._source(name), shape) for name, shape in expected.items())
        return {name: source.shape(shape) for source, shape in sources for name in source.names}

    def check(self, expected: Mapping[str, Shape]) -> None:
        unused = [
            name
            for name in self._files.names
            if OTHER_PARTS.match(name) or re.search(self._family.unused_tensors, name)
        ]
        try:
            self._files.check(self.stored_shapes(expected), ignore={self._stored(_HEAD), *unused})
        except DFlash2Error as error:
            if self._family.falls_back_on_unexpected_tensors:
                raise UnsupportedError(str(error)) from None
            raise

    def read(self, name: str) -> Weight:
        source = self._source(name)
        try:
            stored = [self._files.read(each) for each in source.names]
            return source.convert(*stored)
        except UnsupportedError as error:
            raise UnsupportedError(f"{self._stored(name)} cannot be loaded. {error}") from None

    def _spellings(self, name: str) -> list[str]:
        """Ours, and then those that the family's renames make of it, the most renamed last."""
        names = [name]
        for pattern, replacement in self._family.renames:
            names += [renamed for each in names if (renamed := re.sub(pattern, replacement, each)) != each]
        return names

    def _stored(self, name: str) -> str:
        """A tensor's name in the files. For one that is missing, the name that they would most likely have."""
        names = [
            self._prefix + each.removeprefix("model.")
            if each.startswith("model.")
            else self._head_prefix * each.startswith("lm_head.") + each
            for each in self._spellings(name)
        ]
        return next((each for each in names if each in self._files.names), names[-1])

    def _is_stored(self, name: str) -> bool:
        return self._stored(name) in self._files.names

    def _source(self, name: str) -> Source:
        source = self._family.source(name, self._is_stored)
        if not source and not self._is_stored(name) and (match := _EXPERTS.fullmatch(name)):
            source = self._stacked_experts(*match.groups())
        source = source or Source([name])
        return source._replace(names=list(map(self._stored, source.names)))

    def _stacked_experts(self, experts: str, projection: str) -> Source:
        """We hold one [experts * outputs, inputs] matrix, as GGUF and MLX do. Others store one of two layouts."""
        assert self.config.experts
        count = self.config.experts.count
        if not self._is_stored(f"{experts}.down_proj"):
            names = [f"{experts}.{expert}.{projection}_proj.weight" for expert in range(count)]
            return Source(names, lambda shape: (shape[0] // count, shape[1]), lambda *parts: concatenate(parts))
        # Fused: [experts, outputs, inputs], where an expert's outputs in `gate_up_proj` are its gate's, then its up's.
        name, parts = (
            (f"{projection}_proj", 1) if self._is_stored(f"{experts}.{projection}_proj") else ("gate_up_proj", 2)
        )
        return Source(
            [f"{experts}.{name}"],
            lambda shape: (count, parts * shape[0] // count, shape[1]),
            lambda stored: stored.chunk(parts, 1)[-(projection == "up")].flatten(0, 1),
        )


def _only_prefix(names: Collection[str], endings: list[str], usual: str) -> str:
    """What comes before one of the `endings` in the language model's names, if that is unambiguous."""
    found = {name.removesuffix(ending) for name in names for ending in endings if f".{name}".endswith(f".{ending}")}
    found = {prefix for prefix in found if not OTHER_PARTS.match(prefix)}
    return found.pop() if len(found) == 1 else usual


def _same_values(first: Weight, second: Weight) -> bool:
    if tuple(first.shape) != tuple(second.shape):
        return False
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return torch.equal(first, second)
    pieces = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(first), _ROWS_AT_ONCE))
    return all(torch.equal(as_floats(first[rows]).float(), as_floats(second[rows]).float()) for rows in pieces)
