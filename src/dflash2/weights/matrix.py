"""A quantised matrix, as a reader hands it to a backend.

A reader gives the format, the shape and a function that unpacks a range of rows:

    def read(start: int, stop: int) -> QuantisedRows:
        blocks = ...  # the file's bytes for these rows
        return QuantisedRows(codes=..., scales=...)

    weight = QuantisedMatrix(formats.Q4_0, (outputs, inputs), read)

Nothing is read until a backend loads the matrix. It then asks for a few megabytes at a time, from one thread, and
packs them in its own layout, so a model is never in memory twice. The file must stay open until then.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.errors import UnsupportedError
from dflash2.weights.formats import E4M3_LEVELS, WeightFormat
from dflash2.weights.packing import Packing

_CHUNK_WEIGHTS = 1 << 21  # few enough to stay in the processor's caches while they are unpacked
_GPU_CHUNK_WEIGHTS = 1 << 25  # more, since a GPU pays for each kernel launch
_PACKED_CHUNKS = 4  # so many at once, where they are unpacked a row at a time
_CHUNK_MULTIPLE = 32
_LONGEST_GAP = 256  # unwanted rows that are read and dropped, to save another call of the reader


class QuantisedRows(NamedTuple):
    """Some rows of a matrix, with any strides. `formats` gives the meaning of each term."""

    codes: Tensor
    """[rows, inputs], uint8: one code to a byte, each below `2 ** bits`."""
    scales: Tensor
    """[rows, blocks], in the format's `scale_dtype`."""
    offsets: Tensor | None = None
    """Like `scales`, if the format has offsets."""
    group_scales: Tensor | None = None
    """[rows, groups], in the format's `group_dtype`, if it has two levels."""
    group_offsets: Tensor | None = None
    """Like `group_scales`, if the format has two levels and offsets."""

    def apply(self, function: Callable[[Tensor], Tensor]) -> "QuantisedRows":
        """These rows with `function` applied to each of their tensors."""
        return QuantisedRows._make(None if tensor is None else function(tensor) for tensor in self)

    @staticmethod
    def join(parts: Sequence["QuantisedRows"]) -> "QuantisedRows":
        return QuantisedRows._make(None if same[0] is None else torch.cat(same) for same in zip(*parts, strict=True))


