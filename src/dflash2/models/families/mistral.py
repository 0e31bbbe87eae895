"""Mistral: a Llama without biases, in which all layers may have a sliding window."""

from dataclasses import replace
from typing import ClassVar

from dflash2.errors import UnsupportedError
from dflash2.models.family import Family
from dflash2.models.gguf.layout import GgufLayout
from dflash2.models.spec import AttentionSpec
from dflash2.weights.gguf.files import GgufFiles


class Mistral(Family):
    model_type = "mistral"
    defaults: ClassVar = {"num_key_value_heads": 8, "sliding_window": 4096}
    fixed: ClassVar = {"attention_bias": False, "mlp_bias": False}

    def attention(self) -> AttentionSpec:
        if "layer_types" in self.fields.values:  # transformers then takes the model for a Ministral
            self.fields.fail("layer_types", "is not implemented for Mistral", UnsupportedError)
        windowed = "sliding_window" in self.fields.values
        return replace(super().attention(), window=self.fields.positive("sliding_window", int) if windowed else None)


class MistralGguf(GgufLayout):
    """For Mistral Small 3.1 and later. llama.cpp's converter writes earlier Mistrals as Llamas, without a window."""

    architecture = "mistral3"
    model_type = "mistral"
    interleaves_rope = True

    def __init__(self, files: GgufFiles) -> None:
        super().__init__(files)
        if self.optional("attention.temperature_scale", float):
            files.metadata.fail("mistral3.attention.temperature_scale", "is not implemented", UnsupportedError)

    def config(self) -> dict[str, object]:
        return super().config() | {"sliding_window": None}
