"""A folder's safetensors files, read one tensor at a time."""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dflash2.errors import DFlash2Error, first_line
from dflash2.util.fields import Fields
from dflash2.weights.base import StoredWeights
from dflash2.weights.matrix import Weight

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_SHARD = re.compile(r"(.+)-(\d+)-of-(\d+)\.safetensors")
_LFS_POINTER = b"version https://git-lfs"


class WeightFiles(StoredWeights):
    def __init__(self, paths: list[Path]) -> None:
        self.folder = paths[0].parent
        self._paths = paths
        # pread, not mmap: a mapped file would stay resident beside the repacked copy of its weights.
        files = [_open(path, "pread") for path in paths]
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118 (not a dict)
        self.size = sum(path.stat().st_size for path in paths)

    @classmethod
    def of_model(cls, folder: Path) -> Self:
        """The weights of a folder in the transformers layout, whole or sharded."""
        whole = folder / "model.safetensors"
        index = folder / "model.safetensors.index.json"
        if whole.exists():
            return cls([whole])
        if not index.exists():
            if shards := _whole_set(folder):
                return cls(shards)
            if some := sorted(path.name for path in folder.iterdir() if _SHARD.fullmatch(path.name)):
                raise DFlash2Error(
                    f"{folder} has no {index.name}, and its {len(some)} shards, from {some[0]} on, are not one whole "
                    "set. Fetch the missing ones, or remove those of another model."
                )
            raise DFlash2Error(
                f"{folder} has no {whole.name}, no {index.name} and no GGUF file. Other formats, pickles among them, "
                "are never loaded: save the weights as safetensors."
            )
        fields = Fields.read(index)
        names = list(fields.get("weight_map", dict).values())
        if not names or not all(isinstance(name, str) and name == Path(name).name for name in names):
            fields.fail("weight_map", "must name files in the same folder")
        shards = [folder / name for name in sorted(set(names))]
        # A converter may have copied the index of the model that it read.
        return cls(shards if any(map(Path.exists, shards)) else _whole_set(folder) or shards)

    @property
    def names(self) -> Collection[str]:
        return self._files.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._files[name].get_slice(name).get_shape())

    def dtype(self, name: str) -> torch.dtype | None:
        return _FLOATS.get(self.stored_type(name))

    def stored_type(self, name: str) -> str:
        """A tensor's type as safetensors spells it, such as BF16, I32 or F8_E4M3."""
        return self._files[name].get_slice(name).get_dtype()

    def size_of(self, names: Iterable[str]) -> int:
        return sum(torch.Size(self.shape(name)).numel() * (self.dtype(name) or torch.int8).itemsize for name in names)

    def read(self, name: str) -> Weight:
        return self._files[name].get_tensor(name)

    def _mismatch(self, faults: str) -> str:
        return (
            f"The weights in {self.folder} do not match its config.json. {faults} "
            "Use the config and the weights that were saved together."
        )

    def fingerprint(self) -> str:
        """Tells a model from its fine-tunes by the first row of each matrix, however it is sharded."""
        digest = hashlib.sha256()
        rows = {}
        for path in self._paths:
            file = _open(path, "mmap")
            for name in file.keys():  # noqa: SIM118 (not a dict)
                if len(self.shape(name)) == 2 and self.dtype(name) and "lm_head" not in name:
                    rows[name] = file.get_slice(name)[:1].bfloat16().float().numpy().tobytes()
        for name in sorted(rows):
            digest.update(rows[name])
        return digest.hexdigest()[:16]


def _whole_set(folder: Path) -> list[Path]:
    """The numbered shards in a folder, if they are all of one set and none is missing."""
    paths = sorted(path for path in folder.glob("*.safetensors") if _SHARD.fullmatch(path.name))
    found = [(match[1], int(match[2]), int(match[3])) for path in paths if (match := _SHARD.fullmatch(path.name))]
    starts = (0, 1) if found else ()
    whole = ([(found[0][0], number, found[0][2]) for number in range(first, found[0][2] + 1)] for first in starts)
    return paths if found in whole else []


def _open(path: Path, backend: str) -> Any:
    try:
        file = safe_open(path, "pt", backend=backend)
    except (SafetensorError, OSError) as error:
        raise DFlash2Error(f"{path} {_diagnosis(path, error)}.") from None
    if not file.keys():
        raise DFlash2Error(f"{path} holds no tensors. Fetch or copy it again.")
    return file


def _diagnosis(path: Path, error: Exception) -> str:
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                return "is a Git LFS pointer, without the weights. Run `git lfs pull` in its folder"
    except FileNotFoundError:
        return "is missing. Fetch or copy it again"
    except OSError as refusal:
        return f"cannot be read ({refusal.strerror}). Check it and its permissions"
    return f"is damaged or cut short ({first_line(error)}). Fetch or copy it again"


_SCALES = (".row_scale", ".column_scale")


class RoundedFiles(WeightFiles):
    """Compact weights whose matrices may be stored as int8, which halves a bundled drafter. They read as bfloat16."""

    @property
    def names(self) -> Collection[str]:
        return [name for name in super().names if not name.endswith(_SCALES)]

    def dtype(self, name: str) -> torch.dtype | None:
        return torch.bfloat16 if self._is_rounded(name) else super().dtype(name)

    def read(self, name: str) -> Weight:
        if not self._is_rounded(name):
            return super().read(name)
        codes, rows, columns = (self._files[name].get_tensor(name + ending) for ending in ("", *_SCALES))
        return (codes * rows[:, None] * columns).bfloat16()

    def _is_rounded(self, name: str) -> bool:
        scales = [name + ending for ending in _SCALES if name + ending in self._files]
        return len(scales) == 2 and sum(map(self.shape, scales), ()) == self.shape(name)


def rounded(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`tensors` with each matrix as int8. Columns have scales too, since those of `fc` differ hundreds of times."""
    result = dict(tensors)
    for name, matrix in tensors.items():
        if matrix.ndim == 2:
            columns = matrix.float().abs().amax(0).clamp_min(1e-20)
            rows = (matrix / columns).abs().amax(1).clamp_min(1e-20) / 127
            result[name] = (matrix / columns / rows[:, None]).round().to(torch.int8)
            result |= {name + ending: scale for ending, scale in zip(_SCALES, (rows, columns), strict=True)}
    return result
