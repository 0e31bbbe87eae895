"""Weight matrices as panels of outputs, in the order in which our kernels read them (csrc/kernels/formats/)."""

import torch
from torch import Tensor

from dflash2.backends.cpu import _kernels
from dflash2.backends.cpu.arena import Arena
from dflash2.backends.cpu.graph import Launcher
from dflash2.weights.formats import SCALE_DTYPES
from dflash2.weights.matrix import QuantisedMatrix, Weight
from dflash2.weights.packed import PackedMatrix
from dflash2.weights.packing import BitField, Packing

_FLOAT_FORMATS = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
_PAIRS = "bfloat16_pairs"  # two inputs to a lane, for the processor's bfloat16 dot product


class RepackedMatrix(PackedMatrix):
    """An [outputs, inputs] matrix of floats or of any quantised format. `native` is how a kernel call names it."""

    def __init__(self, weight: Weight, launch: Launcher, arena: Arena, *, exact: bool) -> None:
        super().__init__(weight)
        self._launch = launch
        kernels = launch.kernels
        self._dtype = weight.dtype if isinstance(weight, Tensor) else None
        has_dot_product = kernels.name == "avx512bf16" and self._dtype == torch.bfloat16
        self._paired = has_dot_product and not exact and self.shape[1] % 2 == 0
        if isinstance(weight, QuantisedMatrix):
            format = weight.format
            self.native = _kernels.Matrix(
                kernels.format(format.kernel),
                *self.shape,
                block_size=format.block_size,
                scale_type=SCALE_DTYPES.index(format.scale_dtype),
                zero_points=format.offsets == "zero points",
                exact=exact,
            )
        else:
            name = _PAIRS if self._paired else _FLOAT_FORMATS[weight.dtype]
            self.native = _kernels.Matrix(kernels.format(name), *self.shape)
        panel_count = -(-self.shape[0] // kernels.panel_width)
        self._panels = arena.zeros((panel_count, self.native.panel_bytes), torch.uint8)
        self.native.set_panels(self._panels.data_ptr())
        launch("touch", [panel_count], self.native)
        self._write(0, weight)

    @property
    def nbytes(self) -> int:
        return self._panels.nbytes

    def _write(self, first: int, rows: Weight) -> None:
        if isinstance(rows, Tensor):
            self._write_floats(first, rows)
            return
        block_bytes, *fields = rows.packing or Packing(0, BitField())
        packing = _kernels.Packing(block_bytes, *(_kernels.BitField(*field) for field in fields))
        for start, chunk in rows.chunks(packed=True):
            tensors = chunk.apply(lambda tensor: tensor.cpu().contiguous())
            addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
            self._launch("repack", [len(chunk.codes)], self.native, first + start, *addresses, packing)

    def _write_floats(self, first: int, rows: Tensor) -> None:
        assert self._dtype
        width = self._launch.kernels.panel_width
        lane = torch.int32 if self._paired else self._dtype
        if self._paired:
            rows = rows.to(self._dtype).contiguous().view(lane)
        by_output = self._panels.view(lane).unflatten(1, (-1, width)).mT  # [panels, panel width, inputs]
        # The rows that finish one panel, then whole panels, then the rows that begin another.
        head_size = min(len(rows), -first % width)
        whole = (len(rows) - head_size) // width
        head, body, tail = rows.tensor_split([head_size, head_size + whole * width])
        start = -(-first // width)
        by_output[first // width, first % width :][:head_size] = head
        by_output[start : start + whole] = body.unflatten(0, (whole, width))
        by_output[start + whole :][:1, : len(tail)] = tail
