"""How llama.cpp's converter writes a model. The base class has what most architectures share."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch

from dflash2.errors import UnsupportedError
from dflash2.models.spec import AttentionSpec, ExpertsSpec, LayerSpec, ModelConfig
from dflash2.util.fields import is_kind
from dflash2.weights.base import as_floats
from dflash2.weights.gguf.files import GgufFiles, read_tensor
from dflash2.weights.matrix import Weight

ROPE_DIVISORS = "rope_freqs.weight"
GATE_UP = "ffn_gate_up_exps"

# Sizes are used before the tensors are compared with them, so absurd ones must stop here.
MAX_LAYERS = 1024
MAX_HEADS = 4096  # and the size of one
MAX_EXPERTS = 4096
MAX_CHANNELS = 1 << 20
MAX_POSITIONS = 1 << 30

# Keys that change the maths in ways that we do not implement, each with the values that change nothing.
_UNSUPPORTED_KEYS: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.rope_pattern": (),
    "attention.scale": (0,),
    "attention.sliding_window": (0,),
    "attention.value_scale": (1,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "expert_count": (0,),
    "expert_gating_func": (0, 1),  # softmax
    "expert_group_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1, -1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "sample_from_anchor": (False,),
}
_QUERIES_AND_KEYS = re.compile(r"\.[qk]_(proj|norm)\.")


class GgufLayout:
    """Translates one file's metadata into a config.json, and undoes the converter's changes to its tensors."""

    architecture: ClassVar[str]  # `general.architecture`
    model_type: ClassVar[str]
    implements: ClassVar[Collection[str]] = ()  # of the `_UNSUPPORTED_KEYS`
    always_sparse = True  # if it implements experts: whether every file has them
    interleaves_rope = False  # in each query and key head, the converter interleaves the two halves that RoPE pairs
    rope_base_keys: ClassVar[Sequence[str]] = ("rope.freq_base",)  # the first that is stated counts
    model_names: ClassVar[Mapping[str, str]] = {}  # for a `general.name` that is only the folder it was converted from

    # From the file's tensor names to those of transformers. One that is not listed whole is looked up without its
    # `.weight` or `.bias`.
    names: ClassVar[dict[str, str]] = {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
    }
    layer_prefix = "model.layers"
    layer_names: ClassVar[dict[str, str]] = {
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
        "ffn_gate_inp": "mlp.gate",
        "ffn_gate_exps": "mlp.experts.gate_proj",
        "ffn_up_exps": "mlp.experts.up_proj",
        "ffn_down_exps": "mlp.experts.down_proj",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
        "ffn_up_shexp": "mlp.shared_expert.up_proj",
        "ffn_down_shexp": "mlp.shared_expert.down_proj",
        "exp_probs_b.bias": "mlp.choice_bias",
        "attn_sinks.weight": "self_attn.sinks",
    }
    mtp_names: ClassVar[dict[str, str]] = {}  # of an MTP head, which is stored as a layer after the model's last

    def __init__(self, files: GgufFiles) -> None:
        self.files = files
        self._metadata = metadata = files.metadata
        self._prefix = f"{self.architecture}."
        for key, value in metadata.values.items():
            own = key.removeprefix(self._prefix)
            foreign = own in _UNSUPPORTED_KEYS and own not in self.implements and value not in _UNSUPPORTED_KEYS[own]
            if foreign or key.startswith("prism.hadamard."):
                metadata.fail(key, "is not implemented for GGUF files", UnsupportedError)
        self.stored_depth = stored = self.size("block_count", MAX_LAYERS)
        mtp_layers = self.optional("nextn_predict_layers", int) or 0
        if not 0 <= mtp_layers < stored:
            metadata.fail(f"{self._prefix}nextn_predict_layers", f"must be from 0 to {stored - 1}, not {mtp_layers}")
        self.depth = stored - mtp_layers

    def config(self) -> dict[str, Any]:
        """With the keys of a transformers config.json."""
        tensors = self.files.tensors
        hidden_size = self.size("embedding_length", MAX_CHANNELS)
        heads = self.size("attention.head_count", MAX_HEADS)
        head_dim = self.size("attention.key_length", MAX_HEADS, hidden_size // heads)
        embedding = tensors.get("token_embd.weight")
        return {
            "model_type": self.model_type,
            "vocab_size": embedding.shape[0] if embedding else len(self._metadata.get("tokenizer.ggml.tokens", list)),
            "hidden_size": hidden_size,
            "num_hidden_layers": self.depth,
            "num_attention_heads": heads,
            "num_key_value_heads": self.size("attention.head_count_kv", MAX_HEADS, heads),
            "head_dim": head_dim,
            "max_position_embeddings": self.size("context_length", MAX_POSITIONS),
            "rms_norm_eps": self.optional("attention.layer_norm_rms_epsilon", float),
            "rope_parameters": self._rope(head_dim),
            "attention_bias": any(name.endswith((".attn_q.bias", ".attn_qkv.bias")) for name in tensors),
            "mlp_bias": any(name.endswith(".ffn_up.bias") for name in tensors),
            "tie_word_embeddings": "output.weight" not in tensors,
        } | self._feed_forward()

    def joined_rows(self, name: str, layer: LayerSpec) -> dict[str, int]:
        """If the converter joined several tensors into `name`: their names, in order, with the rows of each."""
        if name == "attn_qkv" and isinstance(mixer := layer.mixer, AttentionSpec):  # with --fuse-qkv
            keys = mixer.num_kv_heads * mixer.head_dim
            return {"attn_q": mixer.num_heads * mixer.head_dim, "attn_k": keys, "attn_v": keys}
        if name == GATE_UP and isinstance(experts := layer.side_experts or layer.feed_forward, ExpertsSpec):
            return dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), experts.count * experts.expert.size)
        return {}

    def restore(self, name: str, weight: Weight, config: ModelConfig) -> Weight:
        """The tensor that transformers calls `name`, with the values and the row order that it has there."""
        if self.interleaves_rope and _QUERIES_AND_KEYS.search(name):
            pairs = config.attention_layers[0].head_dim // 2
            return weight[torch.arange(len(weight)).view(-1, pairs, 2).mT.flatten()]
        return weight

    def optional(self, key: str, kind: type) -> Any:
        """Here and below, a `key` is one under `ARCHITECTURE.`"""
        return self._metadata.optional(self._prefix + key, kind)

    def size(self, key: str, limit: int, default: int | None = None) -> int:
        """Of a list with a size for each layer, it is the largest."""
        listed = isinstance(self._metadata.values.get(self._prefix + key), list)
        value = max(self.sizes(key, limit)) if listed else self._metadata.get(self._prefix + key, int, default)
        if not 1 <= value <= limit:
            self._metadata.fail(self._prefix + key, f"must be from 1 to {limit:,}, not {value:,}")
        return value

    def sizes(self, key: str, limit: int) -> list[int]:
        """One for each layer, which is 0 for a layer that lacks the part."""
        stated = self._metadata.values.get(self._prefix + key)
        if not isinstance(stated, list):
            return [self.size(key, limit)] * self.depth
        if len(stated) < self.depth or not all(is_kind(each, int) and 0 <= each <= limit for each in stated):
            self._metadata.fail(self._prefix + key, f"must give each of {self.depth} layers a size up to {limit:,}")
        return stated[: self.depth]

    def positive(self, key: str) -> float:
        return self._metadata.positive(self._prefix + key, float)

    def pattern(self, key: str, usual_period: int, *, first: bool = False) -> list[bool]:
        """A flag for each layer. A file has that list, or a period, whose last or `first` layer's flag is false."""
        stated = self._metadata.values.get(self._prefix + key)
        if not isinstance(stated, list):
            period = self.size(key, MAX_LAYERS, usual_period)
            return [(layer + (not first)) % period > 0 for layer in range(self.depth)]
        if len(stated) != self.depth:
            self._metadata.fail(self._prefix + key, f"has {len(stated):,} entries for {self.depth} layers")
        return [bool(each) for each in stated]

    def plain_rope(self, base_key: str, usual: float) -> dict[str, Any]:
        """For sliding layers, to which no scaling applies."""
        return {"rope_type": "default", "rope_theta": self.optional(base_key, float) or usual}

    def _feed_forward(self) -> dict[str, Any]:
        """The converter does not record `norm_topk_prob`. llama.cpp takes it as true, which it is in Qwen's models."""
        if "expert_count" not in self.implements or not (self.always_sparse or self.optional("expert_count", int)):
            return {"intermediate_size": self.size("feed_forward_length", MAX_CHANNELS)}
        count = self.size("expert_count", MAX_EXPERTS)
        return {
            "num_experts": count,
            "num_experts_per_tok": self.size("expert_used_count", count),
            "moe_intermediate_size": self.size("expert_feed_forward_length", MAX_CHANNELS),
            "norm_topk_prob": self.optional("expert_weights_norm", bool) is not False,
        }

    def _rope(self, head_dim: int) -> dict[str, Any]:
        rotated = self.size("rope.dimension_count", head_dim, head_dim)
        theta = next(filter(None, (self.optional(key, float) for key in self.rope_base_keys)), None)
        rope: dict[str, Any] = {"rope_theta": theta, "partial_rotary_factor": rotated / head_dim}
        kind = self.optional("rope.scaling.type", str)
        factor = self.optional("rope.scaling.factor", float) or self.optional("rope.scale_linear", float)
        if tensor := self.files.tensors.get(ROPE_DIVISORS):  # all that is left of Llama 3's scaling
            if tensor.shape != (rotated // 2,):
                self.files.metadata.fail(
                    ROPE_DIVISORS, f"must have the shape [{rotated // 2}], not {list(tensor.shape)}"
                )
            rope["frequency_divisors"] = as_floats(read_tensor(tensor)).tolist()
        if kind == "none" or (kind is None and factor is None):
            return rope
        if kind in ("linear", None):
            divisors = rope.get("frequency_divisors", [1] * (rotated // 2))
            return rope | {"frequency_divisors": [divisor * (factor or 1) for divisor in divisors]}
        return rope | {
            "rope_type": kind,
            "factor": factor,
            "original_max_position_embeddings": self.optional("rope.scaling.original_context_length", int),
            "attention_factor": self.optional("rope.scaling.yarn_attn_factor", float),
            "beta_fast": self.optional("rope.scaling.yarn_beta_fast", float),
            "beta_slow": self.optional("rope.scaling.yarn_beta_slow", float),
            "truncate": self.optional("rope.scaling.yarn_truncate", bool),
        }


def layer_types(flags: Iterable[object], kind: str) -> list[str]:
    return [kind if flag else "full_attention" for flag in flags]
