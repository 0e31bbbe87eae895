"""The config of a drafter to be trained: sized for its target and device, and loadable by other engines."""

import math
from pathlib import Path
from typing import Any

from dflash2.config.training import ARCHITECTURES, DrafterSizes
from dflash2.errors import DFlash2Error, UnsupportedError
from dflash2.loader.drafter_files import DrafterFiles
from dflash2.loader.model import LoadedModel
from dflash2.models.family import LOGIT_KEYS
from dflash2.speculation.drafter.config import HEADS
from dflash2.util.fields import Fields


def default_config(loaded: LoadedModel, sizes: DrafterSizes, initial: DrafterFiles | None = None) -> dict[str, Any]:
    """The config.json to train. An `initial` drafter keeps its config, except that DFlash is upgraded to DFlash 2."""
    if initial:
        initial.require_trainable("trained further", "Leave out --init.")
    if initial and initial.config.head.outputs and initial.reduced_vocabulary:
        title = initial.config.head_type.title
        raise UnsupportedError(f"A {title} with a `draft_vocab_size` cannot be trained further. Leave out --init.")
    if initial and initial.config.architecture != "dflash":
        return dict(initial.fields.values)
    config = dict(initial.fields.values) if initial else _backbone(loaded, sizes)
    config.pop("auto_map", None)  # it would name the code of a DFlash drafter
    architecture = sizes.architecture or "dflash2"
    config |= {"architectures": [ARCHITECTURES[architecture]], "dflash_config": dict(config.get("dflash_config", {}))}
    hidden = config["hidden_size"]
    HEADS[architecture].add_settings(config, rank=min(hidden, 128 if hidden < 2048 else 256))
    return config


def default_heads(hidden: int) -> dict[str, int]:
    """Heads that are together about as wide as the model, and that divide over 2, 4 or 8 GPUs."""
    head_dim = 64 if hidden < 2048 else 128
    fitting = hidden // head_dim
    if fitting < 4:  # a toy model
        heads, kv_heads = max(1, min(fitting, 2)), 1
    else:
        heads = min(32, (fitting + 4) // 8 * 8)
        kv_heads = 4 if heads <= 16 else 8
    return {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}


def stored_heads(run: Path) -> dict[str, int]:
    """The attention heads that a run began with. No option sets them, and earlier releases had other defaults."""
    config = Fields.read(run / "config.json", required=False)
    keys = ("num_attention_heads", "num_key_value_heads", "head_dim")
    return {key: config.positive(key, int) for key in keys if key in config.values}


def _backbone(loaded: LoadedModel, sizes: DrafterSizes) -> dict[str, Any]:
    target = loaded.target
    head = loaded.target.embedding_and_head()[1]
    hidden = head.in_features
    on_cpu = target.device.type == "cpu"
    layers = sizes.layers or (2 if on_cpu else 3 if hidden < 2048 else 5)
    if not all(0 <= tap < target.layer_count for tap in sizes.taps or ()):
        raise DFlash2Error(f"--taps must list layers from 0 to {target.layer_count - 1}, which are this model's.")
    mask_token = loaded.tokenizer.unused_token(head.out_features) if sizes.mask_token is None else sizes.mask_token
    dflash = {
        "block_size": sizes.block_size or 8,
        "mask_token_id": mask_token,
        "target_layer_ids": sorted(sizes.taps or _default_taps(target.layer_count, 4 if on_cpu else 5)),
    }
    stated = loaded.files.config.text_model().values
    dflash |= {key: stated[key] for key in LOGIT_KEYS if key in stated}
    return {
        "model_type": "qwen3",
        "vocab_size": head.out_features,
        "hidden_size": hidden,
        "intermediate_size": sizes.mlp_size or 64 * math.ceil(hidden * (1.75 if on_cpu else 3.25) / 64),
        "num_hidden_layers": layers,
        **default_heads(hidden),
        "num_target_layers": target.layer_count,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100_000},
        "max_position_embeddings": target.context_length,
        # With a window no longer than the training samples, a long context has no distance that was not trained.
        "layer_types": ["sliding_attention"] * layers,
        "use_sliding_window": True,
        "sliding_window": sizes.window or (256 if on_cpu else 1024),
        "is_causal": False,
        "hidden_act": "silu",
        "attention_bias": False,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
        "dflash_config": dflash,
    }


def _default_taps(layers: int, count: int) -> set[int]:
    """Target layers from the second to the last but one, the last that all engines expose, denser toward the end."""
    first = min(1, layers - 1)
    last = max(0, layers - 2)
    return {round(first + (last - first) * (i / (count - 1)) ** 0.7) for i in range(count)}
