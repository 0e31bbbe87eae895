"""A model's tensors on disk, whatever the file format."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor

from dflash2.errors import DFlash2Error
from dflash2.weights.matrix import Weight

# Tensors beside the language model: an MTP head, or what reads images or sound.
OTHER_PARTS = re.compile(
    r"((language_)?model\.)*(mtp|visual|vision_\w+|audio_tower|embed_vision|embed_audio|multi_modal_projector)\."
)


class StoredWeights(ABC):
    """A model's tensors, read one at a time, with the names, shapes and row order that transformers gives them."""

    size: int
    """The bytes of all tensors."""
    quantisation: str | None = None
    """The name of the format, such as "Q4_K" or "AWQ", if any matrix is quantised."""

    @property
    @abstractmethod
    def names(self) -> Collection[str]: ...

    @abstractmethod
    def shape(self, name: str) -> tuple[int, ...]: ...

    @abstractmethod
    def dtype(self, name: str) -> torch.dtype | None:
        """The float type of a tensor, or the one that suits a quantised matrix. None if it is neither."""

    @abstractmethod
    def size_of(self, names: Iterable[str]) -> int:
        """The bytes of these tensors."""

    @abstractmethod
    def read(self, name: str) -> Weight: ...

    @abstractmethod
    def _mismatch(self, faults: str) -> str:
        """The error message for tensors that do not match the config, around a description of the `faults`."""

    def read_floats(self, name: str) -> Tensor:
        """A tensor, dequantised if need be."""
        return as_floats(self.read(name))

    def main_dtype(self) -> torch.dtype | None:
        """The type of the largest tensor."""
        return self.dtype(max(self.names, key=lambda name: torch.Size(self.shape(name)).numel()))

    def text_size(self) -> int:
        """The bytes of the language model, without a vision tower or an MTP head."""
        return self.size - self.size_of(filter(OTHER_PARTS.match, self.names))

    def check(self, expected: Mapping[str, tuple[int, ...]], *, ignore: Collection[str] = ()) -> None:
        """Refuse files that do not hold exactly the `expected` tensors, in types that we compute with."""
        present = [name for name in expected if name in self.names]
        faults = {
            "missing": [name for name in expected if name not in self.names],
            "unexpected": [name for name in self.names if name not in expected and name not in ignore],
            "not bf16, f16 or f32": [name for name in present if self.dtype(name) is None],
            "of the wrong shape": [
                f"{name} is {list(self.shape(name))}, not {list(expected[name])}"
                for name in present
                if self.shape(name) != expected[name]
            ],
        }
        if found := [f"Tensors {fault}: {first_few(names)}." for fault, names in faults.items() if names]:
            raise DFlash2Error(self._mismatch(" ".join(found)))

    def norm_fingerprint(self) -> str:
        """Identifies a model by its norms' weights, which a fine-tune changes and most quantisers leave alone."""
        digest = hashlib.sha256()
        for name in sorted(self.names):
            if name.endswith(("norm.weight", "ln_f.weight")) and not OTHER_PARTS.match(name):
                digest.update(self.read_floats(name).bfloat16().float().numpy().tobytes())
        return digest.hexdigest()[:16]


def as_floats(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantise()


def first_few(names: list[str], most: int = 6) -> str:
    return "; ".join(names[:most]) + (f"; and {len(names) - most} more" if len(names) > most else "")
