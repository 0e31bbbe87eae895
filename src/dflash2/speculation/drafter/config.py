"""A DFlash, DFlash 2 or DSpark drafter's settings, from the authors' config.json."""

from dataclasses import dataclass, replace
from typing import Any, Self

from dflash2.errors import UnsupportedError
from dflash2.models.spec import ModelConfig
from dflash2.util.fields import Fields, is_kind

MAX_BLOCK_SIZE = 64
ARCHITECTURES = {"dflash2": "DFlash2DraftModel", "dflash": "DFlashDraftModel", "dspark": "DSparkDraftModel"}

_KINDS = {name: kind for kind, name in ARCHITECTURES.items()} | {"Qwen3DSparkModel": "dspark"}

# Keys with which other drafters change the maths, each with the values that change nothing.
_FOREIGN_KEYS: dict[str, tuple[Any, ...]] = {
    "add_swa_attention_sink_bias": (False,),
    "attention_mode": ("gqa",),
    "attention_sink_bias": (False,),
    "attention_value_scale": (1,),
    "causal": (),
    "draft_vocab_size": (),
    "has_own_lm_head": (False,),
    "is_neox_style": (True,),
    "logit_scale": (1,),
    "projector_type": (),
    "rope_is_neox_style": (True,),
    "sample_from_anchor": (False,),
    "shift_label": (False,),
    "swa_window_size": (),
    "target_hidden_size": (),
    "use_aux_hidden_state": (True,),
    "use_gemma_norm": (False,),
    "use_hc": (False,),
    "use_swa": (False,),
}
_DSPARK_FOREIGN_KEYS = {
    key: harmless for key, harmless in _FOREIGN_KEYS.items() if key not in ("draft_vocab_size", "sample_from_anchor")
} | {"markov_head_type": ("vanilla",), "projector_type": ("dspark",)}


@dataclass(frozen=True)
class ConvolutionConfig:
    kernel_size: int
    group_size: int


@dataclass(frozen=True)
class MarkovConfig:
    rank: int
    outputs: int  # how many tokens it scores


@dataclass(frozen=True)
class DrafterConfig:
    """DFlash 2 has a convolution and a selector, DSpark a Markov head, and DFlash none of them."""

    backbone: ModelConfig
    block_size: int  # the anchor and the mask tokens
    mask_token: int
    taps: tuple[int, ...]  # the target layers whose outputs it reads, counted from zero
    target_layers: int
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    convolution: ConvolutionConfig | None = None
    selector_rank: int | None = None
    candidates: int = 16
    markov: MarkovConfig | None = None
    first_row: int = 1  # the row of a block that predicts the first draft token; row 0 is the anchor's
    # Of a drafter that was carried over from another model, and so sees its target's tables through projections.
    target_hidden_size: int | None = None

    @property
    def window(self) -> int | None:
        """How far back any layer attends, unless one attends to everything."""
        windows = [layer.window for layer in self.backbone.layers]
        return None if None in windows else max(filter(None, windows))

    @property
    def carried(self) -> bool:
        return self.target_hidden_size is not None

    @property
    def target_width(self) -> int:
        return self.target_hidden_size or self.backbone.hidden_size

    @property
    def drafts(self) -> int:
        """The number of draft tokens that one block gives."""
        return self.block_size - self.first_row

    @classmethod
    def parse(cls, fields: Fields) -> Self:
        fields = fields.with_section("dflash_config")
        names = fields.get("architectures", list, [])
        kind = next((kind for name, kind in _KINDS.items() if names == [name]), None)
        for key, harmless in (_DSPARK_FOREIGN_KEYS if kind == "dspark" else _FOREIGN_KEYS).items():
            if key in fields.values and fields.values[key] not in harmless:
                fields.fail(key, "is not implemented; use a drafter without it", UnsupportedError)
        if not kind:
            fields.fail("architectures", f"is {names}; a drafter is one of {', '.join(_KINDS)}")

        # The layers are Qwen3's whatever the target's family.
        backbone = ModelConfig.parse(Fields(fields.values | {"model_type": "qwen3"}, fields.source))
        layers = [replace(layer, causal=fields.get("is_causal", bool, bool(layer.window))) for layer in backbone.layers]
        block_size = fields.get("block_size", int, 16)
        mask_token = fields.get("mask_token_id", int)
        if not 2 <= block_size <= MAX_BLOCK_SIZE:
            fields.fail("block_size", f"must be from 2 to {MAX_BLOCK_SIZE}, not {block_size}")
        if not 0 <= mask_token < backbone.vocab_size:
            fields.fail("mask_token_id", f"must be from 0 to {backbone.vocab_size - 1}, not {mask_token}")
        target_layers = fields.positive("num_target_layers", int)
        cap = fields.get("final_logit_softcapping", float, 0)
        config = cls(
            backbone=replace(backbone, layers=tuple(layers)),
            block_size=block_size,
            mask_token=mask_token,
            taps=_taps(fields, target_layers),
            target_layers=target_layers,
            embedding_scale=fields.positive("input_embedding_scale", float, 1),
            logit_scale=fields.positive("output_multiplier", float, 1),
            logit_cap=cap if cap > 0 else None,
            candidates=min(cls.candidates, backbone.vocab_size),
            target_hidden_size=fields.section("dflash2").optional("target_hidden_size", int),
        )
        if kind == "dflash":
            return config
        if kind == "dspark":
            outputs = fields.positive("draft_vocab_size", int, backbone.vocab_size)
            markov = MarkovConfig(fields.positive("markov_rank", int), outputs)
            return replace(config, markov=markov, first_row=int(not fields.get("sample_from_anchor", bool, True)))

        group_size = fields.positive("conv_group_size", int)
        candidates = fields.positive("selector_top_k", int)
        if backbone.hidden_size % group_size:
            fields.fail("conv_group_size", f"is {group_size}, and must divide the hidden size {backbone.hidden_size}")
        if candidates > backbone.vocab_size:
            fields.fail("selector_top_k", f"is {candidates}, more than the vocabulary's {backbone.vocab_size} tokens")
        return replace(
            config,
            convolution=ConvolutionConfig(fields.positive("conv_kernel_size", int), group_size),
            selector_rank=fields.positive("selector_rank", int),
            candidates=candidates,
        )


def _taps(fields: Fields, target_layers: int) -> tuple[int, ...]:
    taps = fields.get("target_layer_ids", list)
    if not taps or not all(is_kind(tap, int) and 0 <= tap < target_layers for tap in taps):
        fields.fail("target_layer_ids", f"must list layers from 0 to {target_layers - 1}, not {taps}")
    if len(set(taps)) != len(taps):
        fields.fail("target_layer_ids", f"must name each layer once, not {taps}")
    return tuple(taps)
