"""The tensors of a GGUF file, or of the parts of a split one, as they are stored."""

import math
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor

from dflash2.errors import DFlash2Error, UnreadTypeError
from dflash2.weights.gguf.header import Header, TensorInfo, damaged, file_version, read_header
from dflash2.weights.gguf.names import GGUF_PART
from dflash2.weights.gguf.types import OTHER_TYPES, TYPES, BlockType, FloatType
from dflash2.weights.matrix import QuantisedMatrix, Weight


class GgufFiles:
    """`path` may be any part of a split file. The first part has the metadata."""

    def __init__(self, path: Path) -> None:
        paths = _parts(path)
        self.path = paths[0]
        self._headers = [read_header(each) for each in paths]
        self.metadata = self._headers[0].metadata
        self.tensors: dict[str, TensorInfo] = {}
        for number, (each, header) in enumerate(zip(paths, self._headers, strict=True)):
            _check_part(each, header, number, len(paths))
            for tensor in header.tensors:
                if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                    damaged(each, f"it has the tensor {tensor.name} twice")

    def check_tensors(self) -> None:
        """Refuse a type that we do not read, and data that overlaps or lies outside its file."""
        if not self.tensors:
            raise DFlash2Error(f"{self.path} holds no tensors. Name the GGUF file of a whole model.")
        if (stated := self.metadata.get("split.tensors.count", int, len(self.tensors))) != len(self.tensors):
            damaged(self.path, f"its parts hold {len(self.tensors)} tensors, not {stated}")
        if unread := sorted({tensor.type_id for tensor in self.tensors.values()} - TYPES.keys()):
            names = ", ".join(OTHER_TYPES.get(each, f"number {each}") for each in unread[:8])
            problem = f"{self.path} has tensors of type {names}, which dflash2 does not read."
            raise UnreadTypeError(problem, "the model's Q4_K_M or Q8_0 file")
        for header in self._headers:
            end = 0
            for tensor in sorted(header.tensors, key=lambda tensor: tensor.offset):
                kind = TYPES[tensor.type_id]
                if isinstance(kind, BlockType) and tensor.shape[-1] % kind.format.block_size:
                    damaged(tensor.path, f"the rows of {tensor.name} are not whole {kind.name} blocks")
                if tensor.offset < end:
                    damaged(tensor.path, f"{tensor.name} overlaps another tensor")
                end = tensor.offset + stored_bytes(tensor)
            if end > header.file_size:
                damaged(header.tensors[0].path, f"it has {header.file_size:,} bytes, and its tensors need {end:,}")

    def main_quantised_type(self) -> str | None:
        """The quantised type that takes the most bytes."""
        sizes: Counter[str] = Counter()
        for tensor in self.tensors.values():
            if isinstance(kind := TYPES[tensor.type_id], BlockType):
                sizes[kind.name] += stored_bytes(tensor)
        return sizes.most_common(1)[0][0] if sizes else None


def stored_bytes(tensor: TensorInfo) -> int:
    return math.prod(tensor.shape[:-1]) * TYPES[tensor.type_id].row_bytes(tensor.shape[-1])


def loaded_bytes(tensor: TensorInfo) -> int:
    """A little more than in the file, since scales are unpacked. Codebook types grow most."""
    kind = TYPES[tensor.type_id]
    bits = kind.format.bits_per_weight if isinstance(kind, BlockType) else 8 * kind.dtype.itemsize
    return round(math.prod(tensor.shape) * bits / 8)


def read_tensor(tensor: TensorInfo) -> Weight:
    """Floats are read at once. A quantised matrix is read later, a few rows at a time, by whoever loads it."""
    kind = TYPES[tensor.type_id]
    rows = math.prod(tensor.shape[:-1])
    if isinstance(kind, FloatType):
        return _read_rows(tensor, 0, rows).view(kind.dtype).view(tensor.shape)
    shape = rows, tensor.shape[-1]
    matrix = QuantisedMatrix(kind.format, shape, lambda *at: kind.read(_read_rows(tensor, *at)), packing=kind.packing)
    return matrix if len(tensor.shape) == 2 else matrix.dequantise().view(tensor.shape)


def _read_rows(tensor: TensorInfo, start: int, stop: int) -> Tensor:
    """[rows, row bytes]. The file is read, since a mapped one would stay resident beside the repacked weights."""
    row_bytes = TYPES[tensor.type_id].row_bytes(tensor.shape[-1])
    data = torch.empty(stop - start, row_bytes, dtype=torch.uint8)
    try:
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset + start * row_bytes)
            count = file.readinto(data.numpy().data)
            version = file_version(file)
    except OSError as error:
        raise DFlash2Error(f"{tensor.path} cannot be read ({error.strerror}). Check it and its permissions.") from None
    if count != data.numel():
        damaged(tensor.path, f"it ends within {tensor.name}")
    if version != tensor.version:
        raise DFlash2Error(f"{tensor.path} changed while it was being loaded. Start again.")
    return data


def _parts(path: Path) -> list[Path]:
    """The parts of a split file are called NAME-00001-of-00003.gguf and so on."""
    if not (split := GGUF_PART.search(path.name)) or not (count := int(split[2])):
        return [path]
    return [path.with_name(GGUF_PART.sub(f"-{part:05}-of-{count:05}", path.name)) for part in range(1, count + 1)]


def _check_part(path: Path, header: Header, number: int, count: int) -> None:
    stated_number = header.metadata.get("split.no", int, 0)
    stated_count = header.metadata.get("split.count", int, 1) or 1  # a merged file has 0
    if (stated_number, stated_count) != (number, count):
        raise DFlash2Error(
            f"{path} holds part {stated_number + 1} of {stated_count} of a model, and its name does not say so. "
            f"Keep all the parts in one folder, under their original names (NAME-00001-of-{stated_count:05}.gguf)."
        )
