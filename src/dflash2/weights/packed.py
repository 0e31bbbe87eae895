"""What the backends' own layouts of a matrix have in common."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from dflash2.weights.matrix import QuantisedMatrix, Weight, quantise


class PackedMatrix(ABC):
    """An [outputs, inputs] matrix after `Ops.load_matrix`. Only the backend that made it can compute with it."""

    def __init__(self, weight: Weight, device: torch.device | str = "cpu") -> None:
        outputs, inputs = weight.shape
        self.shape = (outputs, inputs)
        self._device = device
        self.format = weight.format if isinstance(weight, QuantisedMatrix) else None  # None for floats
        order = weight.input_order if isinstance(weight, QuantisedMatrix) else None
        self.input_order = None if order is None else order.to(device, torch.int64).contiguous()
        self.inverse_order = None if order is None else order.argsort().to(device)

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    def put_rows(self, first: int, rows: Tensor) -> None:
        """Replaces the rows from `first` on by [rows, inputs] floats, rounded to this matrix's format."""
        outputs, inputs = self.shape
        if rows.shape[1:] != (inputs,) or not 0 <= first <= outputs - len(rows):
            raise ValueError(f"{list(rows.shape)} values from row {first} do not fit a matrix of {list(self.shape)}")
        if self.input_order is not None:
            rows = rows.index_select(1, self.input_order)
        if len(rows):
            self._write(first, quantise(rows.to(self._device), self.format) if self.format else rows)

    @abstractmethod
    def _write(self, first: int, rows: Weight) -> None:
        """Stores rows that are in this matrix's format, and in its order of inputs."""
