"""A quantised checkpoint's tensors, with one `weight` in place of each layer's codes, scales and zero points."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

import torch

from dflash2.errors import DFlash2Error, UnsupportedError
from dflash2.util.fields import Fields
from dflash2.weights.base import OTHER_PARTS, StoredWeights
from dflash2.weights.matrix import Weight
from dflash2.weights.quantised.compressed_tensors import compressed_tensors_reader
from dflash2.weights.quantised.floats import fp8_reader, modelopt_reader, mxfp4_reader
from dflash2.weights.quantised.gptq_awq import awq_reader, gptq_reader
from dflash2.weights.quantised.layer import ANOTHER_COPY, Reader, StoredLayer, StoredMatrix
from dflash2.weights.quantised.mlx import MlxWeights, mlx_reader
from dflash2.weights.safetensors import WeightFiles

# By `quant_method`.
_READERS: dict[str, Callable[[Fields], Reader]] = {
    "awq": awq_reader,
    "compressed-tensors": compressed_tensors_reader,
    "fp8": fp8_reader,
    "gptq": gptq_reader,
    "mlx": mlx_reader,
    "modelopt": modelopt_reader,
    "mxfp4": mxfp4_reader,
}

# These say how to round activations or the KV cache, which we keep at a higher precision. No weight depends on them.
_ACTIVATION_TENSOR = re.compile(
    r".*\.((input|output|activation|q|k|v|kv|prob)_(scale|zero_point)|input_global_scale|[kv]_proj\.[kv]_bias)"
)


def read_quantised(files: WeightFiles, method: str, config: Fields, settings: Fields | None) -> StoredWeights:
    """The weights of a folder that was quantised with `method`. `settings` is its config's `quantization_config`.

    Raises `UnsupportedError`, before any weight is read, for a method or a layer that is not understood.
    """
    if method not in _READERS:
        raise UnsupportedError(
            f"The weights in {files.folder} are quantised with {method}, which is not implemented. {ANOTHER_COPY}."
        )
    if method == "mlx":
        return MlxWeights(QuantisedWeights(files, mlx_reader(config.section("quantization"))))
    if method == "modelopt" and (path := files.folder / "hf_quant_config.json").exists():
        settings = Fields.read(path)
    settings = settings or Fields({}, config.source)
    return QuantisedWeights(files, _READERS[method](settings.with_section("quantization")))


class QuantisedWeights(StoredWeights):
    def __init__(self, files: WeightFiles, reader: Reader) -> None:
        self._files = files
        self._matrices: dict[str, StoredMatrix] = {}
        stored = [name for name in files.names if not _ACTIVATION_TENSOR.fullmatch(name)]
        replaced: set[str] = set()
        for layer in _layers(files, stored):
            if matrix := _read_layer(reader, layer):
                self._matrices[f"{layer.path}.weight"] = matrix
                replaced.update(layer.parts[part] for part in layer.used)
        others = [name for name in stored if name not in replaced]
        self._names = dict.fromkeys([*others, *self._matrices])

        # Scales are often float32 in a model that is not, so the largest float tensor tells the model's type.
        floats = sorted(filter(files.dtype, others), key=lambda name: files.size_of([name]))
        self._dtype = files.dtype(floats[-1]) if floats else torch.float32
        self.quantisation = " + ".join(sorted({matrix.label for matrix in self._matrices.values()})) or None
        self.size = self.size_of(self.names)

    @property
    def names(self) -> Collection[str]:
        return self._names.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return self._matrices[name].shape if name in self._matrices else self._files.shape(name)

    def dtype(self, name: str) -> torch.dtype | None:
        return self._dtype if name in self._matrices else self._files.dtype(name)

    def size_of(self, names: Iterable[str]) -> int:
        size = 0
        for name in names:
            if matrix := self._matrices.get(name):
                size += round(matrix.shape[0] * matrix.shape[1] * matrix.format.bits_per_weight / 8)
            else:
                size += self._files.size_of([name])
        return size

    def read(self, name: str) -> Weight:
        return self._matrices[name].load() if name in self._matrices else self._files.read(name)

    def check(self, expected: Mapping[str, tuple[int, ...]], *, ignore: Collection[str] = ()) -> None:
        """AutoGPTQ saves a bias of zeros for each layer that has none. Those are ignored too."""
        biases = (name.removesuffix("weight") + "bias" for name in self._matrices)
        extra = [name for name in biases if name in self._names and name not in expected]
        super().check(expected, ignore={*ignore, *(name for name in extra if not self.read_floats(name).any())})

    def _mismatch(self, faults: str) -> str:
        return self._files._mismatch(faults)


def _layers(files: WeightFiles, names: Iterable[str]) -> list[StoredLayer]:
    parts: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        path, _, part = name.rpartition("_" if name.endswith(("_proj_blocks", "_proj_scales")) else ".")
        parts[path][part] = name
    return [StoredLayer(files, path, its_parts) for path, its_parts in parts.items()]


def _read_layer(reader: Reader, layer: StoredLayer) -> StoredMatrix | None:
    try:
        matrix = reader(layer)
        if matrix and (unknown := sorted({*layer.parts} - layer.used - {"bias"})):
            layer.unsupported(f"has a tensor named {unknown[0]}")
    except DFlash2Error:
        # The model runs without its vision tower and its MTP head. A head that is left unread fails its own check.
        if OTHER_PARTS.match(layer.path):
            return None
        raise
    return matrix
