"""A GGUF file's tensors with the changes of llama.cpp's converter undone.

The converter renames every tensor. Besides that:

- Llama: within each query and key head, it interleaves the rows of the two halves that RoPE pairs.
- Qwen3.5: it adds 1 to the norms, stores -exp(A_log), and drops the convolution's middle axis. It may join
  `in_proj_qkv` with `in_proj_z`, and `in_proj_b` with `in_proj_a`. With K key heads and r value heads to each, it
  moves value head k * r + j to j * K + k. The MTP head becomes one more block.
"""

import hashlib
import re
from collections.abc import Collection, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from dflash2.checkpoint.base import StoredWeights, as_floats, first_few
from dflash2.checkpoint.gguf.blocks import TYPES, FloatType
from dflash2.checkpoint.gguf.config import DRAFTER, ROPE_DIVISORS
from dflash2.checkpoint.gguf.files import GgufFiles, read_tensor, stored_bytes
from dflash2.checkpoint.gguf.header import TensorInfo, damaged
from dflash2.config.model import ModelConfig, RecurrentConfig
from dflash2.errors import UnsupportedError
from dflash2.quantisation.matrix import Weight

_BLOCK = re.compile(r"blk\.([0-9]{1,4})\.(.+)")

# From the file's names to those of transformers. A name that is not listed whole is looked up without its
# `.weight` or `.bias`.
_TARGET_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_DRAFTER_NAMES = {
    "fc": "fc",
    "enc.output_norm": "hidden_norm",
    "output_norm": "norm",
    "selector_hidden": "candidate_selector.hidden_projection",
    "selector_predecessor.weight": "candidate_selector.predecessor_codebook",
    "selector_successor.weight": "candidate_selector.successor_codebook",
}
_MTP_NAMES = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    # DFlash 2
    "attn_conv_base": "attention_conv.base_kernel",
    "attn_conv_proj": "attention_conv.kernel_projection",
    "ffn_conv_base": "mlp_conv.base_kernel",
    "ffn_conv_proj": "mlp_conv.kernel_projection",
    # Qwen3.5
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}


class GgufWeights(StoredWeights):
    def __init__(self, files: GgufFiles, architecture: str, config: ModelConfig) -> None:
        self._path = files.path
        self._architecture = architecture
        self._config = config
        self._tensors: dict[str, TensorInfo] = {}
        unknown = []
        for stored in files.tensors.values():
            for tensor in _unjoined(stored, config.recurrent):
                if name := self._our_name(tensor.name):
                    if self._tensors.setdefault(name, tensor) is not tensor:
                        damaged(self._path, f"it has {tensor.name} under two names")
                elif tensor.name != ROPE_DIVISORS:  # that one is part of the config
                    unknown.append(tensor.name)
        if unknown:
            raise UnsupportedError(
                f"{self._path} has tensors that dflash2 does not know in a {architecture} file: "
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
        return sum(stored_bytes(self._tensors[name]) for name in names)

    def read(self, name: str) -> Weight:
        """Valid once `check` has passed, since rows are reordered by the config's sizes."""
        weight = read_tensor(self._tensors[name])
        config = self._config
        if config.recurrent and ".linear_attn." in name:
            return _restore_gated_delta(name.partition(".linear_attn.")[2], weight, config.recurrent)
        if config.centred_norms and "norm" in name:
            return as_floats(weight).float() - 1
        if self._architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
            return weight[torch.arange(len(weight)).view(-1, config.head_dim // 2, 2).mT.flatten()]
        if name.endswith("_codebook") and not isinstance(weight, Tensor):
            return weight.dequantise(torch.bfloat16)  # the type that the selector's kernel reads
        return weight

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
        drafter = self._architecture == DRAFTER
        if not (block := _BLOCK.fullmatch(stored)):
            return _renamed(stored, _DRAFTER_NAMES if drafter else _TARGET_NAMES)
        layer = int(block[1])
        prefix = "layers" if drafter else "model.layers"
        if self._architecture == "qwen35" and layer >= self._config.depth:
            if name := _renamed(block[2], _MTP_NAMES):
                return name
            layer -= self._config.depth
            prefix = "mtp.layers"
        name = _renamed(block[2], _LAYER_NAMES)
        return f"{prefix}.{layer}.{name}" if name else None


def _renamed(name: str, table: dict[str, str]) -> str | None:
    stem, _, suffix = name.rpartition(".")
    return f"{table[stem]}.{suffix}" if stem in table and suffix in ("weight", "bias") else table.get(name)


def _unjoined(tensor: TensorInfo, config: RecurrentConfig | None) -> list[TensorInfo]:
    """The two matrices that a joined one holds, as if they were stored apart. Any other tensor comes back alone."""
    if config is None or len(tensor.shape) != 2:
        return [tensor]
    rows, inputs = tensor.shape
    joins = [
        ("attn_qkv_gate", "attn_qkv", "attn_gate", config.channels),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha", config.value_heads),
    ]
    for joined, first_name, second_name, first_rows in joins:
        if tensor.name.endswith(f".{joined}.weight") and first_rows < rows:
            first = replace(tensor, name=tensor.name.replace(joined, first_name), shape=(first_rows, inputs))
            second = replace(tensor, name=tensor.name.replace(joined, second_name), shape=(rows - first_rows, inputs))
            return [first, replace(second, offset=tensor.offset + stored_bytes(first))]
    return [tensor]


def _restore_gated_delta(name: str, weight: Weight, config: RecurrentConfig) -> Weight:
    # Where the file has each of our value heads, and each of their channels.
    heads = torch.arange(config.value_heads).view(-1, config.key_heads).T.flatten()
    values = (heads[:, None] * config.value_dim + torch.arange(config.value_dim)).flatten()
    queries_and_keys = config.channels - len(values)
    channels = torch.cat([torch.arange(queries_and_keys), queries_and_keys + values])
    match name:
        case "in_proj_qkv.weight":
            return weight[channels]
        case "conv1d.weight":
            return as_floats(weight)[channels, None]
        case "in_proj_z.weight":
            return weight[values]
        case "in_proj_a.weight" | "in_proj_b.weight" | "dt_bias":
            return weight[heads]
        case "A_log":  # in float64, so that the model's exp() gives back the stored value exactly
            return as_floats(weight)[heads].double().neg().log()
        case "out_proj.weight" if config.value_heads > config.key_heads:
            # A quantised block spans several heads, so its columns cannot move. The activations are permuted instead.
            return weight[:, values] if isinstance(weight, Tensor) else weight.permute_inputs(values)
    return weight
