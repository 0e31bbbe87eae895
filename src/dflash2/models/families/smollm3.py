"""SmolLM3: a Llama in which every fourth layer has no RoPE."""

from dataclasses import replace
from typing import Any, ClassVar

from dflash2.models.family import Family
from dflash2.models.gguf.layout import GgufLayout
from dflash2.models.spec import LayerSpec
from dflash2.util.fields import quoted


class SmolLm3(Family):
    model_type = "smollm3"
    defaults: ClassVar = {"num_key_value_heads": 4, "tie_word_embeddings": True}
    default_rope_theta = 2_000_000.0

    def layers(self) -> list[LayerSpec]:
        """Despite its name, `no_rope_layers` is 1 for a layer that has RoPE. The others may have a window."""
        fields = self.fields
        depth = self.depth
        interval = fields.positive("no_rope_layer_interval", int, 4)
        ropes = fields.get("no_rope_layers", list, [(index + 1) % interval for index in range(depth)])[:depth]
        if len(ropes) != depth or not all(isinstance(each, int) for each in ropes):
            fields.fail("no_rope_layers", f"must hold 0 or 1 for each of the {depth} layers, not {quoted(ropes)}")
        mixers = self.windowed(self.switched_window(), usual=[index for index in range(depth) if not ropes[index]])
        return [
            self.layer(each if rope else replace(each, rope=None)) for each, rope in zip(mixers, ropes, strict=True)
        ]


class SmolLm3Gguf(GgufLayout):
    architecture = model_type = "smollm3"
    implements = ("attention.rope_pattern",)
    interleaves_rope = True

    def config(self) -> dict[str, Any]:
        return super().config() | {"no_rope_layers": self.pattern("attention.rope_pattern", usual_period=4)}
