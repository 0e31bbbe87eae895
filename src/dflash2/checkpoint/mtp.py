"""The MTP head's tensors, which lie among its model's."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from dflash2.checkpoint.decoder import DecoderWeights
from dflash2.checkpoint.safetensors import WeightFiles
from dflash2.config.fields import Fields
from dflash2.config.model import ModelConfig
from dflash2.errors import DFlash2Error

_PREFIX = "mtp."


class MtpFiles:
    def __init__(self, folder: Path) -> None:
        fields, self._files = Fields.read(folder / "config.json"), WeightFiles.of_model(folder)
        if not has_mtp(self._files):
            raise DFlash2Error(
                f"{folder} has no MTP head. Qwen3.5 and Qwen3.8 are published with one, which fine-tuning often "
                "drops. Use another drafter, or make one with `dflash2 train`."
            )
        self.target = ModelConfig.parse(fields)
        self._weights = DecoderWeights(fields, self.target, self._files)
        self.size = self._files.size_of(name for name in self._files.names if name.startswith(_PREFIX))

    def check(self, expected: Mapping[str, tuple[int, ...]]) -> None:
        shapes = self._weights.stored_shapes({_PREFIX + name: shape for name, shape in expected.items()})
        self._files.check(shapes, ignore={name for name in self._files.names if not name.startswith(_PREFIX)})

    def read(self, name: str) -> Tensor:
        return self._weights.read(_PREFIX + name)


def has_mtp(files: WeightFiles) -> bool:
    return f"{_PREFIX}fc.weight" in files.names
