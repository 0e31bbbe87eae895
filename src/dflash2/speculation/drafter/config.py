"""A drafter's settings, from a config.json in the layout of DFlash's authors."""

from dataclasses import dataclass, replace
from typing import Self

from dflash2.config.options import MAX_WIDTH
from dflash2.config.training import ARCHITECTURES
from dflash2.errors import UnsupportedError
from dflash2.models.families.qwen3 import Qwen3
from dflash2.models.layer import ConvolutionConfig
from dflash2.models.spec import AttentionSpec, MlpSpec, ModelConfig
from dflash2.speculation.heads.base import Head, HeadConfig
from dflash2.speculation.heads.markov import MarkovHead
from dflash2.speculation.heads.selector import Selector
from dflash2.util.fields import Fields, is_kind

HEADS: dict[str, type[Head]] = {"dflash2": Selector, "dflash": Head, "dspark": MarkovHead}  # by architecture

_BY_CLASS = {name: architecture for architecture, name in ARCHITECTURES.items()} | {"Qwen3DSparkModel": "dspark"}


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
        names = fields.get("architectures", list, [])
        architecture = next((each for name, each in _BY_CLASS.items() if names == [name]), None)
        head_type = HEADS[architecture] if architecture else Head
        for key, harmless in head_type.unsupported_keys.items():
            if key in fields.values and fields.values[key] not in harmless:
                fields.fail(key, "is not implemented; use a drafter without it", UnsupportedError)
        if not architecture:
            fields.fail("architectures", f"is {names}; a drafter is one of {', '.join(_BY_CLASS)}")

        backbone = _backbone(fields)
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
        )


def _backbone(fields: Fields) -> ModelConfig:
    """The layers are Qwen3's, whatever the target's family. By default, only the sliding ones are causal."""
    config = Qwen3(fields).config()
    mixers = [
        replace(each, causal=fields.get("is_causal", bool, bool(each.window))) for each in config.attention_layers
    ]
    return replace(config, layers=tuple(replace(config.layers[0], mixer=mixer) for mixer in mixers))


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
