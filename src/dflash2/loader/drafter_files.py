"""A drafter's folder or GGUF file, in any of the layouts that we read (docs/formats.md)."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.errors import DFlash2Error, UnsupportedError
from dflash2.loader.checkpoint import Checkpoint, open_checkpoint
from dflash2.loader.drafter_layouts import (
    SPECULATORS_KEY,
    family_with_layout,
    from_gguf,
    in_authors_layout,
    with_settings,
    with_vocab_size,
)
from dflash2.loader.drafter_tensors import MASK_EMBEDDING_FILE, read_mask_embedding, source_of
from dflash2.models.family import Source
from dflash2.speculation.drafter.config import HEADS, MASK_EMBEDDING_KEY, DrafterConfig
from dflash2.util.fields import Fields
from dflash2.util.files import write_atomically
from dflash2.weights.base import as_floats
from dflash2.weights.matrix import Weight
from dflash2.weights.safetensors import RoundedFiles, WeightFiles

BUNDLED = Path(__file__).parent / "bundled" / "smollm2-135m-instruct"
SHARED_FILE = "shared.safetensors"  # beside the folders of drafters that have their layers in common
# Each drafter is written in the first version that can hold it: 2 if it was carried over, and 3 if it shares layers.
COMPACT_VERSION = 3

_FREQUENT = "frequent_tokens"
# On disk the projections have no `.weight` suffix, like the codebooks that they replace.
_RENAMED = {
    f"candidate_selector.{side}_projection.weight": f"candidate_selector.{side}_projection"
    for side in ("predecessor", "successor")
}
_STORED_NAMES = _RENAMED | {name: stored for head in HEADS.values() for name, stored in head.stored_names.items()}
# A fine-tune that adds tokens resizes its embedding table: up, or down to its tokenizer if there were spare rows.
_MAX_VOCABULARY_CHANGE = 0.05
_HEAD = "lm_head.weight"
_HEAD_OFFSETS = "d2t"
# Speculators and DSpark files may also hold frozen copies of the target's tensors, a mask used in training,
# and DSpark's confidence head, which only decides how many draft tokens are verified.
_UNREAD = [
    _HEAD,
    _HEAD_OFFSETS,
    "t2d",
    "embed_tokens.weight",
    "verifier_lm_head.weight",
    "verifier_norm.weight",
    "confidence_head.proj.weight",
    "confidence_head.proj.bias",
]


@dataclass(frozen=True)
class TrainedFor:
    """The target a drafter was trained against: its name and its fingerprints."""

    name: str
    tokenizer: str
    weights: str
    reasoning_effort: str | None = None  # of the replies that it was trained on, if one was set
    revision: str | None = None  # of the target on the hub, if one was asked for
    norms: str | None = None  # the fingerprint of its norms' weights, which its quantised copies share
    quantised: bool | None = None  # whether it was itself such a copy, or a GGUF file


class DrafterFiles:
    """A drafter's config and weights, from a folder or a GGUF file.

    `fields` is the config in the authors' layout. The other layouts leave out some sizes, which the `target`'s
    config supplies. If the target's vocabulary is a little larger or smaller, the drafter is resized to it.
    """

    def __init__(self, drafter: Path | Checkpoint, target: Fields | None = None) -> None:
        self.checkpoint = checkpoint = open_checkpoint(drafter)
        path = checkpoint.path
        stored = checkpoint.config
        target = target.text_model() if target else Fields({}, "")
        fields = from_gguf(stored, target) if checkpoint.is_gguf else in_authors_layout(stored, target)
        ours = fields.section("dflash2")
        if (version := ours.positive("format_version", int, 1)) > COMPACT_VERSION:
            ours.fail("format_version", f"is {version}, and this release reads {COMPACT_VERSION}; upgrade dflash2")
        self.path = path
        vocab_size = self._stored_vocab_size = DrafterConfig.parse(fields).backbone.vocab_size
        wanted = target.get("vocab_size", int, vocab_size)
        if 0 < abs(wanted - vocab_size) <= vocab_size * _MAX_VOCABULARY_CHANGE:
            fields = with_vocab_size(fields, wanted)
        if (path / MASK_EMBEDDING_FILE).exists():
            fields = with_settings(fields, {MASK_EMBEDDING_KEY: True})
        self.fields = fields
        self.config = DrafterConfig.parse(fields)
        known = ours.section("target")
        self.trained_for: TrainedFor | None = None
        if known.values:
            name, tokenizer, weights = (known.get(key, str) for key in ("name", "tokenizer", "weights"))
            effort, revision, norms = (known.optional(key, str) for key in ("reasoning_effort", "revision", "norms"))
            quantised = known.optional("quantised", bool)
            self.trained_for = TrainedFor(name, tokenizer, weights, effort, revision, norms, quantised)

        compact = path / "compact.safetensors"
        self.compact = compact.exists()
        paths = [compact]
        if self.compact and ours.get("shared_layers", bool, False):
            paths.append(path.absolute().parent / SHARED_FILE)
        self._files = RoundedFiles(paths) if self.compact else checkpoint.weights
        self._fingerprint = WeightFiles(paths).fingerprint if self.compact else checkpoint.fingerprint
        self.size = self._files.size
        self.quantised = checkpoint.quantised
        self._names = family.drafter_names if (family := family_with_layout(stored)) else _STORED_NAMES
        foreign = SPECULATORS_KEY in stored.values or self.config.architecture == "dspark"
        self._extras = [*_UNREAD] if foreign else [_FREQUENT]
        if pattern := self.config.head_type.unread_tensors:
            self._extras += [name for name in self._files.names if re.search(pattern, name)]
        head_size = stored.with_section("dflash_config").positive("draft_vocab_size", int, vocab_size)
        self.reduced_vocabulary = head_size if head_size != vocab_size else None
        if self.reduced_vocabulary and not self.config.head.candidates <= head_size < vocab_size:
            stored.fail(
                "draft_vocab_size", f"must be from {self.config.head.candidates} to {vocab_size}, not {head_size}"
            )

        hidden = self.config.backbone.hidden_size
        width = self.config.target_width
        taps = len(self.config.taps)
        (fc,) = self._source("fc.weight").names
        shape = self._files.shape(fc) if fc in self._files.names else ()
        if len(shape) == 2 and shape[0] == hidden and shape[1] != taps * width:
            fields.fail("target_layer_ids", f"lists {taps} layers, but fc.weight reads {shape[1] / width:g}")

    def check(self, expected: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse files that do not hold exactly the `expected` parameters."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, (rows, *rest) in expected.items():
            if self._is_token_table(name) and rows == self.config.backbone.vocab_size:
                rows = self._stored_vocab_size
            source = self._source(name)
            shapes |= dict.fromkeys(source.names, source.shape((rows, *rest)))
        if self.reduced_vocabulary:
            shapes[_HEAD] = self.reduced_vocabulary, self.config.backbone.hidden_size
        self._files.check(shapes, ignore=self._extras)

    def mismatches(self, target: Mapping[str, Any]) -> list[str]:
        """How a `target`'s config differs from the sizes that the drafter was made for. Absent keys are not judged."""
        sizes = {
            "hidden_size": (self.config.target_width, target.get("hidden_size")),
            "vocab_size": (self.config.backbone.vocab_size, target.get("vocab_size")),
            "num_target_layers": (self.config.target_layers, target.get("num_hidden_layers")),
        }
        return [f"`{key}` is {own}, not {other}" for key, (own, other) in sizes.items() if other not in (own, None)]

    def check_target(self, target: Mapping[str, Any]) -> None:
        if wrong := self.mismatches(target):
            raise DFlash2Error(
                f"The drafter in {self.path} was made for another model: {'; '.join(wrong)}. "
                "Name the model that it was made for, or carry it over to this one with `dflash2 train --init`."
            )

    def read(self, name: str) -> Weight:
        source = self._source(name)
        stored = source.convert(*map(self._files.read, source.names))
        vocab_size = self.config.backbone.vocab_size
        if self._is_token_table(name) and len(stored) == self._stored_vocab_size != vocab_size:
            return resize_rows(as_floats(stored), vocab_size)
        return stored

    def read_floats(self, name: str) -> Tensor:
        """A parameter, dequantised if need be."""
        return as_floats(self.read(name))

    def fingerprint(self) -> str:
        return self._fingerprint()

    def frequent_tokens(self) -> Tensor | None:
        """The tokens for a pruned LM head, most frequent first, if the drafter lists them."""
        if _FREQUENT not in self._files.names:
            return None
        tokens = self._checked_tokens(_FREQUENT, self.read_floats(_FREQUENT))
        return tokens[tokens < self.config.backbone.vocab_size]

    def own_head(self) -> tuple[Tensor, Tensor] | None:
        """For a reduced vocabulary: its [tokens, hidden] head, and each row's token."""
        if not (size := self.reduced_vocabulary):
            return None
        if _HEAD_OFFSETS not in self._files.names or self._files.shape(_HEAD_OFFSETS) != (size,):
            raise DFlash2Error(
                f"{self.path}: `draft_vocab_size` is {size}, so the weights need a `{_HEAD_OFFSETS}` of that length. "
                "Fetch or copy the drafter again."
            )
        tokens = self.read_floats(_HEAD_OFFSETS) + torch.arange(size)
        tokens = self._checked_tokens(_HEAD_OFFSETS, tokens)
        return self.read_floats(_HEAD), tokens.clamp(max=self.config.backbone.vocab_size - 1)

    def require_trainable(self, action: str, instead: str) -> None:
        if part := self.config.untrainable_part:
            raise UnsupportedError(f"The drafter in {self.path} has {part}, and so cannot be {action}. {instead}")

    def _source(self, name: str) -> Source:
        if name == "mask_embedding":
            path = self.path / MASK_EMBEDDING_FILE
            return Source([], convert=lambda: read_mask_embedding(path, self.config.target_width))
        return source_of(self._names.get(name, name), self.config, self._files.names)

    def _is_token_table(self, name: str) -> bool:
        return name.endswith((*self.config.head_type.token_tables, "embed_tokens.weight"))

    def _checked_tokens(self, name: str, tokens: Tensor) -> Tensor:
        config = self.config
        if not (
            tokens.dtype in (torch.int32, torch.int64)
            and tokens.ndim == 1
            and config.head.candidates <= len(tokens) == len(tokens.unique())
            and 0 <= tokens.min() <= tokens.max() < self._stored_vocab_size
        ):
            raise DFlash2Error(
                f"{self.path}: `{name}` must give {config.head.candidates} or more different token ids "
                f"below {self._stored_vocab_size}. Fetch or copy the drafter again."
            )
        return tokens.long()


