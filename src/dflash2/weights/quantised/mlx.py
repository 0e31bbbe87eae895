"""MLX's affine quantisation, `scales * code + biases`, and what mlx-lm changes in a Qwen3.5 model as it converts it."""

import math
import re
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from dflash2.errors import UnsupportedError
from dflash2.util.fields import Fields
from dflash2.weights import formats
from dflash2.weights.base import StoredWeights
from dflash2.weights.matrix import QuantisedMatrix, QuantisedRows, Weight
from dflash2.weights.quantised.floats import mxfp4_matrix
from dflash2.weights.quantised.layer import (
    ANOTHER_COPY,
    FLOATS,
    Reader,
    StoredLayer,
    StoredMatrix,
    unpack_bits,
)

_DEFAULT_BITS = 4
_DEFAULT_GROUP_SIZE = 64
_CONV = ".conv1d.weight"
# Every norm but Gated DeltaNet's own.
_SHIFTED_NORM = re.compile(r".*(layernorm|[qk]_norm|model\.norm)\.weight")


def mlx_reader(settings: Fields) -> Reader:
    def read(layer: StoredLayer) -> StoredMatrix | None:
        if "scales" not in layer.parts:
            return None
        overridden = isinstance(settings.values.get(layer.path), dict)
        own = settings.section(layer.path) if overridden else settings
        return (
            mxfp4_matrix(layer, "weight", "scales") if own.values.get("mode") == "mxfp4" else _affine_matrix(layer, own)
        )

    return read


def _affine_matrix(layer: StoredLayer, settings: Fields) -> StoredMatrix:
    """`weight` is [outputs, words]. An embedding is stored in the same way, and experts with a leading axis."""
    if (mode := settings.get("mode", str, "affine")) != "affine":
        settings.fail(
            "mode", f"is {mode!r}, and only affine and mxfp4 are implemented. {ANOTHER_COPY}", UnsupportedError
        )
    bits = settings.positive("bits", int, _DEFAULT_BITS)
    group_size = settings.positive("group_size", int, _DEFAULT_GROUP_SIZE)
    stacked = ".switch_mlp." in layer.path
    *rows, groups = layer.expect("scales", FLOATS) if stacked else layer.expect_matrix("scales", FLOATS)
    outputs = math.prod(rows)
    inputs = groups * group_size
    format = layer.format(formats.affine, bits, group_size, layer.float_type("scales"))
    layer.expect("weight", ["U32"], (*rows, inputs * bits // 32))
    layer.expect("biases", [layer.stored_type("scales") or ""], (*rows, groups))

    def load() -> QuantisedMatrix:
        packed = layer.read("weight").view(torch.int32).view(outputs, -1)
        scales = layer.read("scales").view(outputs, groups)
        biases = layer.read("biases").view(outputs, groups)

        def read(start: int, stop: int) -> QuantisedRows:
            return QuantisedRows(unpack_bits(packed[start:stop], bits, inputs), scales[start:stop], biases[start:stop])

        return QuantisedMatrix(format, (outputs, inputs), read)

    return StoredMatrix(f"MLX {bits}-bit", format, (outputs, inputs), load)


class MlxWeights(StoredWeights):
    """An MLX checkpoint's tensors as transformers stores them.

    mlx-lm gives the language model another prefix, and calls the experts `switch_mlp`. In a Qwen3.5 model it also
    stores each convolution as [channels, kernel_size, 1], and adds 1 to the weights of the norms. Like mlx-lm, we
    tell that it did both from the convolutions' shape, and leave out an MTP head, whose norms may have been changed.
    """

    def __init__(self, weights: StoredWeights) -> None:
        self._weights = weights
        self._stored = {_transformers_name(name): name for name in weights.names if "mtp." not in name}
        convolutions = [weights.shape(name) for name in self._stored.values() if name.endswith(_CONV)]
        self._converted = bool(convolutions) and all(shape[2:] == (1,) for shape in convolutions)
        self._is_qwen = any(".linear_attn." in name for name in self._stored)
        self.quantisation = weights.quantisation
        self.size = self.size_of(self.names)

    @property
    def names(self) -> Collection[str]:
        return self._stored.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        shape = self._weights.shape(self._stored[name])
        if ".switch_mlp." in self._stored[name] and len(shape) == 3:
            return shape[0] * shape[1], shape[2]
        return (shape[0], 1, shape[1]) if self._converted and name.endswith(_CONV) else shape

    def dtype(self, name: str) -> torch.dtype | None:
        return self._weights.dtype(self._stored[name])

    def size_of(self, names: Iterable[str]) -> int:
        return self._weights.size_of(self._stored[name] for name in names)

    def read(self, name: str) -> Weight:
        stored = self._weights.read(self._stored[name])
        if isinstance(stored, Tensor) and ".switch_mlp." in self._stored[name]:
            return stored.view(self.shape(name))
        if self._converted and isinstance(stored, Tensor):
            if name.endswith(_CONV):
                return stored.mT
            if self._is_qwen and _SHIFTED_NORM.fullmatch(name):
                return stored.float() - 1  # exact in float32, so the norm gets the stored value back
        return stored

    def _mismatch(self, faults: str) -> str:
        return self._weights._mismatch(faults)


def is_mlx_layout(weights: StoredWeights) -> bool:
    """Whether mlx-lm changed more in an unquantised model than its prefix. A kernel of one tap would be ambiguous."""
    convolutions = (weights.shape(name) for name in weights.names if name.endswith(_CONV))
    return any(shape[1:2] > shape[2:] for shape in convolutions) or any(
        ".switch_mlp." in name for name in weights.names
    )


def _transformers_name(name: str) -> str:
    name = name.replace(".switch_mlp.", ".experts.")
    if name.startswith("language_model.model."):
        return "model.language_model." + name.removeprefix("language_model.model.")
    return name.removeprefix("language_model.")
