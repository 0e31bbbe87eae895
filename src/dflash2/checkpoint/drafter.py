"""A drafter's folder, in the authors' layout or our compact one (docs/drafters.md)."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from dflash2.checkpoint.atomic import write_atomically
from dflash2.checkpoint.weights import WeightFiles
from dflash2.config.drafter import DrafterConfig
from dflash2.config.fields import Fields
from dflash2.errors import DFlash2Error, UnsupportedError

BUNDLED = Path(__file__).parent.parent / "bundled" / "smollm2-135m-instruct"
COMPACT_VERSION = 1

_FREQUENT = "frequent_tokens"
# Like the codebooks that they stand for, the projections have no suffix on disk.
_RENAMED = {
    f"candidate_selector.{side}_projection.weight": f"candidate_selector.{side}_projection"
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
        self.folder, self.fields = folder, fields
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
        self.compact = compact.exists()
        self._files = WeightFiles([compact]) if self.compact else WeightFiles.of_model(folder)
        hidden, taps = self.config.stack.hidden_size, len(self.config.taps)
        shape = self._files.shape("fc.weight") if "fc.weight" in self._files.names else ()
        if len(shape) == 2 and shape[0] == hidden and shape[1] != taps * hidden:
            fields.fail("target_layer_ids", f"lists {taps} layers, but fc.weight reads {shape[1] / hidden:g}")

    def check(self, expected: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse files that do not hold exactly the `expected` parameters."""
        self._files.check({_RENAMED.get(name, name): shape for name, shape in expected.items()}, ignore=[_FREQUENT])

    def read(self, name: str) -> Tensor:
        return self._files.read(_RENAMED.get(name, name))

    def fingerprint(self) -> str:
        return self._files.fingerprint()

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


def write_drafter(
    folder: Path, config: Mapping[str, Any], parameters: Mapping[str, Tensor], frequent: Tensor, target: TrainedFor
) -> None:
    """Save in the compact layout, or in the authors' if the selector has whole codebooks."""
    tensors = {_RENAMED.get(name, name): value.detach().cpu().bfloat16() for name, value in parameters.items()}
    compact = any(name in parameters for name in _RENAMED)
    if compact:
        tensors[_FREQUENT] = frequent.int()
    ours = {"format_version": COMPACT_VERSION, "target": asdict(target)}
    write_atomically(folder / "config.json", json.dumps({**config, "dflash2": ours}, indent=2) + "\n")
    weights = safetensors.torch.save(tensors, {"format": "pt"})
    write_atomically(folder / ("compact.safetensors" if compact else "model.safetensors"), weights)
