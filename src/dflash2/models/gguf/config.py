"""A GGUF file's metadata, translated into the keys of a transformers config.json."""

from typing import Any

from dflash2.errors import UnsupportedError
from dflash2.speculation.drafter.config import ARCHITECTURES
from dflash2.util.fields import Fields, is_kind, quoted
from dflash2.weights.base import as_floats
from dflash2.weights.gguf.files import GgufFiles, read_tensor

DRAFTER = "dflash"
MUSE_GLIMMER = "muse-glimmer"
HYBRIDS = ("qwen35", "qwen35moe")
ROPE_DIVISORS = "rope_freqs.weight"
# From `general.architecture` to `model_type`. A drafter's layers are Qwen3's.
MODEL_TYPES = {
    "llama": "llama",
    "smollm3": "smollm3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    MUSE_GLIMMER: "muse_glimmer_text",
    DRAFTER: "qwen3",
}
_WITH_EXPERTS = ("qwen3moe", "qwen35moe")

# Sizes are used before the tensors are compared with them, so absurd ones must stop here.
_MAX_LAYERS = 1024
_MAX_HEADS = 4096  # and the size of one
_MAX_EXPERTS = 4096
_MAX_WIDTH = 1 << 20
_MAX_POSITIONS = 1 << 30

# Keys that change the maths in ways that we do not implement, each with the values that change nothing.
_FOREIGN_KEYS: dict[str, tuple[Any, ...]] = {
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
# The architectures that do implement one of them.
_IMPLEMENTED_FOR = {
    "attention.causal": (DRAFTER,),
    "attention.rope_pattern": ("smollm3",),
    "attention.sliding_window": (DRAFTER, MUSE_GLIMMER),
    "embedding_scale": (DRAFTER,),
    "expert_count": _WITH_EXPERTS,
    "final_logit_softcapping": (DRAFTER, MUSE_GLIMMER),
    "logit_scale": (DRAFTER, MUSE_GLIMMER),
}


def read_architecture(files: GgufFiles) -> str:
    """Refuses a file that is not one of our models."""
    metadata = files.metadata
    architecture = metadata.get("general.architecture", str)
    if architecture == "clip" or metadata.get("general.type", str, "model") != "model":
        kind = "mmproj" if architecture == "clip" else metadata.get("general.type", str)
        raise UnsupportedError(f"{files.path} is a GGUF file of type {quoted(kind)}. Name the model's own file.")
    if architecture not in MODEL_TYPES:
        raise UnsupportedError(
            f"{files.path} has the architecture {quoted(architecture)}, and GGUF files are read for "
            f"{', '.join(MODEL_TYPES)} only. Use the model's safetensors files, which run through transformers."
        )
    foreign = {
        key: values for key, values in _FOREIGN_KEYS.items() if architecture not in _IMPLEMENTED_FOR.get(key, ())
    }
    for key, value in metadata.values.items():
        harmless = foreign.get(key.removeprefix(f"{architecture}."))
        if (harmless is not None and value not in harmless) or key.startswith("prism.hadamard."):
            metadata.fail(key, "is not implemented for GGUF files", UnsupportedError)
    return architecture


def read_config(files: GgufFiles, architecture: str) -> Fields:
    keys = _Keys(files.metadata, architecture)
    hidden_size = keys.size("embedding_length", _MAX_WIDTH)
    heads = keys.size("attention.head_count", _MAX_HEADS)
    head_dim = keys.size("attention.key_length", _MAX_HEADS, hidden_size // heads)
    blocks = keys.size("block_count", _MAX_LAYERS)
    mtp_layers = keys.optional("nextn_predict_layers", int) or 0
    if not 0 <= mtp_layers < blocks:
        files.metadata.fail(f"{architecture}.nextn_predict_layers", f"must be from 0 to {blocks - 1}, not {mtp_layers}")
    embedding = files.tensors.get("token_embd.weight")
    config = {
        "model_type": MODEL_TYPES[architecture],
        "vocab_size": embedding.shape[0] if embedding else len(files.metadata.get("tokenizer.ggml.tokens", list)),
        "hidden_size": hidden_size,
        "num_hidden_layers": blocks - mtp_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", _MAX_HEADS, heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.size("context_length", _MAX_POSITIONS),
        "rms_norm_eps": keys.optional("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(files, keys, head_dim, sliding_only=architecture == MUSE_GLIMMER),
        "attention_bias": any(name.endswith((".attn_q.bias", ".attn_qkv.bias")) for name in files.tensors),
        "mlp_bias": any(name.endswith(".ffn_up.bias") for name in files.tensors),
        "tie_word_embeddings": "output.weight" not in files.tensors,
    }
    if architecture in _WITH_EXPERTS:
        config |= _experts(keys, shared=architecture in HYBRIDS)
    else:
        config["intermediate_size"] = keys.size("feed_forward_length", _MAX_WIDTH)
    if architecture in HYBRIDS:
        config |= _gated_delta(keys, blocks - mtp_layers)
    if architecture == "smollm3":
        config["no_rope_layers"] = keys.pattern("attention.rope_pattern", blocks, usual_period=4)
    if architecture == MUSE_GLIMMER:
        config |= _muse_glimmer(keys, blocks - mtp_layers)
    if architecture == DRAFTER:
        config |= _drafter(files, keys, blocks)
    return Fields(config, str(files.path))


class _Keys:
    """The metadata under `ARCHITECTURE.`"""

    def __init__(self, metadata: Fields, architecture: str) -> None:
        self._metadata = metadata
        self._prefix = f"{architecture}."

    def optional(self, key: str, kind: type) -> Any:
        return self._metadata.optional(self._prefix + key, kind)

    def size(self, key: str, limit: int, default: int | None = None) -> int:
        value = self._metadata.get(self._prefix + key, int, default)
        if not 1 <= value <= limit:
            self._metadata.fail(self._prefix + key, f"must be from 1 to {limit:,}, not {value:,}")
        return value

    def positive(self, key: str) -> float:
        return self._metadata.positive(self._prefix + key, float)

    def pattern(self, key: str, layers: int, usual_period: int) -> list[bool]:
        """A flag for each layer. A file has either that list, or a period: every such layer's flag is false."""
        stated = self._metadata.values.get(self._prefix + key)
        if not isinstance(stated, list):
            period = self.size(key, _MAX_LAYERS, usual_period)
            return [(layer + 1) % period > 0 for layer in range(layers)]
        if len(stated) != layers:
            self._metadata.fail(self._prefix + key, f"has {len(stated):,} entries for {layers} layers")
        return [bool(each) for each in stated]


def _rope(files: GgufFiles, keys: _Keys, head_dim: int, *, sliding_only: bool) -> dict[str, Any]:
    """If only the sliding layers have RoPE, a base that is stated for them comes first."""
    rotated = keys.size("rope.dimension_count", head_dim, head_dim)
    theta = keys.optional("rope.freq_base_swa", float) if sliding_only else None
    rope = {"rope_theta": theta or keys.optional("rope.freq_base", float), "partial_rotary_factor": rotated / head_dim}
    kind = keys.optional("rope.scaling.type", str)
    factor = keys.optional("rope.scaling.factor", float) or keys.optional("rope.scale_linear", float)
    if tensor := files.tensors.get(ROPE_DIVISORS):  # all that is left of Llama 3's scaling
        if tensor.shape != (rotated // 2,):
            files.metadata.fail(ROPE_DIVISORS, f"must have the shape [{rotated // 2}], not {list(tensor.shape)}")
        rope["frequency_divisors"] = as_floats(read_tensor(tensor)).tolist()
    if kind == "none" or (kind is None and factor is None):
        return rope
    if kind in ("linear", None):
        divisors = rope.get("frequency_divisors", [1] * (rotated // 2))
        return rope | {"frequency_divisors": [divisor * (factor or 1) for divisor in divisors]}
    return rope | {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": keys.optional("rope.scaling.original_context_length", int),
        "attention_factor": keys.optional("rope.scaling.yarn_attn_factor", float),
        "beta_fast": keys.optional("rope.scaling.yarn_beta_fast", float),
        "beta_slow": keys.optional("rope.scaling.yarn_beta_slow", float),
        "truncate": keys.optional("rope.scaling.yarn_truncate", bool),
    }


def _gated_delta(keys: _Keys, layers: int) -> dict[str, Any]:
    """llama.cpp keeps Gated DeltaNet's sizes under the keys that it has for Mamba."""
    key_heads = keys.size("ssm.group_count", _MAX_HEADS)
    value_heads = keys.size("ssm.time_step_rank", _MAX_HEADS)
    interval = keys.size("full_attention_interval", _MAX_LAYERS, 4)
    recurrent = keys.optional("attention.recurrent_layers", list) or [(i + 1) % interval for i in range(layers)]
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent[:layers]],
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.size("ssm.state_size", _MAX_WIDTH // key_heads),
        "linear_value_head_dim": keys.size("ssm.inner_size", _MAX_WIDTH) // value_heads,
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel", _MAX_HEADS),
    }


def _experts(keys: _Keys, *, shared: bool) -> dict[str, Any]:
    """The converter does not record `norm_topk_prob`. llama.cpp takes it as true, which it is in Qwen's models."""
    count = keys.size("expert_count", _MAX_EXPERTS)
    config = {
        "num_experts": count,
        "num_experts_per_tok": keys.size("expert_used_count", count),
        "moe_intermediate_size": keys.size("expert_feed_forward_length", _MAX_WIDTH),
        "norm_topk_prob": keys.optional("expert_weights_norm", bool) is not False,
    }
    if shared:
        config["shared_expert_intermediate_size"] = keys.size("expert_shared_feed_forward_length", _MAX_WIDTH)
    return config


def _muse_glimmer(keys: _Keys, layers: int) -> dict[str, Any]:
    """As in llama.cpp, the sliding layers alone have RoPE, and `post_norm_eps` keeps its default."""
    sliding = keys.pattern("attention.sliding_window_pattern", layers, usual_period=4)
    return {
        "sliding_window": keys.size("attention.sliding_window", _MAX_POSITIONS),
        "layer_types": _layer_types(sliding),
        "layer_rope_theta": [int(each) for each in sliding],
        "output_multiplier": keys.positive("logit_scale"),
        "final_logit_softcapping": keys.positive("final_logit_softcapping"),
    }


def _layer_types(sliding: list[Any]) -> list[str]:
    return ["sliding_attention" if each else "full_attention" for each in sliding]


def _drafter(files: GgufFiles, keys: _Keys, layers: int) -> dict[str, Any]:
    """In the authors' layout, but for `num_target_layers`, which the file does not have."""
    states = files.metadata.get(f"{DRAFTER}.target_layers", list)
    if not 1 <= len(states) <= _MAX_LAYERS or not all(is_kind(state, int) and state > 0 for state in states):
        files.metadata.fail(f"{DRAFTER}.target_layers", f"must list layers counted from 1, not {quoted(states)}")
    own = {
        "block_size": keys.optional("block_size", int),
        "mask_token_id": files.metadata.get("tokenizer.ggml.mask_token_id", int),
        "target_layer_ids": [state - 1 for state in states],
        "output_multiplier": keys.optional("logit_scale", float),
        "final_logit_softcapping": keys.optional("final_logit_softcapping", float),
        "input_embedding_scale": keys.optional("embedding_scale", float),
    }
    has_selector = "selector_hidden.weight" in files.tensors
    if has_selector:
        names = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
        own |= {name: keys.size(name, _MAX_HEADS) for name in names}
    config = {
        "architectures": [ARCHITECTURES["dflash2" if has_selector else "dflash"]],
        "dflash_config": {key: value for key, value in own.items() if value is not None},
        "is_causal": keys.optional("attention.causal", bool),
    }
    if window := keys.optional("attention.sliding_window", int):
        sliding = keys.optional("attention.sliding_window_pattern", list) or [True] * layers
        config |= {"use_sliding_window": True, "sliding_window": window, "layer_types": _layer_types(sliding)}
    return config
