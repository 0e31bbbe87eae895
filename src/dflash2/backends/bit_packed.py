"""Quantised matrices for torch ops. They stay at their stored size, and are dequantised a few rows at a time."""

from abc import abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash2.weights.matrix import QuantisedMatrix, QuantisedRows, Weight, dequantise, rows_per_chunk
from dflash2.weights.packed import PackedMatrix


class DequantisingMatrix(PackedMatrix):
    """A layout that torch ops can read."""

    def linear(self, x: Tensor, bias: Tensor | None, outputs: range | None = None) -> Tensor:
        """With `outputs`, only those rows of the matrix are used."""
        outputs = outputs or range(self.shape[0])
        if self.input_order is not None:
            x = x.index_select(-1, self.input_order)
        step = rows_per_chunk(self.shape[1], x.device)
        chunks = (self._dequantise(slice(start, min(start + step, outputs.stop))) for start in outputs[::step])
        out = torch.cat([F.linear(x, chunk.to(x.dtype)) for chunk in chunks], -1)
        return out if bias is None else out + bias

    def take_rows(self, ids: Tensor) -> Tensor:
        """[..., inputs] in float32."""
        rows = self._dequantise(ids.flatten()).view(*ids.shape, self.shape[1])
        return rows if self.inverse_order is None else rows.index_select(-1, self.inverse_order)

    @abstractmethod
    def _dequantise(self, which: slice | Tensor) -> Tensor:
        """[rows, stored columns] in float32."""


class BitPackedMatrix(DequantisingMatrix):
    def __init__(self, weight: QuantisedMatrix, device: torch.device) -> None:
        super().__init__(weight, device)
        self._format = weight.format
        one_row = self._pack(next(weight[:1].chunks())[1])
        self._rows = one_row.apply(lambda x: torch.empty(len(weight), x.shape[1], dtype=x.dtype, device=device))
        self._write(0, weight)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._rows if tensor is not None)

    def _write(self, first: int, rows: Weight) -> None:
        assert isinstance(rows, QuantisedMatrix)
        for start, chunk in rows.chunks():
            for whole, part in zip(self._rows, self._pack(chunk), strict=True):
                if whole is not None and part is not None:
                    whole[first + start :][: len(part)] = part

    def _pack(self, rows: QuantisedRows) -> QuantisedRows:
        rows = rows.apply(lambda tensor: tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor)
        return rows._replace(codes=pack_bits(rows.codes, self._format.bits))

    def _dequantise(self, which: slice | Tensor) -> Tensor:
        rows = self._rows.apply(lambda tensor: tensor[which])
        codes = unpack_bits(rows.codes, self._format.bits)[:, : self.shape[1]]
        return dequantise(self._format, rows._replace(codes=codes))


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """[rows, inputs] codes as [rows, bits * inputs / 8] bytes.

    A row is cut in eighths, and the codes at the same place in each make one little-endian stream of `bits` bytes.
    That way every step works on long runs of neighbouring bytes.
    """
    eighths = F.pad(codes, (0, -codes.shape[1] % 8)).unflatten(1, (8, -1))
    packed = torch.zeros_like(eighths[:, :bits])
    for eighth in range(8):
        byte, shift = divmod(eighth * bits, 8)
        packed[:, byte] |= eighths[:, eighth] << shift
        if shift + bits > 8:
            packed[:, byte + 1] |= eighths[:, eighth] >> (8 - shift)
    return packed.flatten(1)


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return packed
    stream = packed.unflatten(1, (bits, -1))
    eighths = []
    for eighth in range(8):
        byte, shift = divmod(eighth * bits, 8)
        codes = stream[:, byte] >> shift
        eighths.append(codes | stream[:, byte + 1] << (8 - shift) if shift + bits > 8 else codes)
    return torch.cat(eighths, 1) & (2**bits - 1)
