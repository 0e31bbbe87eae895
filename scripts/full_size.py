"""Published targets and drafters at their full size, with random weights, so that measuring needs no network."""

import copy
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from dflash2.backends.select import torch_ops
from dflash2.engine.contracts import Target
from dflash2.loader.drafter import LoadedDrafter
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.loader.target import load_builtin
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.speculation.drafter.network import Drafter
from dflash2.util.fields import Fields
from dflash2.weights.base import StoredWeights
from dflash2.weights.formats import Q4_K
from dflash2.weights.matrix import QuantisedMatrix, QuantisedRows, Weight

Config = dict[str, Any]

QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
QWEN3_8 = QWEN3 | {
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7},
}
HYBRID = {"model_type": "qwen3_5_text", "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256}
TINY = QWEN3 | {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "head_dim": 8}
# Each target, and its published DFlash drafter. The tiny ones are for trying this script out.
PAIRS: dict[str, tuple[Config, Config]] = {
    "tiny": (
        TINY | {"num_hidden_layers": 2, "tie_word_embeddings": True},
        TINY | {"num_hidden_layers": 1, "mask_token_id": 511, "target_layer_ids": [0]},
    ),
    "tiny-hybrid": (
        TINY | HYBRID | {"num_hidden_layers": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 2},
        TINY | {"num_hidden_layers": 1, "mask_token_id": 511, "target_layer_ids": [0, 2]},
    ),
    "qwen3-4b": (
        QWEN3 | {"num_hidden_layers": 36, "tie_word_embeddings": True},
        QWEN3 | {"num_hidden_layers": 5, "mask_token_id": 151669, "target_layer_ids": [1, 9, 17, 25, 33]},
    ),
    "qwen3.8-27b": (
        QWEN3_8 | HYBRID | {"num_hidden_layers": 64, "num_attention_heads": 24, "linear_num_value_heads": 48},
        QWEN3_8
        | {
            "num_hidden_layers": 5,
            "layer_types": ["sliding_attention"] * 5,
            "use_sliding_window": True,
            "sliding_window": 2048,
            "is_causal": False,
            "block_size": 8,
            "mask_token_id": 248070,
            "target_layer_ids": [5, 19, 33, 47, 61],
        },
    ),
}
DFLASH2 = {
    "architectures": ["DFlash2DraftModel"],
    "dflash_config": {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16},
}
IN_FOUR_BITS = {"tiny-hybrid", "qwen3.8-27b"}
_POOL = 1_000_003  # random numbers, which are repeated: drawing billions would take minutes


class RandomWeights(StoredWeights):
    """Tensors that are made as they are read: in bfloat16 on `device`, or with `four_bits`, matrices in Q4_K."""

    def __init__(self, shapes: Mapping[str, Sequence[int]], device: torch.device, *, four_bits: bool = False) -> None:
        generator = torch.Generator().manual_seed(0)
        self._shapes = {name: torch.Size(shape) for name, shape in shapes.items()}
        self._floats = (torch.randn(_POOL, generator=generator) * 0.02).to(device, torch.bfloat16)
        self._codes = torch.randint(16, (_POOL,), generator=generator, dtype=torch.uint8).repeat(4)
        # A hybrid stores its other norms' weights less one.
        self._norms = "linear_attn.norm.weight" if any("linear_attn" in name for name in shapes) else "norm.weight"
        self.quantisation = "Q4_K" if four_bits else None
        self.size = self.size_of(shapes)

    @property
    def names(self) -> Collection[str]:
        return self._shapes.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._shapes[name])

    def dtype(self, name: str) -> torch.dtype:
        return torch.bfloat16

    def size_of(self, names: Iterable[str]) -> int:
        bits = {name: Q4_K.bits_per_weight if self._is_quantised(name) else 16 for name in names}
        return int(sum(self._shapes[name].numel() * each for name, each in bits.items()) / 8)

    def read(self, name: str) -> Weight:
        shape = self._shapes[name]
        start = list(self._shapes).index(name) * 7919
        if self._is_quantised(name):
            return QuantisedMatrix(Q4_K, (shape[0], shape[1]), lambda *rows: self._rows(start, shape[1], *rows))
        values = _repeated(self._floats, start, shape.numel()).view(shape).clone()  # to be aligned
        return values + 1 if name.endswith(self._norms) else values

    def _mismatch(self, faults: str) -> str:
        return faults

    def _is_quantised(self, name: str) -> bool:
        return bool(self.quantisation) and len(self._shapes[name]) == 2

    def _rows(self, start: int, inputs: int, first: int, stop: int) -> QuantisedRows:
        """Centred on zero, and as large as the floats."""
        rows = stop - first
        codes = _repeated(self._codes, start + first * inputs, rows * inputs).view(rows, inputs)
        scales = torch.full((rows, inputs // Q4_K.block_size), 2**-8, dtype=Q4_K.scale_dtype)
        groups = torch.ones(rows, inputs // 32, dtype=Q4_K.group_dtype)
        return QuantisedRows(codes, scales, -7.5 * scales, groups, groups)


def _repeated(pool: Tensor, start: int, count: int) -> Tensor:
    start %= _POOL
    copies = -(-(start + count) // len(pool))
    return (pool.repeat(copies) if copies > 1 else pool)[start : start + count]


def transformers_model(name: str) -> Any:
    """On the default device."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(PAIRS[name][0]))  # it modifies rope_parameters in place
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def random_weights(name: str, device: torch.device) -> RandomWeights:
    with torch.device("meta"):
        shapes = {key: parameter.shape for key, parameter in transformers_model(name).named_parameters()}
    return RandomWeights(shapes, device, four_bits=name in IN_FOUR_BITS)


def random_target(name: str, device: torch.device) -> Target:
    return load_builtin(Fields(PAIRS[name][0], name), random_weights(name, device), device, "auto")


def random_drafter(config: Config, target: Target, folder: Path) -> LoadedDrafter:
    """It is read from `folder` as it is needed. A shard for each tensor keeps one in memory at a time."""
    config = config | {"num_target_layers": target.layer_count}
    shapes = Drafter(torch_ops(), DrafterConfig.parse(Fields(config, "drafter"))).shapes()
    weights = RandomWeights(shapes, torch.device("cpu"))
    folder.mkdir()
    for name in shapes:
        save_file({name: weights.read_floats(name)}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {name: name for name in shapes}}))
    (folder / "config.json").write_text(json.dumps(config))
    return LoadedDrafter(DrafterFiles(folder), target)