@dataclass(frozen=True, eq=False)
class QuantisedMatrix:
    """[outputs, inputs]. Rows are selected as in a tensor, and lazily: `weight[a:b]`, `weight[ids]`, `weight.split`."""

    format: WeightFormat
    shape: tuple[int, int]
    read: Callable[[int, int], QuantisedRows]
    """Unpacks the rows from `start` up to `stop`: any range within the matrix that is not empty."""
    input_order: Tensor | None = None
    """[inputs], int64: a permutation, if stored column `j` multiplies input `input_order[j]`.

    Blocks run along the stored columns. For GPTQ's `g_idx`, this is `g_idx.argsort(stable=True)`, and the reader
    gives `codes[:, input_order]`.
    """
    packing: Packing | None = None
    """If given, `read` leaves the codes as they are stored: in their place it gives the file's [rows, row bytes]."""

    def __post_init__(self) -> None:
        order = self.input_order
        if order is not None and not torch.equal(order.sort().values, torch.arange(self.shape[1])):
            raise ValueError(f"input_order is no permutation of {self.shape[1]} inputs")

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        """About what the matrix takes once it is loaded."""
        return round(self.shape[0] * self.shape[1] * self.format.bits_per_weight / 8)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        """The rows in a slice, or those that an int64 vector lists, in its order."""
        ids = torch.arange(len(self))[rows]
        return replace(self, shape=(len(ids), self.shape[1]), read=lambda start, stop: self._gather(ids[start:stop]))

    def split(self, sizes: Sequence[int]) -> list[Self]:
        """Consecutive ranges of rows."""
        if sum(sizes) != len(self):
            raise ValueError(f"{len(self)} rows cannot be split into {list(sizes)}")
        return [self[stop - size : stop] for size, stop in zip(sizes, accumulate(sizes), strict=True)]

    def permute_inputs(self, columns: Tensor) -> Self:
        """What `weight[:, columns]` is for a tensor. Blocks stay whole, because the activations move instead."""
        inverse = columns.argsort()
        return replace(self, input_order=inverse if self.input_order is None else inverse[self.input_order])

    def chunks(
        self, device: torch.device | None = None, *, packed: bool = False
    ) -> Iterator[tuple[int, QuantisedRows]]:
        """Every row in order, a few at a time, with the index of each chunk's first row.

        They are unpacked on `device`. With `packed`, the caller applies the matrix's `packing`, if it has one.
        """
        step = rows_per_chunk(self.shape[1], device) * (_PACKED_CHUNKS if packed and self.packing else 1)
        for start in range(0, len(self), step):
            stop = min(start + step, len(self))
            rows = self.read(start, stop)
            self._check(rows, stop - start)
            if device:
                rows = rows.apply(lambda tensor: tensor.to(device))
            if self.packing and not packed:
                rows = rows._replace(codes=self.packing.unpack(rows.codes))
            yield start, rows

    def dequantise(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The whole matrix as floats. For small matrices and tests: a backend runs the quantised form."""
        values = torch.empty(self.shape, dtype=dtype)
        columns = slice(None) if self.input_order is None else self.input_order
        for start, rows in self.chunks():
            values[start : start + len(rows.codes), columns] = dequantise(self.format, rows).to(dtype)
        return values

    def _gather(self, ids: Tensor) -> QuantisedRows:
        """Reads each run of nearby rows once."""
        first = int(ids[0])
        if torch.equal(ids, torch.arange(first, first + len(ids))):
            return self.read(first, first + len(ids))
        wanted, order = ids.unique(return_inverse=True)
        parts = []
        for run in wanted.tensor_split((wanted.diff() > _LONGEST_GAP).nonzero()[:, 0] + 1):
            parts.append(_select(self.read(int(run[0]), int(run[-1]) + 1), run - run[0]))
        return _select(QuantisedRows.join(parts), order)

    def _check(self, rows: QuantisedRows, count: int) -> None:
        """Native code reads these tensors by address, so a reader's mistake must stop here."""
        format = self.format
        inputs = self.shape[1]
        per_block = (format.scale_dtype, (count, -(-inputs // format.block_size)))
        per_group = (format.group_dtype, (count, -(-inputs // format.group_size))) if format.group_size else None
        code_bytes = inputs // format.block_size * self.packing.block_bytes if self.packing else inputs
        expected = [
            (torch.uint8, (count, code_bytes)),
            per_block,
            per_block if format.offsets else None,
            per_group,
            per_group if format.offsets else None,
        ]
        for name, tensor, wanted in zip(rows._fields, rows, expected, strict=True):
            found = None if tensor is None else (tensor.dtype, tuple(tensor.shape))
            if found != wanted:
                raise ValueError(f"The {name} of these {format.kernel} rows are {found}, not {wanted}")


Weight = Tensor | QuantisedMatrix
"""What a checkpoint holds under one name."""


def concatenate(parts: Sequence[Weight]) -> Weight:
    """Matrices of one shape, one below the other. Quantised ones are read only when the result is."""
    first = parts[0]
    if not all(_same_form(first, part) for part in parts):
        raise UnsupportedError(
            "The experts of a layer differ in shape, in quantisation or in their order of inputs (GPTQ's desc_act). "
            "Use a copy in which they are quantised alike, such as a GGUF file."
        )
    if isinstance(first, Tensor):
        return torch.cat([part for part in parts if isinstance(part, Tensor)])
    readers = [part.read for part in parts if isinstance(part, QuantisedMatrix)]
    size = len(first)

    def read(start: int, stop: int) -> QuantisedRows:
        firsts = range(start - start % size, stop, size)
        return QuantisedRows.join([readers[at // size](max(start - at, 0), min(stop - at, size)) for at in firsts])

    return replace(first, shape=(len(parts) * size, first.shape[1]), read=read)


def _same_form(first: Weight, second: Weight) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor) and first.shape == second.shape
    if first.input_order is None or second.input_order is None:
        same_order = first.input_order is second.input_order
    else:
        same_order = torch.equal(first.input_order, second.input_order)
    return same_order and (first.format, first.shape, first.packing) == (second.format, second.shape, second.packing)


def rows_per_chunk(inputs: int, device: torch.device | None = None) -> int:
    weights = _GPU_CHUNK_WEIGHTS if device and device.type != "cpu" else _CHUNK_WEIGHTS
    return max(1, weights // (inputs * _CHUNK_MULTIPLE)) * _CHUNK_MULTIPLE


def dequantise(format: WeightFormat, rows: QuantisedRows) -> Tensor:
    """[rows, stored columns] in float32, on the rows' device. This defines what every format means."""
    inputs = rows.codes.shape[1]
    levels = rows.codes.float() if format.table is None else _look_up(format.table, rows.codes)

    span = format.group_size or format.block_size  # inputs with the same scale and offset
    if inputs % span:
        levels = torch.nn.functional.pad(levels, (0, -inputs % span))
    levels = levels.unflatten(1, (-1, span))

    def per_span(of_blocks: Tensor, of_groups: Tensor | None) -> Tensor:
        values = of_blocks.float()
        if of_groups is not None:
            if format.group_dtype == torch.float8_e4m3fn:  # Metal has no such type, so they may come as bytes
                of_groups = _look_up(E4M3_LEVELS, of_groups.view(torch.uint8))
            values = values.repeat_interleave(format.block_size // span, 1)[:, : levels.shape[1]] * of_groups.float()
        return values[..., None]

    offsets = None if rows.offsets is None else per_span(rows.offsets, rows.group_offsets)
    if format.zero:
        levels -= format.zero
    if offsets is not None and format.offsets == "zero points":
        levels -= offsets
    levels *= per_span(rows.scales, rows.group_scales)
    if offsets is not None and format.offsets == "added":
        levels += offsets
    return levels.flatten(1)[:, :inputs]


def _look_up(table: tuple[float, ...], codes: Tensor) -> Tensor:
    return _on_device(table, codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


@cache
def _on_device(table: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(table, dtype=torch.float32, device=device)


def _select(rows: QuantisedRows, ids: Tensor) -> QuantisedRows:
    return rows.apply(lambda tensor: tensor.index_select(0, ids))


def quantise(weight: Tensor, format: WeightFormat) -> QuantisedMatrix:
    """[outputs, inputs] in a `symmetric` or `affine` format. Rows are rounded as they are read."""
    if format.table or format.group_size or format.offsets == "zero points":
        raise ValueError(f"Weights can be read as {format.kernel}, but not rounded to it")
    outputs, inputs = weight.shape
    return QuantisedMatrix(format, (outputs, inputs), lambda start, stop: _round(weight[start:stop], format))


def _round(rows: Tensor, format: WeightFormat) -> QuantisedRows:
    inputs = rows.shape[1]
    blocks = F.pad(rows.float(), (0, -inputs % format.block_size)).unflatten(1, (-1, format.block_size))
    if format.offsets:
        lowest = 0
        highest = 2**format.bits - 1
        offsets = blocks.amin(-1).to(format.scale_dtype)
        blocks = blocks - offsets[..., None]
    else:
        lowest = 1 - format.zero
        highest = format.zero - 1
        offsets = None
    scales = (blocks.abs().amax(-1) / highest).to(format.scale_dtype)
    levels = (blocks / scales[..., None]).nan_to_num(0).round().clamp(lowest, highest)
    return QuantisedRows((levels + format.zero).to(torch.uint8).flatten(1)[:, :inputs], scales, offsets)
