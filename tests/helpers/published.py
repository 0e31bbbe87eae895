"""The configs of published drafters and their targets, at their real sizes."""

from dflash2.loader.drafter_layouts import in_authors_layout
from dflash2.loader.published import PUBLISHED
from dflash2.models.families import family_of
from dflash2.speculation.drafter.config import DrafterConfig
from dflash2.util.fields import Fields

SLIDING = "sliding_attention"
FULL = "full_attention"
SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}


def stack(hidden, mlp, layer_types, theta, key_heads=8, **more):
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": len(layer_types),
        "layer_types": layer_types,
        "num_attention_heads": 32,
        "num_key_value_heads": key_heads,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_parameters": {"rope_type": "default", "rope_theta": theta},
    } | more


def native(layers, vocab, depth, block, mask, taps, **own):
    kind = "DFlash2DraftModel" if own else "DFlashDraftModel"
    own |= {"block_size": block, "mask_token_id": mask, "target_layer_ids": taps}
    sizes = {"vocab_size": vocab, "num_target_layers": depth, "use_sliding_window": "sliding_window" in layers}
    return layers | sizes | {"architectures": [kind], "model_type": "qwen3", "dflash_config": own}


BIDIRECTIONAL = {"sliding_window": 2048, "is_causal": False}
MUSE_TAPS = [1, 13, 25, 37, 49]
NATIVE = {
    "Qwen3.8-27B-DFlash2": (
        native(
            stack(5120, 17408, [SLIDING] * 5, 1e7, **BIDIRECTIONAL),
            248320,
            64,
            8,
            248070,
            [5, 19, 33, 47, 61],
            **SELECTOR,
        ),
        (81, 1_924_404_480),
    ),
    "Muse-Glimmer-30B-DFlash2": (
        native(stack(6656, 19968, [SLIDING] * 5, 5e5, **BIDIRECTIONAL), 202048, 52, 16, 201818, MUSE_TAPS, **SELECTOR),
        (81, 2_772_159_744),
    ),
    "Qwen3-4B-DFlash-b16": (
        native(stack(2560, 9728, [FULL] * 5, 1e6), 151936, 36, 16, 151669, [1, 9, 17, 25, 33]),
        None,
    ),
    "Qwen3.5-4B-DFlash": (
        native(
            stack(2560, 9216, [SLIDING] * 5 + [FULL], 1e7, sliding_window=4096),
            248320,
            32,
            16,
            248077,
            [*range(1, 30, 4)],
        ),
        None,
    ),
}
TARGETS = {
    "Qwen3-4B": stack(2560, 9728, [FULL] * 36, 1e6, model_type="qwen3", vocab_size=151936),
    "Qwen3.8-27B": stack(5120, 17408, (["linear_attention"] * 3 + [FULL]) * 16, 1e7, 4, vocab_size=248320)
    | {"model_type": "qwen3_5_text", "num_attention_heads": 24, "head_dim": 256, "linear_num_value_heads": 48},
}


def target(name, layers=None):
    kinds = TARGETS[name]["layer_types"][:layers]
    return family_of(Fields(TARGETS[name] | {"layer_types": kinds, "num_hidden_layers": len(kinds)}, name)).config()


def parse(config, target=None):
    return DrafterConfig.parse(in_authors_layout(Fields(config, "drafter"), Fields(target or {}, "target")))


DRAFTERS = {each.model: each.drafter for each in reversed(PUBLISHED)}
