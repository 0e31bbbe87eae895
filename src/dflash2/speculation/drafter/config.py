"""A drafter's settings, from a config.json in the layout of DFlash's authors."""

from dataclasses import dataclass, replace
from typing import Self

from dflash2.config.options import MAX_WIDTH
from dflash2.config.training import ARCHITECTURES
from dflash2.errors import UnsupportedError
from dflash2.models.families.qwen3 import Qwen3
from dflash2.models.layer import ConvolutionConfig
from dflash2.models.spec import SLIDING, AttentionSpec, LayerSpec, MlpSpec, ModelConfig
from dflash2.speculation.heads.base import Head, HeadConfig
from dflash2.speculation.heads.domino import DominoHead
from dflash2.speculation.heads.dspine import DSpineHead
from dflash2.speculation.heads.markov import MarkovHead
from dflash2.speculation.heads.selector import Selector
from dflash2.util.fields import Fields, is_kind

HEADS: dict[str, type[Head]] = {  # by architecture
    "dflash2": Selector,
    "dflash": Head,
    "dspark": MarkovHead,
    "domino": DominoHead,
    "dspine": DSpineHead,
}

MASK_EMBEDDING_KEY = "has_mask_embedding"  # no published config has it, so the loader sets it from the files

_LAGUNA = "DFlashLagunaForCausalLM"
_BY_CLASS = {name: architecture for architecture, name in ARCHITECTURES.items()} | {
    "Qwen3DSparkModel": "dspark",
    "DSpineDraftModel": "dspine",
    _LAGUNA: "dflash",
}
_CAUSAL_KEYS = ("is_causal", "causal", "causal_head", "draft_block_causal")  # each project has its own


@dataclass(frozen=True)
class DrafterConfig:
    architecture: str
    backbone: ModelConfig  # its layers differ only in their masks
    head: HeadConfig
    convolution: ConvolutionConfig | None
    block_size: int  # the rows of a draft block: the anchor and the mask tokens
    mask_token: int
    taps: tuple[int, ...]  # the target layers whose outputs it reads, counted from zero
    target_layers: int
    embedding_scale: float
    # Of a drafter that was carried over from another model, and so sees its target's tables through projections.
    target_hidden_size: int | None
    normed_taps: bool  # each tap has a norm, and each layer's input norm applies to the context too
    own_embeddings: bool
    own_mask_embedding: bool

    @property
    def is_dflash(self) -> bool:
        """Whether it is a DFlash or a DFlash 2, and not one of the other methods."""
        return self.architecture in ("dflash", "dflash2")

    @property
    def untrainable_part(self) -> str | None:
        """A part that only decoding implements, if it has one."""
        attention = self.attention
        parts = {
            "DSpine's messages between layers": self.head_type.between_layers,
            "a norm for each tap": self.normed_taps,
            "its own embeddings": self.own_embeddings or self.own_mask_embedding,
            "attention sinks": attention.sinks,
            "scaled or gated attention": attention.gate or attention.value_scale != 1,
            "partial RoPE": attention.rope and attention.rope.channels != attention.head_dim,
        }
        return next((name for name, present in parts.items() if present), None)

    @property
    def head_type(self) -> type[Head]:
        return HEADS[self.architecture]

    @property
    def attention(self) -> AttentionSpec:
        return self.backbone.attention_layers[0]

    @property
    def mlp_size(self) -> int:
        mlp = self.backbone.layers[0].feed_forward
        assert isinstance(mlp, MlpSpec)
        return mlp.size

    @property
    def window(self) -> int | None:
        """How far back any layer attends, unless one attends to everything."""
        windows = [layer.window for layer in self.backbone.attention_layers]
        return None if None in windows else max(filter(None, windows))

    @property
    def carried(self) -> bool:
        return self.target_hidden_size is not None

    @property
    def target_width(self) -> int:
        return self.head.target_width

    @property
    def drafts(self) -> int:
        """The number of draft tokens that one draft block gives."""
        return self.block_size - self.head.first_row

    @classmethod
    def parse(cls, fields: Fields) -> Self:
        fields = fields.with_section("dflash_config")
        architecture = _architecture(fields)
        head_type = HEADS[architecture]
        if architecture == "dspine":
            fields = Fields({"draft_block_causal": True} | fields.values, fields.source)
        backbone = _Backbone(fields).config()
        hidden, vocab_size = backbone.hidden_size, backbone.vocab_size
        block_size = fields.get("block_size", int, 16)
        mask_token = fields.get("mask_token_id", int)
        if not 2 <= block_size <= MAX_WIDTH:
            fields.fail("block_size", f"must be from 2 to {MAX_WIDTH}, not {block_size}")
        if not 0 <= mask_token < vocab_size:
            fields.fail("mask_token_id", f"must be from 0 to {vocab_size - 1}, not {mask_token}")
        target_layers = fields.positive("num_target_layers", int)
        width = fields.section("dflash2").optional("target_hidden_size", int)
        scale = fields.positive("output_multiplier", float, 1)
        cap = max(fields.get("final_logit_softcapping", float, 0), 0) or None
        return cls(
            architecture,
            backbone,
            head_type.parse(fields, HeadConfig(hidden, vocab_size, width or hidden, scale, cap, min(16, vocab_size))),
            _convolution(fields, hidden) if head_type.convolution else None,
            block_size,
            mask_token,
            _taps(fields, target_layers),
            target_layers,
            fields.positive("input_embedding_scale", float, 1),
            width,
            normed_taps=fields.values["architectures"] == [_LAGUNA],
            own_embeddings=fields.get("has_embed_tokens", bool, False),
            own_mask_embedding=fields.get(MASK_EMBEDDING_KEY, bool, False),
        )


