"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch

from dflash2.models.family import Family, Published, Source
from dflash2.models.gguf.layout import MAX_POSITIONS, GgufLayout, layer_types
from dflash2.models.spec import ExpertsSpec, LayerSpec, MlpSpec
from dflash2.util.fields import Fields

_EXPERTS = re.compile(r"(.*\.experts)\.(gate|up|down)_proj\.(weight|bias)")
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Family):
    model_type = "gpt_oss"
    defaults: ClassVar = {
        "head_dim": 64,
        "num_key_value_heads": 8,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
    }
    default_rope_theta = 150_000.0
    falls_back_on_unexpected_tensors = True
    renames = ((r"mlp\.gate\.", "mlp.router."),)
    published = (
        Published("openai/gpt-oss-20b", "z-lab/gpt-oss-20b-DFlash"),
        Published("openai/gpt-oss-120b", "z-lab/gpt-oss-120b-DFlash"),
    )

    def __init__(self, config: Fields) -> None:
        states_rope = not config.values.keys().isdisjoint({"rope_parameters", "rope_scaling"})
        super().__init__(
            config if states_rope else Fields(config.with_nulls | {"rope_parameters": _YARN}, config.source)
        )

    def layers(self) -> list[LayerSpec]:
        self.require(swiglu_alpha=[1.702], swiglu_limit=[7])
        expert = MlpSpec(self.fields.positive("intermediate_size", int), "clamped silu", bias=True)
        experts = ExpertsSpec(expert, *self.expert_counts("num_local_experts"), normalise=True)
        mixers = self.windowed(self.fields.optional("sliding_window", int), usual=range(0, self.depth, 2))
        return [self.layer(replace(mixer, sinks=True), experts) for mixer in mixers]

    def source(self, name: str, is_stored: Callable[[str], bool]) -> Source | None:
        """The gate's and the up projection's outputs alternate. Floats are [experts, inputs, outputs]."""
        if is_stored(name) or not (match := _EXPERTS.fullmatch(name)):
            return None
        experts, projection, part = match.groups()
        count = self.expert_counts("num_local_experts")[0]
        stem, parts = (f"{experts}.down_proj", 1) if projection == "down" else (f"{experts}.gate_up_proj", 2)

        def own(joined: Any) -> Any:
            return joined[torch.arange(int(projection == "up"), len(joined), parts)] if parts > 1 else joined

        if is_stored(f"{stem}.{part}"):  # in MXFP4, which is read as a matrix of all their rows
            return Source([f"{stem}.{part}"], lambda shape: (parts * shape[0], *shape[1:]), own)
        if part == "bias":
            return Source(
                [f"{stem}_bias"], lambda shape: (count, parts * shape[0] // count), lambda x: own(x.flatten())
            )
        return Source(
            [stem], lambda shape: (count, shape[1], parts * shape[0] // count), lambda x: own(x.mT.flatten(0, 1))
        )


class GptOssGguf(GgufLayout):
    architecture = "gpt-oss"
    model_type = "gpt_oss"
    implements = ("attention.sliding_window", "expert_count")
    layer_names: ClassVar = GgufLayout.layer_names | {"post_attention_norm": "post_attention_layernorm"}

    def config(self) -> dict[str, Any]:
        """Older files do not say that YaRN's range is not rounded."""
        config = super().config()
        rope = config["rope_parameters"]
        return config | {
            "num_local_experts": config["num_experts"],
            "intermediate_size": config["moe_intermediate_size"],
            "sliding_window": self.size("attention.sliding_window", MAX_POSITIONS),
            "layer_types": layer_types(self.pattern("attention.sliding_window_pattern", 2), "sliding_attention"),
            "rope_parameters": rope | {"truncate": bool(rope.get("truncate"))},
        }
