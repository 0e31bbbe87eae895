"""Muse Glimmer: gated attention, norms on both sides of each sublayer, and capped logits."""

from dataclasses import replace
from typing import Any, ClassVar

from dflash2.models.family import LOGIT_KEYS, Family, Published
from dflash2.models.gguf.layout import MAX_POSITIONS, GgufLayout, layer_types
from dflash2.models.spec import AttentionSpec, LayerSpec, ModelConfig, NormSpec
from dflash2.util.fields import Fields, is_kind, quoted
from dflash2.weights.base import as_floats
from dflash2.weights.matrix import Weight


class MuseGlimmer(Family):
    model_type = "muse_glimmer"
    defaults: ClassVar = {
        "head_dim": 128,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5,
        "output_multiplier": 26**-0.5,
        "final_logit_softcapping": 20.0,
    }
    fixed: ClassVar = {"mlp_bias": False}
    multimodal = centred_norms = falls_back_on_unexpected_tensors = True
    activation_key = "hidden_activation"
    published = (
        Published("meta-models/Muse-Glimmer-30B", "z-lab/Muse-Glimmer-30B-DFlash2", 6656),
        Published("meta-models/Muse-Glimmer-30B", "meta-models/Muse-Glimmer-30B-assistant"),
    )
    vocab_sizes = (202_048,)
    drafter_model_type = "muse_glimmer_assistant"
    drafter_names: ClassVar = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}

    def config(self) -> ModelConfig:
        scale, cap = (self.fields.positive(key, float) for key in LOGIT_KEYS)
        return replace(super().config(), embedding_norm=NormSpec(self.eps, 1.0), logit_scale=scale, logit_cap=cap)

    def layers(self) -> list[LayerSpec]:
        """Sliding layers with RoPE. Every fourth layer, counted back from the last, has neither a window nor RoPE."""
        fields = self.fields
        depth = self.depth
        local = [index for index in range(depth) if (depth - 1 - index) % 4]
        mixers = self.windowed(fields.positive("sliding_window", int, 2048), usual=local)
        post_norm = NormSpec(fields.positive("post_norm_eps", float, 1e-8), "centred")
        # As in transformers, an entry only switches RoPE on or off. The base is `rope_theta`.
        thetas = fields.get("layer_rope_theta", list, [int(index in local) for index in range(depth)])
        if len(thetas) != depth or not all(is_kind(theta, float) for theta in thetas):
            fields.fail("layer_rope_theta", f"must hold a number for each of the {depth} layers, not {quoted(thetas)}")
        return [
            replace(self.layer(each if theta else replace(each, rope=None)), post_norm=post_norm)
            for each, theta in zip(mixers, thetas, strict=True)
        ]

    def attention(self) -> AttentionSpec:
        """The norms on queries and keys have no weights, except in a GGUF file."""
        norms = NormSpec(self.eps, self.fields.positive("qk_scale_factor", float, 3.87)), NormSpec(self.eps, 1.0)
        if self.fields.get("qk_norm_weights", bool, False):
            norms = (NormSpec(self.eps, "float32"),) * 2
        return replace(super().attention(), q_norm=norms[0], k_norm=norms[1], gate="sigmoid")

    @staticmethod
    def drafter_config(fields: Fields) -> dict[str, Any]:
        """With the defaults of transformers' MuseGlimmerAssistantConfig, where they differ from Qwen3's."""
        rope = fields.with_section("rope_scaling").with_section("rope_parameters")
        defaults = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "sliding_window": 2048, "is_causal": False}
        defaults["rope_theta"] = rope.get("rope_theta", float, 500_000.0)
        sliding = ["sliding_attention"] * fields.positive("num_hidden_layers", int)
        return {"layer_types": sliding, **defaults, **fields.values, "architectures": ["DFlashDraftModel"]}

    @staticmethod
    def gguf_drafter_defaults(target: Fields) -> dict[str, Any]:
        return {"is_causal": False} | {key: target.values.get(key) for key in LOGIT_KEYS}


class MuseGlimmerGguf(GgufLayout):
    """The converter adds 1 to each layer's four norms. It gives the QK norms weights, which hold `qk_scale_factor`."""

    architecture = "muse-glimmer"
    model_type = "muse_glimmer_text"
    implements = ("attention.sliding_window", "final_logit_softcapping", "logit_scale")
    interleaves_rope = True
    rope_base_keys = ("rope.freq_base_swa", "rope.freq_base")  # only the sliding layers have RoPE
    model_names: ClassVar = {"Muse Glimmer Hf": "meta-models/Muse-Glimmer-30B"}
    layer_names: ClassVar = GgufLayout.layer_names | {
        "attn_gate": "self_attn.gate_proj",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }

    def config(self) -> dict[str, Any]:
        sliding = self.pattern("attention.sliding_window_pattern", usual_period=4)
        return super().config() | {
            "sliding_window": self.size("attention.sliding_window", MAX_POSITIONS),
            "layer_types": layer_types(sliding, "sliding_attention"),
            "layer_rope_theta": [int(each) for each in sliding],
            "output_multiplier": self.positive("logit_scale"),
            "final_logit_softcapping": self.positive("final_logit_softcapping"),
            "qk_norm_weights": True,
        }

    def restore(self, name: str, weight: Weight, config: ModelConfig) -> Weight:
        if name.endswith("layernorm.weight"):
            return as_floats(weight).float() - 1
        return super().restore(name, weight, config)
