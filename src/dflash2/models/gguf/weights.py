"""A GGUF file's tensors with the changes of llama.cpp's converter undone.

The converter renames every tensor. Besides that:

- With `--fuse-qkv`, it joins the query, key and value projections.
- Llama: within each query and key head, it interleaves the rows of the two halves that RoPE pairs.
- Muse Glimmer: it does the same, adds 1 to each layer's four norms, and gives the weightless QK norms weights, of
  which those for the queries hold `qk_scale_factor`.
- Experts: each projection is one tensor of [experts, outputs, inputs], which we give as a matrix of all their rows.
  `--fuse-gate-up-exps` joins the gate and up projections, with each expert's gate rows before its up rows.
- Qwen3.5: it adds 1 to the norms, stores -exp(A_log), and drops the convolution's middle axis. It may join
  `in_proj_qkv` with `in_proj_z`, and `in_proj_b` with `in_proj_a`. With K key heads and r value heads to each, it
  moves value head k * r + j to j * K + k. The MTP head becomes one more block.
"""

import hashlib
import math
import re
from collections.abc import Collection, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from dflash2.errors import UnsupportedError
from dflash2.models.gguf.config import DRAFTER, HYBRIDS, MUSE_GLIMMER, ROPE_DIVISORS
from dflash2.models.spec import ExpertsConfig, ModelConfig, RecurrentConfig
from dflash2.weights.base import StoredWeights, as_floats, first_few
from dflash2.weights.gguf.files import GgufFiles, read_tensor, stored_bytes
from dflash2.weights.gguf.header import TensorInfo, damaged
from dflash2.weights.gguf.types import TYPES, FloatType
from dflash2.weights.matrix import Weight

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
    # Experts
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.gate_proj",
    "ffn_up_exps": "mlp.experts.up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_MUSE_LAYER_NAMES = _LAYER_NAMES | {
    "attn_gate": "self_attn.gate_proj",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GATE_UP = "ffn_gate_up_exps"
_QUERIES_AND_KEYS = re.compile(r"\.[qk]_(proj|norm)\.")


class GgufWeights(StoredWeights):
    def __init__(self, files: GgufFiles, architecture: str, config: ModelConfig) -> None:
        self._path = files.path
        self._architecture = architecture
        self._config = config
        self._tensors: dict[str, TensorInfo] = {}
        self._gate_up: dict[str, TensorInfo] = {}  # for each half of the experts' joined tensor, the whole of it
        unknown = []
        for stored in (_as_matrix(each, config.experts) for each in files.tensors.values()):
            for tensor in _unjoined(stored, config):
                if name := self._our_name(tensor.name):
                    if _GATE_UP in stored.name:
                        self._gate_up[name] = stored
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
        config = self._config
        if config.experts and (joined := self._gate_up.get(name)):
            rows = torch.arange(joined.shape[0]).view(config.experts.count, 2, -1)
            return read_tensor(joined)[rows[:, int(".up_proj." in name)].flatten()]
        weight = read_tensor(self._tensors[name])
        if config.recurrent and ".linear_attn." in name:
            return _restore_gated_delta(name.partition(".linear_attn.")[2], weight, config.recurrent)
        if self._is_centred_norm(name):
            return as_floats(weight).float() - 1
        if self._architecture in ("llama", "smollm3", MUSE_GLIMMER) and _QUERIES_AND_KEYS.search(name):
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

    def _is_centred_norm(self, name: str) -> bool:
        """Whether the converter added 1 to it."""
        if self._architecture == MUSE_GLIMMER:
            return name.endswith("layernorm.weight")
        return self._architecture in HYBRIDS and "norm" in name

    def _our_name(self, stored: str) -> str | None:
        drafter = self._architecture == DRAFTER
        if not (block := _BLOCK.fullmatch(stored)):
            return _renamed(stored, _DRAFTER_NAMES if drafter else _TARGET_NAMES)
        layer = int(block[1])
        prefix = "layers" if drafter else "model.layers"
        if self._architecture in HYBRIDS and layer >= self._config.depth:
            if name := _renamed(block[2], _MTP_NAMES):
                return name
            layer -= self._config.depth
            prefix = "mtp.layers"
        name = _renamed(block[2], _MUSE_LAYER_NAMES if self._architecture == MUSE_GLIMMER else _LAYER_NAMES)
        return f"{prefix}.{layer}.{name}" if name else None


def _renamed(name: str, table: dict[str, str]) -> str | None:
    stem, _, suffix = name.rpartition(".")
    return f"{table[stem]}.{suffix}" if stem in table and suffix in ("weight", "bias") else table.get(name)


def _as_matrix(tensor: TensorInfo, experts: ExpertsConfig | None) -> TensorInfo:
    """The experts' tensors, and the shared expert's gate, which may be a vector. Any other comes back as it is."""
    stacked = experts and tensor.name.endswith("_exps.weight") and tensor.shape[0] == experts.count
    if stacked or tensor.name.endswith(".ffn_gate_inp_shexp.weight"):
        return replace(tensor, shape=(math.prod(tensor.shape[:-1]), tensor.shape[-1]))
    return tensor


def _unjoined(tensor: TensorInfo, config: ModelConfig) -> list[TensorInfo]:
    """The tensors that a joined one holds, as if they were stored apart. Any other tensor comes back alone.

    The experts' rows alternate, so for them only the shapes and sizes hold, and `read` picks the rows.
    """
    if not (block := _BLOCK.fullmatch(tensor.name)):
        return [tensor]
    joined, _, suffix = block[2].rpartition(".")
    rows = _joined_rows(joined, int(block[1]), config)
    splits = len(tensor.shape) == 2 or isinstance(TYPES[tensor.type_id], FloatType)
    if not rows or not splits or sum(rows.values()) != tensor.shape[0]:
        return [tensor]
    parts = []
    offset = tensor.offset
    for name, count in rows.items():
        parts.append(
            replace(tensor, name=f"blk.{block[1]}.{name}.{suffix}", shape=(count, *tensor.shape[1:]), offset=offset)
        )
        offset += stored_bytes(parts[-1])
    return parts


def _joined_rows(name: str, layer: int, config: ModelConfig) -> dict[str, int]:
    """The parts of a joined tensor, in order, with the rows of each."""
    recurrent = config.recurrent if config.recurrent and layer in config.recurrent.layers else None
    if name == "attn_qkv_gate" and recurrent:
        return {"attn_qkv": recurrent.channels, "attn_gate": recurrent.value_heads * recurrent.value_dim}
    if name == "ssm_beta_alpha" and recurrent:
        return dict.fromkeys(("ssm_beta", "ssm_alpha"), recurrent.value_heads)
    if name == "attn_qkv" and not recurrent:
        queries = config.num_heads * config.head_dim * (2 if config.attention_gate == "q_proj" else 1)
        return {"attn_q": queries} | dict.fromkeys(("attn_k", "attn_v"), config.num_kv_heads * config.head_dim)
    if name == _GATE_UP and (experts := config.experts):
        return dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), experts.count * experts.intermediate_size)
    return {}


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
