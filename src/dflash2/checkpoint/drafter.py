"""A drafter's folder, in the authors' layout or our compact one (docs/drafters.md)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from dflash2.checkpoint.weights import WeightFiles
from dflash2.config.drafter import DrafterConfig
from dflash2.config.fields import Fields
from dflash2.errors import DFlash2Error, UnsupportedError

BUNDLED = Path(__file__).parent.parent / "bundled" / "smollm2-135m-instruct"
COMPACT_VERSION = 1

_FREQUENT = "frequent_tokens"
_PROJECTIONS = {
    f"candidate_selector.{side}_codebook": f"candidate_selector.{side}_projection"
    for side in ("predecessor", "successor")
}


@dataclass(frozen=True)
class TrainedFor:
    """The target a drafter was trained against: its name and two fingerprints."""

    name: str
    tokenizer: str
    weights: str


class DrafterFiles:
    def __init__(self, folder: Path) -> None:
        fields = Fields.read(folder / "config.json")
        ours = fields.section("dflash2")
        if (version := ours.positive("format_version", int, 1)) > COMPACT_VERSION:
            ours.fail("format_version", f"is {version}, and this release reads {COMPACT_VERSION}; upgrade dflash2")
        self.folder = folder
        self.config = DrafterConfig.parse(fields)
        if (folder / "mask_embedding.pt").exists():
            raise UnsupportedError(
                f"{folder} has a mask_embedding.pt, which is a pickle and is never loaded. "
                "Use a drafter that takes its mask token from the target's embeddings."
            )
        target = ours.section("target")
        self.trained_for = (
            TrainedFor(*(target.get(key, str) for key in ("name", "tokenizer", "weights"))) if target.values else None
        )

        compact = folder / "compact.safetensors"
        self._compact = compact.exists()
        self._files = WeightFiles([compact]) if self._compact else WeightFiles.of_model(folder)
        hidden, taps = self.config.stack.hidden_size, len(self.config.taps)
        shape = self._files.shape("fc.weight") if "fc.weight" in self._files.names else ()
        if len(shape) == 2 and shape[0] == hidden and shape[1] != taps * hidden:
            fields.fail("target_layer_ids", f"lists {taps} layers, but fc.weight reads {shape[1] / hidden:g}")

    def check(self, expected: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse files that cannot supply exactly the `expected` tensors of the authors' layout."""
        if not self._compact:
            return self._files.check(expected)
        stored = dict(expected)
        for codebook, projection in _PROJECTIONS.items():
            if codebook in stored:
                stored[projection] = (stored.pop(codebook)[1], self.config.stack.hidden_size)
        return self._files.check(stored, ignore=[_FREQUENT])

    def read(self, name: str, embedding: Callable[[Tensor], Tensor]) -> Tensor:
        """A tensor of the authors' layout. `embedding` multiplies rows by the target's embedding table."""
        if not self._compact or name not in _PROJECTIONS:
            return self._files.read(name)
        projection = self._files.read(_PROJECTIONS[name])
        codebook = torch.empty(self.config.stack.vocab_size, len(projection), dtype=torch.bfloat16)
        for rows, columns in zip(projection.split(12), codebook.split(12, dim=1), strict=True):
            products = embedding(rows).float()
            columns.copy_(products.sub_(products.mean(1, keepdim=True)).T)
        return codebook

    def frequent_tokens(self) -> Tensor | None:
        """The tokens worth scoring when drafting, if the drafter lists them."""
        if _FREQUENT not in self._files.names:
            return None
        tokens, config = self._files.read(_FREQUENT), self.config
        if not (
            tokens.dtype in (torch.int32, torch.int64)
            and tokens.ndim == 1
            and config.candidates <= len(tokens) == len(tokens.unique())
            and 0 <= tokens.min() <= tokens.max() < config.stack.vocab_size
        ):
            raise DFlash2Error(
                f"{self.folder}: `{_FREQUENT}` must list {config.candidates} or more different token ids "
                f"below {config.stack.vocab_size}. Fetch or copy the drafter again."
            )
        return tokens.long()
