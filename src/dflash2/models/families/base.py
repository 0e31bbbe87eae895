"""The model families that our own decoder runs, by `model_type`, each as its differences from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from dflash2.errors import UnsupportedError
from dflash2.models.families import layers
from dflash2.util.fields import Fields

NormKind = Literal["layer", "head", "final"]  # around a sublayer; on queries and keys; after the last layer


@dataclass(frozen=True)
class Family:
    layer_specs: Callable[[Fields], list[layers.LayerSpec]]
    # As in transformers: what a config.json's missing keys mean, and the keys that it cannot change.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)
    multimodal: bool = False  # its keys may stand in a `text_config`, beside a vision tower's
    activation_key: str = "hidden_act"

    qkv_bias: bool = False  # whatever `attention_bias` says
    mlp_bias: bool = False  # whether it has that key
    qk_norm: Literal["learned", "weightless"] | None = None
    partial_rope: bool = False
    # The tensor with the sigmoid gates on attention's output. In `q_proj`, a head's gate rows follow its query rows.
    attention_gate: Literal["q_proj", "gate_proj"] | None = None
    centred_norms: tuple[NormKind, ...] = ()  # these multiply by 1 + weight
    normed_embedding: bool = False
    shared_expert: bool = False
    capped_logits: bool = False
    other_layouts: bool = False  # whether to try transformers when its tensors are not the ones that we expect


_QWEN3_5 = Family(
    layers.hybrid_layers,
    defaults={"head_dim": 256, "num_key_value_heads": 4},
    multimodal=True,
    qk_norm="learned",
    partial_rope=True,
    attention_gate="q_proj",
    centred_norms=("layer", "head", "final"),
)

FAMILIES = {
    "llama": Family(layers.llama_layers, mlp_bias=True),
    "smollm3": Family(
        layers.smollm3_layers, defaults={"num_key_value_heads": 4, "tie_word_embeddings": True}, mlp_bias=True
    ),
    "qwen2": Family(layers.qwen_layers, fixed={"attention_bias": False}, qkv_bias=True),
    "qwen3": Family(layers.qwen_layers, defaults={"head_dim": 128}, qk_norm="learned"),
    "qwen3_moe": Family(
        layers.qwen_moe_layers,
        defaults={"num_key_value_heads": 4, "num_experts": 128, "moe_intermediate_size": 768},
        qk_norm="learned",
        other_layouts=True,
    ),
    "qwen3_5": _QWEN3_5,  # also Qwen3.6 and Qwen3.8
    "qwen3_5_moe": replace(
        _QWEN3_5,
        layer_specs=layers.hybrid_moe_layers,
        defaults={"head_dim": 256, "num_key_value_heads": 2, "num_experts": 256, "moe_intermediate_size": 512},
        fixed={"norm_topk_prob": True},
        shared_expert=True,
        other_layouts=True,
    ),
    "muse_glimmer": Family(
        layers.muse_layers,
        defaults={"head_dim": 128, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "qk_scale_factor": 3.87}
        | {"output_multiplier": 26**-0.5, "final_logit_softcapping": 20.0},
        multimodal=True,
        activation_key="hidden_activation",
        qk_norm="weightless",
        attention_gate="gate_proj",
        centred_norms=("layer",),
        normed_embedding=True,
        capped_logits=True,
        other_layouts=True,
    ),
}


def family_of(fields: Fields) -> Family:
    """A language model that was saved without its vision tower has the suffix `_text`."""
    model_type = fields.get("model_type", str)
    family = FAMILIES.get(model_type.removesuffix("_text"))
    if not family or (model_type.endswith("_text") and not family.multimodal):
        fields.fail("model_type", f"is {model_type!r}, and not one of {', '.join(FAMILIES)}", UnsupportedError)
    return family
