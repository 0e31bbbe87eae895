"""The config of a drafter to be trained: sized for its target and device, and loadable by other engines."""

import math
from typing import Any

from dflash2.config.drafter import ARCHITECTURES
from dflash2.config.layouts import LOGIT_KEYS
from dflash2.config.training import DrafterSizes
from dflash2.errors import UnsupportedError
from dflash2.loader.model import LoadedModel


def default_config(loaded: LoadedModel, shape: DrafterSizes) -> dict[str, Any]:
    """A new drafter's config.json; with one to continue from, that one's, a DFlash upgraded to DFlash 2."""
    head = loaded.target.embedding_and_head()[1]
    hidden = head.in_features
    if loaded.drafter and loaded.drafter.files.config.markov and loaded.drafter.files.reduced_vocabulary:
        raise UnsupportedError("A DSpark with a `draft_vocab_size` cannot be trained further. Leave out --init.")
    if loaded.drafter and (loaded.drafter.model.candidate_selector or loaded.drafter.model.markov_head):
        return dict(loaded.drafter.files.fields.values)
    config = dict(loaded.drafter.files.fields.values) if loaded.drafter else _backbone(loaded, shape)
    config.pop("auto_map", None)  # it would name the code of a DFlash drafter
    kind, own = shape.architecture or "dflash2", dict(config.get("dflash_config", {}))
    rank = min(hidden, 128 if hidden < 2048 else 256)
    if kind == "dflash2":
        own |= {"conv_kernel_size": 2, "conv_group_size": math.gcd(hidden, 16)}
        own |= {"selector_rank": rank, "selector_top_k": min(head.out_features, 16)}
    elif kind == "dspark":
        # Its anchor's row drafts too, so a block is one shorter. Engines look for its keys in different places.
        markov = {"markov_rank": rank, "markov_head_type": "vanilla", "enable_confidence_head": False}
        own |= markov | {"projector_type": "dspark", "block_size": own["block_size"] - 1}
        config |= markov
    return config | {"architectures": [ARCHITECTURES[kind]], "dflash_config": own}


def _backbone(loaded: LoadedModel, shape: DrafterSizes) -> dict[str, Any]:
    target, head = loaded.target, loaded.target.embedding_and_head()[1]
    hidden, small = head.in_features, target.device.type == "cpu"
    layers = shape.layers or (2 if small else 3 if hidden < 2048 else 5)
    head_dim = 64 if hidden < 2048 else 128
    heads = max(1, min(32, hidden // head_dim))
    own = {
        "block_size": shape.block_size or 8,
        "mask_token_id": loaded.tokenizer.idle_token(head.out_features)
        if shape.mask_token is None
        else shape.mask_token,
        "target_layer_ids": sorted(shape.taps or _taps(target.layer_count, 4 if small else 5)),
    }
    stated = loaded.config.text_model().values
    own |= {key: stated[key] for key in LOGIT_KEYS if key in stated}
    return {
        "model_type": "qwen3",
        "vocab_size": head.out_features,
        "hidden_size": hidden,
        "intermediate_size": shape.mlp_size or 64 * math.ceil(hidden * (1.75 if small else 3.25) / 64),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(n for n in range(1, max(1, heads // 3) + 1) if heads % n == 0),
        "head_dim": head_dim,
        "num_target_layers": target.layer_count,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100_000},
        "max_position_embeddings": target.context_length,
        # A window no longer than the samples: then a long context shows the drafter nothing new.
        "layer_types": ["sliding_attention"] * layers,
        "use_sliding_window": True,
        "sliding_window": shape.window or (256 if small else 1024),
        "is_causal": False,
        "hidden_act": "silu",
        "attention_bias": False,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
        "dflash_config": own,
    }


def _taps(layers: int, count: int) -> set[int]:
    """From the second layer to the last but one, which is the last that all engines expose; denser when deep."""
    first, last = min(1, layers - 1), max(0, layers - 2)
    return {round(first + (last - first) * (i / (count - 1)) ** 0.7) for i in range(count)}
