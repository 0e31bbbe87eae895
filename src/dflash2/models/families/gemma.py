"""Gemma 3 and Gemma 4: scaled embeddings, GELU, norms on both sides of each sublayer, and mostly sliding layers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from dflash2.errors import UnsupportedError
from dflash2.models.family import Family, Published
from dflash2.models.gguf.layout import MAX_CHANNELS, MAX_HEADS, GgufLayout, layer_types
from dflash2.models.spec import FULL, SLIDING, AttentionSpec, ExpertsSpec, LayerSpec, ModelConfig, NormSpec
from dflash2.weights.base import as_floats
from dflash2.weights.matrix import Weight


class Gemma3(Family):
    model_type = "gemma3"
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "hidden_activation": "gelu_pytorch_tanh",
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
    fixed: ClassVar = {"mlp_bias": False}
    multimodal = falls_back_on_unexpected_tensors = True
    activation_key = "hidden_activation"

    def config(self) -> ModelConfig:
        self.require(attn_logit_softcapping=(), use_bidirectional_attention=(False, "vision"))
        cap = self.fields.optional("final_logit_softcapping", float)
        return replace(super().config(), final_norm=self.norm(), embedding_scale=self.hidden_size**0.5, logit_cap=cap)

    def norm(self) -> NormSpec:
        return NormSpec(self.eps, "centred")

    def layers(self) -> list[LayerSpec]:
        mixers = map(self.mixer, range(self.depth), self.sliding_layers())
        return [LayerSpec(mixer, self.mlp(), self.norm(), self.norm()) for mixer in mixers]

    def sliding_layers(self) -> list[bool]:
        period = self.fields.positive("sliding_window_pattern", int, 6)
        return self.layers_of_type(SLIDING, [index for index in range(self.depth) if (index + 1) % period])

    def mixer(self, index: int, sliding: bool) -> AttentionSpec:
        """Older configs have the full layers' RoPE at the top level, and only a base for the sliding layers."""
        fields = self.fields
        stated = fields.section("rope_parameters").section(SLIDING if sliding else FULL).values
        rope = {
            "rope_theta": fields.get(*("rope_local_base_freq", float, 1e4) if sliding else ("rope_theta", float, 1e6))
        }
        rope |= stated | ({} if sliding else fields.section("rope_scaling").values)
        attention = self.variant({"rope_parameters": rope, "rope_scaling": None, "rope_theta": None}).attention()
        return replace(
            attention,
            window=fields.positive("sliding_window", int) if sliding else None,
            scale=fields.positive("query_pre_attn_scalar", float, 256) ** -0.5,
            q_norm=self.norm(),
            k_norm=self.norm(),
        )


class Gemma4(Gemma3):
    """Full layers have larger heads. The E sizes have an input for each layer, and their last layers share KV."""

    model_type = "gemma4"
    defaults: ClassVar[Mapping[str, Any]] = {
        **Gemma3.defaults,
        "vocab_size": 262_144,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }
    renames: ClassVar = (
        (r"layer_inputs\.table", "embed_tokens_per_layer"),
        (r"layer_inputs\.projection", "per_layer_model_projection"),
        (r"layer_inputs\.norm", "per_layer_projection_norm"),
        (r"side\.experts", "experts"),
        (r"side\.gate", "router.proj"),
        (r"side\.router_norm\.weight", "router.scale"),
        (r"side\.scales", "router.per_expert_scale"),
        (r"side\.input_norm", "pre_feedforward_layernorm_2"),
        (r"side\.output_norm", "post_feedforward_layernorm_2"),
        (r"side\.mlp_norm", "post_feedforward_layernorm_1"),
    )
    unused_tensors = r"self_attn\.[kv]_(proj|norm)\.weight$"  # of the layers that share KV
    published: ClassVar[Sequence[Published]] = (
        Published("google/gemma-4-31B-it", "RedHatAI/gemma-4-31B-it-speculator.dflash2"),
        Published("google/gemma-4-31B-it", "z-lab/gemma-4-31B-it-DFlash"),
        Published("google/gemma-4-26B-A4B-it", "z-lab/gemma-4-26B-A4B-it-DFlash"),
        Published("google/gemma-4-E2B-it", "rasyosef/gemma-4-E2B-it-dflash2"),
    )

    def config(self) -> ModelConfig:
        config = super().config()
        if size := self.fields.get("hidden_size_per_layer_input", int, 0):
            self.require(vocab_size_per_layer_input=[config.vocab_size])
        return replace(config, layer_input_size=size)

    def norm(self) -> NormSpec:
        return NormSpec(self.eps, "float32")

    def layers(self) -> list[LayerSpec]:
        layers = [replace(layer, side_experts=self._experts(), scaled=True) for layer in super().layers()]
        if self.fields.get("use_double_wide_mlp", bool, False):
            wide = replace(self.mlp(), size=2 * self.mlp().size)
            layers[self._own_kv() :] = [replace(layer, feed_forward=wide) for layer in layers[self._own_kv() :]]
        return layers

    def sliding_layers(self) -> list[bool]:
        """As in transformers, the last layer always sees everything."""
        sliding = [*super().sliding_layers()[:-1], False]
        if set(sliding[: self._own_kv()]) != set(sliding):
            self.fields.fail("num_kv_shared_layers", "leaves a kind of layer with no KV cache to share")
        return sliding

    def mixer(self, index: int, sliding: bool) -> AttentionSpec:
        fields = self.fields
        from_keys = not sliding and fields.get("attention_k_eq_v", bool, False)
        if "per_layer_config" in fields.values:
            by_layer = fields.section("per_layer_config")
            own = next(
                (by_layer.section(key).values for key in by_layer.values if key.lstrip("0") == str(index).lstrip("0")),
                {},
            )
            if own.keys() - {"head_dim", "num_key_value_heads"}:
                fields.fail(
                    "per_layer_config", "changes more than the heads, which is not implemented", UnsupportedError
                )
        else:
            own = {} if sliding else {"head_dim": fields.positive("global_head_dim", int, 512)}
            if from_keys and "num_global_key_value_heads" in fields.values:
                own["num_key_value_heads"] = fields.values["num_global_key_value_heads"]
        attention = Gemma3.mixer(self.variant(own), index, sliding)
        shares_kv = index >= self._own_kv()
        return replace(
            attention, scale=1, v_norm=NormSpec(self.eps, 1.0), values_from_keys=from_keys, shares_kv=shares_kv
        )

    def _own_kv(self) -> int:
        """The layers, from the first, that have keys and values of their own."""
        return max(0, self.depth - self.fields.get("num_kv_shared_layers", int, 0))

    def _experts(self) -> ExpertsSpec | None:
        if not self.fields.get("enable_moe_block", bool, False):
            return None
        counts = self.expert_counts("num_experts", "top_k_experts")
        return ExpertsSpec(self.mlp("moe_intermediate_size"), *counts, normalise=True, scale="stored")


