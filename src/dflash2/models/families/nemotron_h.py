"""Nemotron-H, as in Nemotron 3 and 3.5: each layer is Mamba-2, attention without RoPE, an MLP or experts, alone."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch

from dflash2.errors import UnsupportedError
from dflash2.models.family import Family, Published, Source
from dflash2.models.gguf.layout import MAX_CHANNELS, MAX_HEADS, GgufLayout
from dflash2.models.spec import ExpertsSpec, GatedDeltaSpec, LayerSpec, MlpSpec, ModelConfig, NormSpec
from dflash2.util.fields import Fields, quoted
from dflash2.weights.base import as_floats
from dflash2.weights.matrix import Weight

# The letters of `hybrid_override_pattern`, by the names that `layers_block_type` may have for them.
_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
_MAMBA_PART = re.compile(r"(.*\.linear_attn)\.(in_proj_\w+|conv1d|norm)\.(weight|bias)")


class NemotronH(Family):
    model_type = "nemotron_h"
    defaults: ClassVar = {
        "head_dim": 128,
        "num_key_value_heads": 8,
        "layer_norm_epsilon": 1e-5,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
    }
    fixed: ClassVar = {"attention_bias": False}
    eps_key = "layer_norm_epsilon"
    falls_back_on_unexpected_tensors = True
    renames = (
        ("embed_tokens", "embeddings"),
        (r"model\.norm\.", "model.norm_f."),
        (r"post_attention_layernorm", "input_layernorm"),
        (r"input_layernorm", "norm"),
        (r"shared_expert\.", "shared_experts."),
        ("choice_bias", "gate.e_score_correction_bias"),
        ("to_latent", "fc1_latent_proj"),
        ("from_latent", "fc2_latent_proj"),
        (r"\.(self_attn|linear_attn|mlp)\.", ".mixer."),
    )
    published = (
        Published(
            "nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B", "nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4-DFlash"
        ),
    )

    def __init__(self, config: Fields) -> None:
        listed = config.optional("layers_block_type", list)
        letters = (
            [_LETTERS.get(str(each)) for each in listed]
            if listed
            else config.get("hybrid_override_pattern", str, "ME*-")
        )
        if not set(letters) <= set(_LETTERS.values()) or "*" not in letters:
            config.fail(
                "layers_block_type", f"is {quoted(listed or letters)}, which is not implemented", UnsupportedError
            )
        self._letters = letters
        super().__init__(Fields(config.with_nulls | {"num_hidden_layers": len(letters)}, config.source))

    def layers(self) -> list[LayerSpec]:
        self.require(
            mlp_hidden_act=["relu2"], mamba_hidden_act=["silu"], mlp_bias=[False], use_bias=[False], n_group=[1]
        )
        limits = self.fields.get("time_step_limit", list, [0, math.inf])
        if limits not in ([0, math.inf], [0, {"__float__": "Infinity"}]):
            self.fields.fail("time_step_limit", f"is {quoted(limits)}, which is not implemented", UnsupportedError)
        norm = NormSpec(self.eps)
        kinds = {
            "M": lambda: LayerSpec(self._mamba(), None, norm),
            "*": lambda: LayerSpec(replace(self.attention(), rope=None), None, norm),
            "-": lambda: LayerSpec(None, self._mlp("intermediate_size", 21504), norm),
            "E": lambda: LayerSpec(None, self._experts(), norm),
        }
        return [kinds[str(letter)]() for letter in self._letters]

    def source(self, name: str, is_stored: Callable[[str], bool]) -> Source | None:
        """`in_proj` holds z, x, B, C and dt in turn, and the convolution x, B and C. Ours has C, B and x."""
        if not (match := _MAMBA_PART.fullmatch(name)):
            return None
        mixer, part, _ = match.groups()
        spec = self._mamba()
        inner, keys = spec.value_heads * spec.value_dim, spec.key_heads * spec.key_dim
        channels = torch.cat(torch.arange(spec.channels).split([inner, keys, keys])[::-1])
        if part == "norm":
            return Source([name], lambda _: (inner,), lambda stored: as_floats(stored).view(spec.key_heads, -1))
        if part == "conv1d":
            return Source([name], convert=lambda stored: as_floats(stored)[channels])
        gates, _, steps = torch.arange(size := inner + spec.channels + spec.value_heads).split(
            [inner, spec.channels, spec.value_heads]
        )
        rows = {"in_proj_z": gates, "in_proj_qkv": inner + channels, "in_proj_a": steps}[part]
        return Source([f"{mixer}.in_proj.weight"], lambda shape: (size, shape[1]), lambda stored: stored[rows])

    def _mamba(self) -> GatedDeltaSpec:
        fields = self.fields
        spec = GatedDeltaSpec(
            key_heads=fields.positive("mamba_n_groups", int, fields.positive("n_groups", int, 8)),
            value_heads=fields.positive("mamba_num_heads", int, 128),
            key_dim=fields.positive("ssm_state_size", int, 128),
            value_dim=fields.positive("mamba_head_dim", int, 64),
            kernel_size=fields.positive("mamba_d_conv", int, fields.positive("conv_kernel", int, 4)),
            mamba=True,
            norm=NormSpec(self.eps),
            conv_bias=fields.get("mamba_conv_bias", bool, fields.get("use_conv_bias", bool, True)),
        )
        if spec.value_heads % spec.key_heads:
            fields.fail("n_groups", f"must divide the {spec.value_heads} Mamba heads")
        return spec

    def _mlp(self, size_key: str, usual: int = 7688) -> MlpSpec:
        return MlpSpec(self.fields.positive(size_key, int, usual), "relu", gated=False)

    def _experts(self) -> ExpertsSpec:
        return ExpertsSpec(
            self._mlp("moe_intermediate_size"),
            *self.expert_counts("n_routed_experts"),
            normalise=self.fields.get("norm_topk_prob", bool, True),
            sigmoid=True,
            scale=self.fields.positive("routed_scaling_factor", float, 1),
            latent_size=self.fields.optional("moe_latent_size", int),
            shared=self._mlp("moe_shared_expert_intermediate_size"),
        )


class NemotronHGguf(GgufLayout):
    """The converter stores -exp(A_log). It may label a dense model as one with experts, so we go by the tensors."""

    architecture = model_type = "nemotron_h"
    layer_names: ClassVar = GgufLayout.layer_names | {
        "ssm_in": "linear_attn.in_proj",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_d": "linear_attn.D",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        "ffn_latent_down": "mlp.to_latent",
        "ffn_latent_up": "mlp.from_latent",
    }

    def config(self) -> dict[str, Any]:
        config = super().config()
        heads = self.size("ssm.time_step_rank", MAX_HEADS)
        kinds = {"ssm_in": "M", "attn_output": "*", "ffn_gate_inp": "E"}
        tensors = self.files.tensors
        letters = [
            next((letter for name, letter in kinds.items() if f"blk.{layer}.{name}.weight" in tensors), "-")
            for layer in range(self.depth)
        ]
        if "-" in letters and (up := tensors.get(f"blk.{letters.index('-')}.ffn_up.weight")):
            config["intermediate_size"] = up.shape[0]
        return config | {
            "hybrid_override_pattern": "".join(letters),
            "layer_norm_epsilon": config["rms_norm_eps"] or self.optional("attention.layer_norm_epsilon", float),
            "n_groups": self.size("ssm.group_count", MAX_HEADS),
            "mamba_num_heads": heads,
            "mamba_head_dim": self.size("ssm.inner_size", MAX_CHANNELS) // heads,
            "ssm_state_size": self.size("ssm.state_size", MAX_HEADS),
            "conv_kernel": self.size("ssm.conv_kernel", MAX_HEADS),
            "use_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in self.files.tensors),
        }

    def restore(self, name: str, weight: Weight, config: ModelConfig) -> Weight:
        if name.endswith("conv1d.weight"):
            return as_floats(weight)[:, None]
        return as_floats(weight).double().neg().log() if name.endswith("A_log") else weight

    def _rope(self, head_dim: int) -> dict[str, Any]:
        """The file's keys for RoPE are left over from another family, and may not even fit its heads."""
        return {}


class NemotronHMoeGguf(NemotronHGguf):
    architecture = "nemotron_h_moe"
    implements = ("expert_count", "expert_gating_func", "expert_weights_scale")

    def config(self) -> dict[str, Any]:
        config = super().config()
        return config | {
            "n_routed_experts": config["num_experts"],
            "moe_shared_expert_intermediate_size": self.size("expert_shared_feed_forward_length", MAX_CHANNELS),
            "routed_scaling_factor": self.optional("expert_weights_scale", float) or 1,
            "moe_latent_size": self.optional("moe_latent_size", int) or None,
        }
