"""Write a drafter as a GGUF file for llama.cpp: as wide as its target, and quantised."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from dflash2.loader.checkpoint import Checkpoint, GgufCheckpoint
from dflash2.loader.drafter_gguf import DrafterGguf
from dflash2.models.rotary import YarnScaling
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.train.export.padding import widened

_ROWS_AT_ONCE = 4096
_TABLES = {"token_embd": "embed_tokens", "output": "lm_head"}  # of a drafter that was carried over


def write_gguf(path: Path, config: DrafterConfig, tensors: Mapping[str, Tensor], target: Checkpoint) -> None:
    """`tensors` are in the authors' layout."""
    wide = widened(config, tensors)
    writer = gguf.GGUFWriter(path, DrafterGguf.architecture)
    settings = _settings(config, wide.settings, target)
    metadata = {f"{DrafterGguf.architecture}.{key}": value for key, value in settings.items()}
    metadata |= _vocabulary(target, config.backbone.vocab_size) | {"tokenizer.ggml.mask_token_id": config.mask_token}
    metadata |= {"general.file_type": int(gguf.LlamaFileType.MOSTLY_Q8_0), "general.quantization_version": 2}
    adders: dict[type, Any] = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in metadata.items():
        if value is not None:
            adders[type(value)](key, value)
    for name, tensor in wide.tensors.items():
        kind = _type(name, tensor)
        parts = tensor.split(_ROWS_AT_ONCE)
        stored = np.concatenate([gguf.quantize(part.float().numpy(), kind) for part in parts])
        writer.add_tensor(_stored_name(name), stored, raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _type(name: str, tensor: Tensor) -> Type:
    """With quantised weights llama.cpp rounds the activations too, which the outliers in `fc`'s input do not bear."""
    if tensor.ndim != 2:
        return Type.F32
    if name == "fc.weight" or tensor.shape[1] % 32:
        return Type.BF16  # float16 could overflow
    return Type.Q4_0 if name == "lm_head.weight" else Type.Q8_0  # the LM head is most of a draft's time


def _stored_name(name: str) -> str:
    prefix = ""
    names = DrafterGguf.names | _TABLES
    if name.startswith("layers."):
        _, index, name = name.split(".", 2)
        prefix, names = f"blk.{index}.", DrafterGguf.layer_names
    stored = {ours: theirs for theirs, ours in names.items()}
    return prefix + (stored.get(name) or f"{stored[name.removesuffix('.weight')]}.weight")


def _settings(config: DrafterConfig, wide: Mapping[str, Any], target: Checkpoint) -> dict[str, Any]:
    attention = config.attention
    layers = config.backbone.attention_layers
    (rope,) = config.backbone.ropes
    settings = {
        "block_count": len(layers),
        "context_length": config.backbone.max_positions,
        "embedding_length": wide["hidden_size"],
        "feed_forward_length": config.mlp_size,
        "attention.head_count": attention.num_heads,
        "attention.head_count_kv": attention.num_kv_heads,
        "attention.key_length": attention.head_dim,
        "attention.value_length": attention.head_dim,
        "attention.layer_norm_rms_epsilon": wide["rms_norm_eps"],
        "attention.causal": attention.causal,
        "rope.freq_base": float(rope.theta),
        "block_size": config.block_size,
        "target_layers": [tap + 1 for tap in sorted(config.taps)],
        "logit_scale": float(config.head.logit_scale) if config.head.logit_scale != 1 else None,
        "final_logit_softcapping": config.head.logit_cap and float(config.head.logit_cap),
        "embedding_scale": float(config.embedding_scale) if config.embedding_scale != 1 else None,
    }
    if window := max(layer.window or 0 for layer in layers):
        pattern = [bool(layer.window) for layer in layers]
        settings |= {"attention.sliding_window": window, "attention.sliding_window_pattern": pattern}
    if isinstance(yarn := rope.scaling, YarnScaling):
        settings |= {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": float(yarn.factor),
            "rope.scaling.original_context_length": yarn.original_positions,
            "rope.scaling.yarn_beta_fast": float(yarn.beta_fast),
            "rope.scaling.yarn_beta_slow": float(yarn.beta_slow),
        }
    if convolution := config.convolution:
        settings |= {"conv_kernel_size": convolution.kernel_size, "conv_group_size": convolution.group_size}
        settings |= {"selector_rank": config.head.rank, "selector_top_k": config.head.candidates}
    if _has_multimodal_rope(target):  # its positions then have several axes, of which the drafter reads the first
        settings["rope.dimension_sections"] = [attention.head_dim // 2, 0, 0, 0]
    return settings


def _has_multimodal_rope(target: Checkpoint) -> bool:
    if isinstance(target, GgufCheckpoint):
        return any(key.endswith(".rope.dimension_sections") for key in target.metadata.values)
    text = target.config.text_model()
    return any("mrope_section" in text.section(key).values for key in ("rope_parameters", "rope_scaling"))


def _vocabulary(target: Checkpoint, size: int) -> dict[str, Any]:
    """The target's. llama.cpp needs one in every file, though a drafter is given token ids and never splits text."""
    if isinstance(target, GgufCheckpoint):
        stated = target.metadata.values.items()
        return {key: value for key, value in stated if key.startswith("tokenizer.ggml.") and value not in (-1, [])}
    tokenizer = target.tokenizer()
    texts = [tokenizer.backend.id_to_token(token) for token in range(size)]
    kinds = dict.fromkeys(tokenizer.added_tokens.values(), gguf.TokenType.USER_DEFINED)
    kinds |= dict.fromkeys(tokenizer.special_tokens, gguf.TokenType.CONTROL)
    model = json.loads(tokenizer.to_json())["model"]
    merges = [] if model.get("byte_fallback") else [" ".join(pair) for pair in model.get("merges", [])]
    vocabulary = {
        "model": "gpt2" if merges else "llama",
        "pre": "default",
        "tokens": [text or f"[PAD{token}]" for token, text in enumerate(texts)],
        "token_type": [
            int(kinds.get(token, gguf.TokenType.NORMAL if text else gguf.TokenType.UNUSED))
            for token, text in enumerate(texts)
        ],
        "merges": merges or None,
        "bos_token_id": tokenizer.backend.token_to_id(tokenizer.named_tokens.get("bos_token", "")),
        "eos_token_id": tokenizer.end_token,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