def is_shared(name: str) -> bool:
    """Whether a tensor is the same for every target of a drafter. The others map from or to one target's states."""
    return name.startswith(("layers.", "norm.", "hidden_norm.", "candidate_selector.hidden_projection."))


def resize_rows(table: Tensor, rows: int) -> Tensor:
    """Cut, or padded with zeros."""
    return F.pad(table, (0, 0, 0, rows - len(table)))


def write_drafter(
    folder: Path, config: Mapping[str, Any], parameters: Mapping[str, Tensor], frequent: Tensor, target: TrainedFor
) -> None:
    """Save in the compact layout if the selector is projected, and otherwise in the authors'."""
    tensors = {_STORED_NAMES.get(name, name): value.detach().cpu().bfloat16() for name, value in parameters.items()}
    compact = any(name in parameters for name in _RENAMED)
    if compact:
        tensors[_FREQUENT] = frequent.int()
    stated = {key: value for key, value in asdict(target).items() if value is not None}
    ours: dict[str, Any] = {"format_version": 1, "target": stated}
    if width := config.get("dflash2", {}).get("target_hidden_size"):
        ours |= {"format_version": 2, "target_hidden_size": width}
    write_atomically(folder / "config.json", json.dumps({**config, "dflash2": ours}, indent=2) + "\n")
    weights = safetensors.torch.save(tensors, {"format": "pt"})
    write_atomically(folder / ("compact.safetensors" if compact else "model.safetensors"), weights)
