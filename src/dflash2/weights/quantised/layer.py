"""The stored tensors of one quantised linear layer, and the steps that all of their readers share."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.errors import DFlash2Error, UnsupportedError
from dflash2.weights import formats
from dflash2.weights.formats import WeightFormat
from dflash2.weights.matrix import QuantisedMatrix
from dflash2.weights.safetensors import WeightFiles

FLOATS = ("BF16", "F16", "F32")
SYMMETRIC_BITS = (4, 8)  # other widths go through the formats with zero points
ANOTHER_COPY = "Use a GGUF, AWQ, GPTQ or FP8 copy of the model, or an unquantised one"

Shape = tuple[int, int]  # outputs, inputs


class StoredMatrix(NamedTuple):
    """A layer's weight, checked against the files' headers. Its tensors are read only by `load`."""

    label: str  # the format, as a user knows it
    format: WeightFormat
    shape: Shape
    load: Callable[[], QuantisedMatrix]


class StoredLayer:
    """The tensors of a layer's `parts`, by full name. A reader declares each part that it uses with `expect`."""

    def __init__(self, files: WeightFiles, path: str, parts: Mapping[str, str]) -> None:
        self.path = path
        self.parts = parts
        self.used: set[str] = set()
        self._files = files

    def stored_type(self, part: str) -> str | None:
        return self._files.stored_type(self.parts[part]) if part in self.parts else None

    def expect(self, part: str, types: Collection[str], shape: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """Check that a part is there, with one of these types and with `shape` if given. Returns its shape."""
        if part not in self.parts:
            self.damaged(f"has no {part}")
        if self.stored_type(part) not in types:
            self.unsupported(f"has a {part} of type {self.stored_type(part)}, and not {' or '.join(types)}")
        found = self._files.shape(self.parts[part])
        if 0 in found:
            self.damaged(f"has an empty {part}")
        if shape not in (None, found):
            self.damaged(f"has a {part} of shape {list(found)}, and not {list(shape or ())}")
        self.used.add(part)
        return found

    def expect_matrix(self, part: str, types: Collection[str]) -> Shape:
        found = self.expect(part, types)
        if len(found) != 2:
            self.unsupported(f"has a {part} of shape {list(found)}, which is no matrix")
        return found[0], found[1]

    def float_type(self, part: str) -> torch.dtype:
        """The type of a part that was expected to be one of `FLOATS`."""
        dtype = self._files.dtype(self.parts[part])
        assert dtype is not None
        return dtype

    def read(self, part: str) -> Tensor:
        stored = self._files.read(self.parts[part])
        assert isinstance(stored, Tensor)
        return stored

    def format(self, make: Callable[..., WeightFormat], *arguments: object) -> WeightFormat:
        """`make(*arguments)`, with the layer's name in the error if our kernels lack that format."""
        try:
            return make(*arguments)
        except UnsupportedError as error:
            raise UnsupportedError(f"{self.path} in {self._files.folder} cannot be loaded. {error}") from None

    def damaged(self, fault: str) -> NoReturn:
        raise DFlash2Error(
            f"The quantised layer {self.path} in {self._files.folder} {fault}. "
            "Fetch it again, and use the config that was saved with it."
        )

    def unsupported(self, fault: str) -> NoReturn:
        raise UnsupportedError(
            f"The quantised layer {self.path} in {self._files.folder} {fault}. That is not implemented. {ANOTHER_COPY}."
        )


Reader = Callable[[StoredLayer], StoredMatrix | None]
"""Recognises a layer by its tensors, so a checkpoint may mix formats. None is a layer that is not quantised."""


class ScaleGrid(NamedTuple):
    """How a matrix is tiled by its scales: one for the tensor, for each row, for each group, or for each 2D block."""

    shape: Shape
    tile: Shape

    @classmethod
    def of(cls, layer: StoredLayer, part: str, shape: Shape, declared: Iterable[Shape]) -> "ScaleGrid":
        """The one tiling that gives the stored scales' shape: by tensor, by row, or with a tile that is `declared`."""
        stored = layer.expect(part, FLOATS)
        counts = (*stored, 1, 1)[:2] if len(stored) <= 2 else stored[::2]  # ModelOpt stores [rows, 1, columns, 1]
        tiles = [shape, (1, shape[1]), *declared]
        grids = {cls(shape, (min(rows, shape[0]), min(columns, shape[1]))) for rows, columns in tiles}
        fitting = [grid for grid in grids if grid.counts == counts and math.prod(counts) == math.prod(stored)]
        if len(fitting) != 1:
            layer.damaged(f"has a {part} of shape {list(stored)}, which the config does not explain for {list(shape)}")
        return fitting[0]

    @property
    def counts(self) -> Shape:
        return -(-self.shape[0] // self.tile[0]), -(-self.shape[1] // self.tile[1])

    @property
    def block_size(self) -> int:
        return block_size(self.tile[1], self.shape[1])

    def rows(self, values: Tensor, start: int, stop: int) -> Tensor:
        """[rows, blocks], from one value for each tile."""
        return values.reshape(self.counts)[torch.arange(start, stop) // self.tile[0]]


def block_size(group_size: int, inputs: int) -> int:
    """A format's block size for groups of `group_size` inputs, which may span the whole row."""
    return group_size if group_size < inputs else formats.whole_row(inputs)


def words_for(count: int, bits: int) -> int:
    """The 32-bit words that hold `count` codes."""
    return -(-count * bits // 32)


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    """[rows, count] uint8 codes, from [rows, words] integers. Codes fill a word from its low bits, without gaps."""
    data = packed.contiguous().flatten().view(torch.uint8).view(len(packed), -1)
    if bits == 8:
        return data[:, :count]
    if bits == 4:  # the usual width. Spreading each byte over two is twice as fast as the general way
        wide = data.short()
        return ((wide | wide << 4) & 0x0F0F).view(torch.uint8)[:, :count]
    period = bits // math.gcd(bits, 8)  # the bytes after which a code starts at a byte's first bit again
    if short := -data.shape[1] % period:
        data = F.pad(data, (0, short))
    data = data.unflatten(1, (-1, period))
    codes = []
    for first_bit in range(0, 8 * period, bits):
        byte, shift = divmod(first_bit, 8)
        code = data[..., byte] >> shift
        if shift + bits > 8:
            code |= data[..., byte + 1] << (8 - shift)
        codes.append(code & (2**bits - 1))
    return torch.stack(codes, -1).flatten(1)[:, :count]


def in_order(codes: Tensor, order: Tensor | None) -> Tensor:
    """`codes[:, order]`, which `gather` does several times faster than indexing."""
    return codes if order is None else codes.gather(1, order.expand_as(codes))


def input_order(layer: StoredLayer, part: str, group_size: int) -> Tensor | None:
    """From `g_idx`, each input's group, the order that brings each group together. None if they already are."""
    if part not in layer.parts:
        return None
    groups = layer.read(part).long()
    consecutive = torch.arange(len(groups)) // group_size
    if torch.equal(groups, consecutive) or (groups == -1).all():  # -1 is compressed-tensors' value for "not set"
        return None
    order = groups.argsort(stable=True)
    if not torch.equal(groups[order], consecutive):
        layer.unsupported(f"has a {part} that does not give each group {group_size} inputs")
    return order
