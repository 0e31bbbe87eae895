"""Qwen3.5, Qwen3.6 and Qwen3.8, dense and with experts: hybrids of Gated DeltaNet and gated attention."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from dflash2.errors import UnsupportedError
from dflash2.models.families.qwen3 import qwen_experts
from dflash2.models.family import Family, Published, Source
from dflash2.models.gguf.layout import MAX_CHANNELS, MAX_HEADS, MAX_LAYERS, GgufLayout, layer_types
from dflash2.models.spec import AttentionSpec, ExpertsSpec, GatedDeltaSpec, LayerSpec, ModelConfig, NormSpec
from dflash2.weights.base import as_floats
from dflash2.weights.matrix import Weight

_QUERIES_OR_GATES = re.compile(r"(.*\.self_attn)\.(q|gate)_proj\.(\w+)")


class Qwen35(Family):
    model_type = "qwen3_5"
    defaults: ClassVar[Mapping[str, Any]] = {"head_dim": 256, "num_key_value_heads": 4}
    fixed: ClassVar = {"mlp_bias": False, "norm_topk_prob": True}
    multimodal = centred_norms = True
    partial_rope = 0.25
    published: ClassVar[Sequence[Published]] = (
        Published("Qwen/Qwen3.8-27B", "z-lab/Qwen3.8-27B-DFlash2", 5120, gguf="z-lab/Qwen3.8-27B-DFlash2-GGUF:Q4_K_M"),
        Published("Qwen/Qwen3.6-27B", "z-lab/Qwen3.6-27B-DFlash"),
        Published("Qwen/Qwen3.5-4B", "z-lab/Qwen3.5-4B-DFlash", 2560),
        Published("Qwen/Qwen3.5-9B", "z-lab/Qwen3.5-9B-DFlash", 4096),
        Published("Qwen/Qwen3.5-27B", "z-lab/Qwen3.5-27B-DFlash"),
    )
    vocab_sizes = (248_320,)

    def config(self) -> ModelConfig:
        return replace(super().config(), final_norm=NormSpec(self.eps, "centred"))

    def layers(self) -> list[LayerSpec]:
        """Every `full_attention_interval`th layer has attention."""
        interval = self.fields.positive("full_attention_interval", int, 4)
        usual = [index for index in range(self.depth) if (index + 1) % interval]
        recurrent = self.layers_of_type("linear_attention", usual)
        if all(recurrent):
            self.fields.fail("layer_types", "has no full_attention, which is not implemented", UnsupportedError)
        return [self.layer(self._gated_delta() if each else self.attention(), self._experts()) for each in recurrent]

    def attention(self) -> AttentionSpec:
        attention = super().attention()
        norm = NormSpec(self.eps, "centred")
        return replace(attention, q_norm=norm, k_norm=norm, gate="sigmoid", gate_bias=attention.qkv_bias)

    def source(self, name: str, is_stored: Callable[[str], bool]) -> Source | None:
        """`q_proj` holds each head's query rows followed by its gate rows."""
        if not (match := _QUERIES_OR_GATES.fullmatch(name)):
            return None
        attention, half, part = match.groups()

        def select(stored: Weight) -> Weight:
            rows = torch.arange(len(stored)).view(self.attention().num_heads, 2, -1)
            return stored[rows[:, int(half == "gate")].flatten()]

        return Source([f"{attention}.q_proj.{part}"], lambda shape: (2 * shape[0], *shape[1:]), select)

    def _experts(self) -> ExpertsSpec | None:
        return None

    def _gated_delta(self) -> GatedDeltaSpec:
        fields = self.fields
        spec = GatedDeltaSpec(
            key_heads=fields.positive("linear_num_key_heads", int, 16),
            value_heads=fields.positive("linear_num_value_heads", int, 32),
            key_dim=fields.positive("linear_key_head_dim", int, 128),
            value_dim=fields.positive("linear_value_head_dim", int, 128),
            kernel_size=fields.positive("linear_conv_kernel_dim", int, 4),
            norm=NormSpec(self.eps),
        )
        if spec.value_heads % spec.key_heads:
            fields.fail("linear_num_key_heads", f"must divide the {spec.value_heads} value heads")
        return spec


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe"
    defaults: ClassVar = {
        "head_dim": 256,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }
    falls_back_on_unexpected_tensors = True
    published = (
        Published("Qwen/Qwen3.6-35B-A3B", "incoai/Qwen3.6-35B-A3B-DFlash2"),
        Published("Qwen/Qwen3.6-35B-A3B", "z-lab/Qwen3.6-35B-A3B-DFlash"),
        Published("Qwen/Qwen3.5-35B-A3B", "z-lab/Qwen3.5-35B-A3B-DFlash"),
        Published("Qwen/Qwen3.5-122B-A10B", "z-lab/Qwen3.5-122B-A10B-DFlash"),
    )

    def _experts(self) -> ExpertsSpec | None:
        return qwen_experts(self, shared=self.mlp("shared_expert_intermediate_size"))


