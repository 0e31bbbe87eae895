"""Qwen3, dense and with experts: a Llama with norms on queries and keys."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from dflash2.models.family import Family, Published
from dflash2.models.gguf.layout import GgufLayout
from dflash2.models.spec import AttentionSpec, ExpertsSpec, LayerSpec, MlpSpec, NormSpec


class Qwen3(Family):
    model_type = "qwen3"
    defaults: ClassVar[Mapping[str, Any]] = {"head_dim": 128, "num_key_value_heads": 32, "sliding_window": 4096}
    fixed: ClassVar = {"mlp_bias": False}
    published: ClassVar[Sequence[Published]] = (
        Published("Qwen/Qwen3-4B", "z-lab/Qwen3-4B-DFlash-b16", 2560, thinking=False),
        Published("Qwen/Qwen3-8B", "z-lab/Qwen3-8B-DFlash-b16", 4096, thinking=False),
    )
    vocab_sizes = (151_936, 152_064)

    def attention(self) -> AttentionSpec:
        return replace(super().attention(), q_norm=NormSpec(self.eps), k_norm=NormSpec(self.eps))

    def layers(self) -> list[LayerSpec]:
        usual = range(self.fields.get("max_window_layers", int, 28), self.depth)
        return list(map(self.layer, self.windowed(self.switched_window(), usual)))


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    defaults: ClassVar = {
        "num_key_value_heads": 4,
        "num_experts": 128,
        "moe_intermediate_size": 768,
        "sliding_window": 4096,
    }
    falls_back_on_unexpected_tensors = True
    published = (
        Published("Qwen/Qwen3-30B-A3B", "RedHatAI/Qwen3-30B-A3B-speculator.dflash"),
        Published("Qwen/Qwen3-Coder-30B-A3B-Instruct", "z-lab/Qwen3-Coder-30B-A3B-DFlash"),
    )

    def layers(self) -> list[LayerSpec]:
        """Every `decoder_sparse_step`th layer has experts, except the `mlp_only_layers`. A window applies to all."""
        step = self.fields.positive("decoder_sparse_step", int, 1)
        mlp_only = self.fields.get("mlp_only_layers", list, [])
        attention = replace(self.attention(), window=self.switched_window())
        dense = [(index + 1) % step or index in mlp_only for index in range(self.depth)]
        return [self.layer(attention, None if is_dense else qwen_experts(self)) for is_dense in dense]


def qwen_experts(family: Family, shared: MlpSpec | None = None) -> ExpertsSpec | None:
    """Qwen publishes their number as `num_experts`, and transformers saves it as `num_local_experts`."""
    fields = family.fields
    if not (count := fields.get("num_local_experts" if "num_local_experts" in fields.values else "num_experts", int)):
        return None
    if (active := fields.positive("num_experts_per_tok", int, 8)) > count:
        fields.fail("num_experts_per_tok", f"is {active}, more than the {count} experts")
    renormalised = fields.get("norm_topk_prob", bool, False)
    expert = family.mlp("moe_intermediate_size")
    return ExpertsSpec(expert, count, active, renormalised, shared=shared, shared_gate=bool(shared))


class Qwen3Gguf(GgufLayout):
    architecture = model_type = "qwen3"


class Qwen3MoeGguf(GgufLayout):
    architecture = "qwen3moe"
    model_type = "qwen3_moe"
    implements = ("expert_count",)
