"""Qwen2 and Qwen2.5: a Llama with biases on queries, keys and values, and perhaps a window in the later layers."""

from dataclasses import replace
from typing import ClassVar

from dflash2.models.family import Family
from dflash2.models.gguf.layout import GgufLayout
from dflash2.models.spec import AttentionSpec, LayerSpec


class Qwen2(Family):
    model_type = "qwen2"
    defaults: ClassVar = {"num_key_value_heads": 32, "sliding_window": 4096}
    fixed: ClassVar = {"attention_bias": False, "mlp_bias": False}

    def attention(self) -> AttentionSpec:
        return replace(super().attention(), qkv_bias=True)

    def layers(self) -> list[LayerSpec]:
        usual = range(self.fields.get("max_window_layers", int, 28), self.depth)
        return list(map(self.layer, self.windowed(self.switched_window(), usual)))


class Qwen2Gguf(GgufLayout):
    architecture = model_type = "qwen2"