def _architecture(fields: Fields) -> str:
    """Some Domino and DSpine checkpoints name DFlash's class, and show what they are by their keys."""
    names = fields.get("architectures", list, [])
    architecture = next((each for name, each in _BY_CLASS.items() if names == [name]), None)
    if architecture == "dflash" and fields.values.get("projector_type") == "domino":
        architecture = "domino"
    elif architecture == "dflash" and "selected_prefix_code_bridge" in fields.values:
        architecture = "dspine"
    whole_vocabulary = {"draft_vocab_size": (fields.values.get("vocab_size"),)}
    for key, harmless in HEADS[architecture or "dflash"].unsupported_keys.items():
        if key in fields.values and fields.values[key] not in harmless + whole_vocabulary.get(key, ()):
            fields.fail(key, "is not implemented; use a drafter without it", UnsupportedError)
    if not architecture:
        fields.fail("architectures", f"is {names}; a drafter is one of {', '.join(_BY_CLASS)}")
    return architecture


class _Backbone(Qwen3):
    """The layers are Qwen3's, whatever the target's family."""

    partial_rope = 1

    def switched_window(self) -> int | None:
        """Only Qwen3's own configs have `use_sliding_window`."""
        fields = self.fields
        used = fields.get("use_sliding_window", bool, SLIDING in fields.get("layer_types", list, []))
        return self._window() if used and fields.values.keys() & {"swa_window_size", "sliding_window"} else None

    def _window(self) -> int:
        return self.fields.positive(
            "swa_window_size" if "swa_window_size" in self.fields.values else "sliding_window", int
        )

    def attention(self) -> AttentionSpec:
        fields = self.fields
        attention = replace(
            super().attention(),
            sinks=fields.get("attention_sink_bias", bool, fields.get("add_swa_attention_sink_bias", bool, False)),
            value_scale=fields.positive("attention_value_scale", float, 1),
        )
        self.require(gating=[False, True, "per-head", "per-element"], v_head_dim=[attention.head_dim])
        if gating := fields.values.get("gating", fields.values.get("architectures") == [_LAGUNA]):
            return replace(attention, gate="softplus", gate_per_head=gating != "per-element")
        return attention

    def layers(self) -> list[LayerSpec]:
        """By default only the sliding layers are causal. `use_swa` gives all a window, and leaves that as it is."""
        fields = self.fields
        stated = next((fields.get(key, bool) for key in _CAUSAL_KEYS if key in fields.values), None)
        mixers = self.windowed(self.switched_window(), range(fields.get("max_window_layers", int, 28), self.depth))
        mixers = [replace(each, causal=bool(each.window) if stated is None else stated) for each in mixers]
        if fields.get("use_swa", bool, False) and not any(each.window for each in mixers):
            mixers = [replace(each, window=self._window()) for each in mixers]
        return list(map(self.layer, mixers))


def _convolution(fields: Fields, hidden_size: int) -> ConvolutionConfig:
    if hidden_size % (group_size := fields.positive("conv_group_size", int)):
        fields.fail("conv_group_size", f"is {group_size}, and must divide the hidden size {hidden_size}")
    return ConvolutionConfig(fields.positive("conv_kernel_size", int), group_size)


def _taps(fields: Fields, target_layers: int) -> tuple[int, ...]:
    taps = fields.get("target_layer_ids", list)
    if not taps or not all(is_kind(tap, int) and 0 <= tap < target_layers for tap in taps):
        fields.fail("target_layer_ids", f"must list layers from 0 to {target_layers - 1}, not {taps}")
    if len(set(taps)) != len(taps):
        fields.fail("target_layer_ids", f"must name each layer once, not {taps}")
    return tuple(taps)