class Qwen35Gguf(GgufLayout):
    """The converter adds 1 to the norms, stores -exp(A_log), and drops the convolution's middle axis.

    It may join `in_proj_qkv` with `in_proj_z`, and `in_proj_b` with `in_proj_a`. With K key heads and r value heads to
    each, it moves value head k * r + j to j * K + k. The MTP head becomes one more layer.
    """

    architecture = "qwen35"
    model_type = "qwen3_5_text"
    layer_names: ClassVar = GgufLayout.layer_names | {
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_dt": "linear_attn.dt_bias",  # in Ollama's files
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    }
    mtp_names: ClassVar = {
        "nextn.eh_proj": "mtp.fc",
        "nextn.enorm": "mtp.pre_fc_norm_embedding",
        "nextn.hnorm": "mtp.pre_fc_norm_hidden",
        "nextn.shared_head_norm": "mtp.norm",
    }

    def config(self) -> dict[str, Any]:
        """llama.cpp keeps Gated DeltaNet's sizes under the keys that it has for Mamba."""
        key_heads = self.size("ssm.group_count", MAX_HEADS)
        value_heads = self.size("ssm.time_step_rank", MAX_HEADS)
        interval = self.size("full_attention_interval", MAX_LAYERS, 4)
        recurrent = self.optional("attention.recurrent_layers", list) or [(i + 1) % interval for i in range(self.depth)]
        if 0 in (kv_heads := self.sizes("attention.head_count_kv", MAX_HEADS)):  # as Ollama writes it
            recurrent = [not heads for heads in kv_heads]
            if value_heads > key_heads and not self.optional("ssm.v_head_reordered", bool):
                self.files.metadata.fail(
                    f"{self.architecture}.ssm.v_head_reordered",
                    "is not true, so the order of the value heads is unknown",
                    UnsupportedError,
                )
        return super().config() | {
            "layer_types": layer_types(recurrent[: self.depth], "linear_attention"),
            "linear_num_key_heads": key_heads,
            "linear_num_value_heads": value_heads,
            "linear_key_head_dim": self.size("ssm.state_size", MAX_CHANNELS // key_heads),
            "linear_value_head_dim": self.size("ssm.inner_size", MAX_CHANNELS) // value_heads,
            "linear_conv_kernel_dim": self.size("ssm.conv_kernel", MAX_HEADS),
        }

    def joined_rows(self, name: str, layer: LayerSpec) -> dict[str, int]:
        mixer = layer.mixer
        if isinstance(mixer, GatedDeltaSpec) and name == "attn_qkv_gate":
            return {"attn_qkv": mixer.channels, "attn_gate": mixer.value_heads * mixer.value_dim}
        if isinstance(mixer, GatedDeltaSpec) and name == "ssm_beta_alpha":
            return dict.fromkeys(("ssm_beta", "ssm_alpha"), mixer.value_heads)
        rows = super().joined_rows(name, layer)
        return rows | {"attn_q": 2 * rows["attn_q"]} if "attn_q" in rows else rows  # with the gates' rows

    def restore(self, name: str, weight: Weight, config: ModelConfig) -> Weight:
        if ".linear_attn." in name:
            return _restore_gated_delta(name.partition(".linear_attn.")[2], weight, config.recurrent_layers[0])
        return as_floats(weight).float() - 1 if "norm" in name else weight


class Qwen35MoeGguf(Qwen35Gguf):
    architecture = "qwen35moe"
    model_type = "qwen3_5_moe_text"
    implements = ("expert_count",)

    def config(self) -> dict[str, Any]:
        shared = self.size("expert_shared_feed_forward_length", MAX_CHANNELS)
        return super().config() | {"shared_expert_intermediate_size": shared}


def _restore_gated_delta(name: str, weight: Weight, spec: GatedDeltaSpec) -> Weight:
    # Where the file has each of our value heads, and each of their channels.
    heads = torch.arange(spec.value_heads).view(-1, spec.key_heads).T.flatten()
    values = (heads[:, None] * spec.value_dim + torch.arange(spec.value_dim)).flatten()
    queries_and_keys = spec.channels - len(values)
    channels = torch.cat([torch.arange(queries_and_keys), queries_and_keys + values])
    match name:
        case "in_proj_qkv.weight":
            return weight[channels]
        case "conv1d.weight":
            return as_floats(weight)[channels, None]
        case "in_proj_z.weight":
            return weight[values]
        case "in_proj_a.weight" | "in_proj_b.weight" | "dt_bias":
            return weight[heads]
        case "A_log":  # in float64, so that the model's exp() gives back the stored value exactly
            return as_floats(weight)[heads].double().neg().log()
        case "out_proj.weight" if spec.value_heads > spec.key_heads:
            # A quantised block spans several heads, so its columns cannot move. The activations are permuted instead.
            return weight[:, values] if isinstance(weight, Tensor) else weight.permute_inputs(values)
    return weight
