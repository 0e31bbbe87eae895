"""Laguna: a softplus gate on attention, heads and RoPE by the kind of layer, and experts with sigmoid routing."""

from dataclasses import replace
from typing import Any, ClassVar

from dflash2.models.family import Family, Published
from dflash2.models.gguf.layout import MAX_CHANNELS, MAX_HEADS, GgufLayout, layer_types
from dflash2.models.spec import FULL, SLIDING, AttentionSpec, ExpertsSpec, LayerSpec, NormSpec


class Laguna(Family):
    model_type = "laguna"
    defaults: ClassVar = {
        "head_dim": 128,
        "num_key_value_heads": 8,
        "sliding_window": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "rope_parameters": {FULL: {"rope_theta": 5e5, "partial_rotary_factor": 0.5}, SLIDING: {"rope_theta": 1e4}},
    }
    fixed: ClassVar = {"mlp_bias": False}
    partial_rope = 1
    falls_back_on_unexpected_tensors = True
    renames = (
        (r"self_attn\.gate_proj", "self_attn.g_proj"),
        (r"shared_expert\.", "shared_experts."),
        ("choice_bias", "gate.e_score_correction_bias"),
        ("choice_bias", "experts.e_score_correction_bias"),
    )
    published = (
        Published("poolside/Laguna-S-2.1", "poolside/Laguna-S-2.1-DFlash"),
        Published("poolside/Laguna-XS-2.1", "poolside/Laguna-XS-2.1-DFlash"),
    )

    def layers(self) -> list[LayerSpec]:
        self.require(moe_apply_router_weight_on_input=[False], gating=[True, "per-head", "per-element"])
        heads = self.per_layer(
            "num_attention_heads_per_layer", [self.fields.values.get("num_attention_heads")] * self.depth
        )
        mixers = map(self._mixer, heads, self.layers_of_type(SLIDING, ()))
        kinds = self.per_layer("mlp_layer_types", ["dense"] + ["sparse"] * (self.depth - 1))
        return [
            self.layer(mixer, self._experts() if kind == "sparse" else None)
            for mixer, kind in zip(mixers, kinds, strict=True)
        ]

    def _mixer(self, heads: int, sliding: bool) -> AttentionSpec:
        fields = self.fields
        rope = fields.section("rope_parameters").get(SLIDING if sliding else FULL, dict)
        own = {"num_attention_heads": heads, "rope_parameters": rope}
        return replace(
            self.variant(own | dict.fromkeys(("rope_theta", "rope_scaling", "partial_rotary_factor"))).attention(),
            window=fields.positive("sliding_window", int) if sliding else None,
            q_norm=NormSpec(self.eps),
            k_norm=NormSpec(self.eps),
            gate="softplus",
            gate_per_head=fields.values.get("gating") != "per-element",
        )

    def _experts(self) -> ExpertsSpec:
        return ExpertsSpec(
            self.mlp("moe_intermediate_size"),
            *self.expert_counts("num_experts"),
            normalise=True,
            sigmoid=True,
            scale=self.fields.positive("moe_routed_scaling_factor", float, 1),
            logit_cap=max(0, self.fields.get("moe_router_logit_softcapping", float, 0)),
            shared=self.mlp("shared_expert_intermediate_size"),
        )


class LagunaGguf(GgufLayout):
    architecture = model_type = "laguna"
    implements = ("attention.sliding_window", "expert_count", "expert_gating_func", "expert_weights_scale")
    layer_names: ClassVar = GgufLayout.layer_names | {"attn_gate": "self_attn.gate_proj"}

    def config(self) -> dict[str, Any]:
        config = super().config()
        heads = self.sizes("attention.head_count", MAX_HEADS)
        window = self.optional("attention.sliding_window", int)
        sliding = self.pattern("attention.sliding_window_pattern", 4, first=True) if window else [False] * self.depth
        full = config["rope_parameters"]
        rotated = self.size("rope.dimension_count_swa", MAX_HEADS, config["head_dim"]) / config["head_dim"]
        local = self.plain_rope("rope.freq_base_swa", full["rope_theta"]) | {"partial_rotary_factor": rotated}
        dense = self.optional("leading_dense_block_count", int) or 0
        gate = self.files.tensors.get("blk.0.attn_gate.weight")
        return config | {
            "num_attention_heads_per_layer": heads,
            "gating": "per-element" if gate and gate.shape[0] > heads[0] else "per-head",
            "sliding_window": window,
            "layer_types": layer_types(sliding, SLIDING),
            "rope_parameters": {FULL: full, SLIDING: local},
            "intermediate_size": self.size("feed_forward_length", MAX_CHANNELS),
            "mlp_layer_types": ["dense" if index < dense else "sparse" for index in range(self.depth)],
            "shared_expert_intermediate_size": self.size(
                "expert_shared_feed_forward_length", MAX_CHANNELS, config["moe_intermediate_size"]
            ),
            "moe_routed_scaling_factor": self.optional("expert_weights_scale", float) or 1,
        }
