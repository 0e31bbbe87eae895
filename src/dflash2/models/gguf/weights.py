"""A GGUF file's tensors, as transformers names and orders them.

Each projection of a layer's experts is stored as [experts, outputs, inputs], and read as a matrix of all their rows.
"""

import hashlib
import math
import re
from collections.abc import Collection, Iterable
from dataclasses import replace

import torch

from dflash2.errors import UnsupportedError
from dflash2.models.gguf.layout import GATE_UP, ROPE_DIVISORS, GgufLayout
from dflash2.models.mtp import mtp_layer
from dflash2.models.spec import ExpertsSpec, ModelConfig
from dflash2.weights.base import StoredWeights, as_floats, first_few
from dflash2.weights.gguf.files import loaded_bytes, read_tensor, stored_bytes
from dflash2.weights.gguf.header import TensorInfo, damaged
from dflash2.weights.gguf.types import TYPES, FloatType
from dflash2.weights.matrix import Weight

_VECTOR = re.compile(r"(_exps\.bias|\.ssm_[ad]|\.ssm_norm\.weight)$")
_IN_LAYER = re.compile(r"blk\.([0-9]{1,4})\.(.+)")


class GgufWeights(StoredWeights):
    def __init__(self, layout: GgufLayout, config: ModelConfig) -> None:
        files = layout.files
        self._path = files.path
        self._layout = layout
        self._config = config
        self._tensors: dict[str, TensorInfo] = {}
        self._gate_up: dict[str, TensorInfo] = {}  # for each half of the experts' joined tensor, the whole of it
        unknown = []
        for stored in (_as_matrix(each, config.experts) for each in files.tensors.values() if _is_read(each, layout)):
            for tensor in _unjoined(stored, layout, config):
                if name := self._our_name(tensor.name):
                    if GATE_UP in stored.name:
                        self._gate_up[name] = stored
                    if self._tensors.setdefault(name, tensor) is not tensor:
                        damaged(self._path, f"it has {tensor.name} under two names")
                elif tensor.name != ROPE_DIVISORS:  # that one is part of the config
                    unknown.append(tensor.name)
        if unknown:
            raise UnsupportedError(
                f"{self._path} has tensors that dflash2 does not know in a {layout.architecture} file: "
                f"{first_few(unknown, 4)}. Take another copy of the model, or its safetensors files."
            )
        self.size = self.size_of(self._tensors)
        self.quantisation = files.main_quantised_type()

    @property
    def names(self) -> Collection[str]:
        return self._tensors.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        shape = self._tensors[name].shape
        return (shape[0], 1, *shape[1:]) if name.endswith("conv1d.weight") else shape

    def dtype(self, name: str) -> torch.dtype:
        kind = TYPES[self._tensors[name].type_id]
        return kind.dtype if isinstance(kind, FloatType) else torch.bfloat16

    def size_of(self, names: Iterable[str]) -> int:
        return sum(loaded_bytes(self._tensors[name]) for name in names)

    def read(self, name: str) -> Weight:
        """Valid once `check` has passed, since rows are reordered by the config's sizes."""
        config = self._config
        if config.experts and (joined := self._gate_up.get(name)):
            rows = torch.arange(joined.shape[0]).view(config.experts.count, 2, -1)
            return read_tensor(joined)[rows[:, int(".up_proj." in name)].flatten()]
        return self._layout.restore(name, read_tensor(self._tensors[name]), config)

    def fingerprint(self) -> str:
        """As for safetensors files, so an unquantised GGUF of a Llama, Qwen2 or Qwen3 has that of its original."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self._tensors.items()):
            if len(tensor.shape) == 2 and "lm_head" not in name and "conv1d" not in name:
                first_row = read_tensor(replace(tensor, shape=(1, *tensor.shape[1:])))
                digest.update(as_floats(first_row).bfloat16().float().numpy().tobytes())
        return digest.hexdigest()[:16]

    def _mismatch(self, faults: str) -> str:
        return f"The tensors in {self._path} do not match its metadata. {faults} Fetch or convert it again."

    def _our_name(self, stored: str) -> str | None:
        layout = self._layout
        if not (match := _IN_LAYER.fullmatch(stored)):
            return _renamed(stored, layout.names)
        prefix, layer = layout.layer_prefix, int(match[1])
        if layout.mtp_names and layer >= layout.depth:
            if name := _renamed(match[2], layout.mtp_names):
                return name
            prefix, layer = "mtp.layers", layer - layout.depth
        name = _renamed(match[2], layout.layer_names)
        return f"{prefix}.{layer}.{name}" if name else None


def _is_read(tensor: TensorInfo, layout: GgufLayout) -> bool:
    """Not a vision or an audio tower's, nor that of an MTP head that we do not run."""
    if match := _IN_LAYER.fullmatch(tensor.name):
        return bool(layout.mtp_names) or not layout.depth <= int(match[1]) < layout.stored_depth
    return not tensor.name.startswith(("v.", "mm.", "a.", "mtp."))


def _renamed(name: str, table: dict[str, str]) -> str | None:
    stem, _, suffix = name.rpartition(".")
    return table.get(name) or (f"{table[stem]}.{suffix}" if stem in table and suffix in ("weight", "bias") else None)


def _as_matrix(tensor: TensorInfo, experts: ExpertsSpec | None) -> TensorInfo:
    """The experts' tensors, and the shared expert's gate, which may be a vector. Some vectors lose their other axes."""
    stacked = experts and tensor.name.endswith("_exps.weight") and tensor.shape[0] == experts.count
    if stacked or tensor.name.endswith(".ffn_gate_inp_shexp.weight"):
        return replace(tensor, shape=(math.prod(tensor.shape[:-1]), tensor.shape[-1]))
    return replace(tensor, shape=(math.prod(tensor.shape),)) if _VECTOR.search(tensor.name) else tensor


def _unjoined(tensor: TensorInfo, layout: GgufLayout, config: ModelConfig) -> list[TensorInfo]:
    """The tensors that a joined one holds, as if they were stored apart. Any other tensor comes back alone.

    The experts' rows alternate, so for them only the shapes and sizes hold, and `read` picks the rows.
    """
    if not (match := _IN_LAYER.fullmatch(tensor.name)):
        return [tensor]
    joined, _, suffix = match[2].rpartition(".")
    layer = int(match[1])
    rows = layout.joined_rows(joined, config.layers[layer] if layer < config.depth else mtp_layer(config))
    splits = len(tensor.shape) == 2 or isinstance(TYPES[tensor.type_id], FloatType)
    if not rows or not splits or sum(rows.values()) != tensor.shape[0]:
        return [tensor]
    parts = []
    offset = tensor.offset
    for name, count in rows.items():
        parts.append(
            replace(tensor, name=f"blk.{layer}.{name}.{suffix}", shape=(count, *tensor.shape[1:]), offset=offset)
        )
        offset += stored_bytes(parts[-1])
    return parts