class Gemma4Unified(Gemma4):
    """The 12B, whose language model is a dense Gemma 4."""

    model_type = "gemma4_unified"
    defaults: ClassVar = {**Gemma4.defaults, "sliding_window": 1024, "max_position_embeddings": 262_144}
    fixed: ClassVar = {"mlp_bias": False, "hidden_size_per_layer_input": 0, "enable_moe_block": False}
    published = (Published("google/gemma-4-12B-it", "z-lab/gemma4-12B-it-DFlash"),)


class Gemma3Gguf(GgufLayout):
    """The converter adds 1 to every norm. It leaves out the attention's scale, which llama.cpp knows by the depth."""

    architecture = "gemma3"
    model_type = "gemma3_text"
    implements: ClassVar[Sequence[str]] = ("attention.sliding_window", "final_logit_softcapping")
    layer_names: ClassVar = GgufLayout.layer_names | {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }

    def config(self) -> dict[str, Any]:
        config = super().config()
        window = self.optional("attention.sliding_window", int)
        sliding = self.pattern("attention.sliding_window_pattern", 6) if window else [False] * self.depth
        is_27b = self.depth == 62
        return config | {
            "sliding_window": window,
            "layer_types": layer_types(sliding, SLIDING),
            "rope_parameters": {FULL: config["rope_parameters"], SLIDING: self.plain_rope("rope.freq_base_swa", 1e4)},
            "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
            if is_27b
            else config["head_dim"],
            "final_logit_softcapping": self.optional("final_logit_softcapping", float) or None,
        }

    def restore(self, name: str, weight: Weight, config: ModelConfig) -> Weight:
        return as_floats(weight).float() - 1 if name.endswith("norm.weight") else weight


class Gemma4Gguf(Gemma3Gguf):
    """The plain keys are those of the full layers. Their RoPE has divisors, which are huge where nothing rotates."""

    architecture = "gemma4"
    model_type = "gemma4_text"
    implements = (*Gemma3Gguf.implements, "expert_count")
    always_sparse = False
    names: ClassVar = GgufLayout.names | {
        "per_layer_token_embd": "model.layer_inputs.table",
        "per_layer_model_proj": "model.layer_inputs.projection",
        "per_layer_proj_norm": "model.layer_inputs.norm",
    }
    layer_names: ClassVar = Gemma3Gguf.layer_names | {
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "ffn_gate_inp": "side.gate",
        "ffn_gate_inp.scale": "side.router_norm.weight",
        "ffn_gate_exps": "side.experts.gate_proj",
        "ffn_up_exps": "side.experts.up_proj",
        "ffn_down_exps": "side.experts.down_proj",
        "ffn_down_exps.scale": "side.scales",
        "pre_ffw_norm_2": "side.input_norm",
        "post_ffw_norm_2": "side.output_norm",
        "post_ffw_norm_1": "side.mlp_norm",
    }

    def config(self) -> dict[str, Any]:
        config = super().config()
        full = [index for index, kind in enumerate(config["layer_types"]) if kind == FULL]
        kv_heads = self.sizes("attention.head_count_kv", MAX_HEADS)
        mlp_sizes = self.sizes("feed_forward_length", MAX_CHANNELS)
        sizes = {index: {"num_key_value_heads": heads} for index, heads in enumerate(kv_heads)}
        for index in full:
            sizes[index]["head_dim"] = config["head_dim"]
        values = {f"blk.{index}.{name}.weight" for index in full[:1] for name in ("attn_v", "attn_qkv")}
        return config | {
            "head_dim": self.size("attention.key_length_swa", MAX_HEADS),
            "per_layer_config": {str(index): each for index, each in sizes.items()},
            "attention_k_eq_v": values.isdisjoint(self.files.tensors),
            "num_kv_shared_layers": self.optional("attention.shared_kv_layers", int),
            "hidden_size_per_layer_input": self.optional("embedding_length_per_layer_input", int) or 0,
            "intermediate_size": mlp_sizes[0],
            "use_double_wide_mlp": mlp_sizes[-1] > mlp_sizes[0],
            "enable_moe_block": "num_experts" in config,
            "top_k_experts": config.get("num_experts_per_tok"),
        }

    def restore(self, name: str, weight: Weight, config: ModelConfig) -> Weight:
        return weight
