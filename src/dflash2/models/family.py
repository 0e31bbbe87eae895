"""What a model family says about its checkpoints. The base class reads a Llama, and a family overrides what differs."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

from dflash2.backends.base import Activation
from dflash2.errors import UnsupportedError
from dflash2.models.rotary import RopeSpec, YarnScaling
from dflash2.models.spec import AttentionSpec, ExpertsSpec, GatedDeltaSpec, LayerSpec, MlpSpec, ModelConfig, NormSpec
from dflash2.util.fields import Fields, quoted
from dflash2.weights.matrix import Weight

Shape = tuple[int, ...]

# The keys that scale and cap logits. A drafter uses its target's LM head, so it has them too.
LOGIT_KEYS = ("output_multiplier", "final_logit_softcapping")

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu"}


class Source(NamedTuple):
    """The stored tensors that one parameter is made from."""

    names: Sequence[str]
    shape: Callable[[Shape], Shape] = lambda shape: shape  # of each, given the parameter's
    convert: Callable[..., Weight] = lambda stored: stored


class Published(NamedTuple):
    """A drafter on the hub, and the model that it was made for."""

    model: str
    drafter: str
    width: int | None = None  # the model's hidden size, if the drafter is a good one to carry over to other models
    thinking: bool = True  # whether it was trained with the model's thinking on
    gguf: str | None = None  # a quantised copy of the drafter, which a quantised model gets


class Family:
    """Reads one config.json. Raise `UnsupportedError` for a setting that is left out, so that transformers runs it."""

    model_type: ClassVar[str]
    defaults: ClassVar[Mapping[str, Any]] = {}  # transformers' values for keys that are missing; a null is not missing
    default_rope_theta = 10_000.0
    fixed: ClassVar[Mapping[str, Any]] = {}  # keys that transformers ignores, with the values that it acts on
    multimodal = False  # its keys may stand in a `text_config`, beside a vision tower's
    activation_key = "hidden_act"
    partial_rope = 0.0  # the default of `partial_rotary_factor`, if the family heeds that key
    eps_key = "rms_norm_eps"
    centred_norms = False  # the norms around its sublayers multiply by 1 + weight
    falls_back_on_unexpected_tensors = False  # to the transformers backend, which may know them

    # Patterns in the names of the decoder's parameters, each with what a checkpoint may have in its place.
    renames: ClassVar[Sequence[tuple[str, str]]] = ()
    unused_tensors = r"rotary_emb\.inv_freq$"  # a pattern

    published: ClassVar[Sequence[Published]] = ()  # for each model, the best drafter first
    vocab_sizes: ClassVar[Collection[int]] = ()  # by which a model with this family's tokenizer is known
    # If its makers store drafters in a layout of their own: its `model_type`, and the tensors with other names.
    drafter_model_type: ClassVar[str | None] = None
    drafter_names: ClassVar[Mapping[str, str]] = {}

    def __init__(self, config: Fields) -> None:
        stated = config.text_model() if self.multimodal else config
        self.fields = fields = Fields({**self.defaults, **stated.with_nulls, **self.fixed}, config.source)
        self.depth = fields.positive("num_hidden_layers", int)
        self.hidden_size = fields.positive("hidden_size", int)
        self.eps = fields.positive(self.eps_key, float, 1e-6)

    def config(self) -> ModelConfig:
        layers = tuple(self.layers())
        positions = self.fields.positive("max_position_embeddings", int)
        for mixer in (layer.mixer for layer in layers):
            if (
                isinstance(mixer, AttentionSpec)
                and mixer.rope
                and isinstance(scaling := mixer.rope.scaling, YarnScaling)
            ):
                positions = max(positions, int(scaling.factor * scaling.original_positions))
        return ModelConfig(
            self.fields.positive("vocab_size", int), self.hidden_size, positions, layers, NormSpec(self.eps)
        )

    def layers(self) -> list[LayerSpec]:
        return [self.layer(self.attention())] * self.depth

    def layer(self, mixer: AttentionSpec | GatedDeltaSpec, experts: ExpertsSpec | None = None) -> LayerSpec:
        return LayerSpec(
            mixer, experts or self.mlp(), NormSpec(self.eps, "centred" if self.centred_norms else "stored")
        )

    def attention(self) -> AttentionSpec:
        """Causal, with RoPE and without a window."""
        fields = self.fields
        heads = fields.positive("num_attention_heads", int)
        kv_heads = fields.positive("num_key_value_heads", int, heads)
        if heads % kv_heads:
            fields.fail("num_key_value_heads", f"is {kv_heads}, and must divide the {heads} attention heads")
        head_dim = fields.positive("head_dim", int, self.hidden_size // heads)
        if head_dim % 2:
            fields.fail("head_dim", f"must be even, not {head_dim}")
        bias = fields.get("attention_bias", bool, False)
        return AttentionSpec(
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5,
            rope=self.rope(head_dim),
            qkv_bias=bias,
            output_bias=bias,
        )

    def rope(self, head_dim: int) -> RopeSpec:
        return RopeSpec.parse(self.fields, head_dim, self.default_rope_theta, partial=self.partial_rope)

    def mlp(self, size_key: str = "intermediate_size") -> MlpSpec:
        fields = self.fields
        if (stated := fields.get(self.activation_key, str, "silu")) not in _ACTIVATIONS:
            fields.fail(
                self.activation_key, f"is {stated!r}, and not one of {', '.join(_ACTIVATIONS)}", UnsupportedError
            )
        return MlpSpec(fields.positive(size_key, int), _ACTIVATIONS[stated], fields.get("mlp_bias", bool, False))

    def expert_counts(self, count_key: str, active_key: str = "num_experts_per_tok") -> tuple[int, int]:
        count = self.fields.positive(count_key, int)
        if (active := self.fields.positive(active_key, int)) > count:
            self.fields.fail(active_key, f"is {active}, more than the {count} experts")
        return count, active

    def variant(self, changes: Mapping[str, Any]) -> Self:
        """This family with other values of some keys, for the layers that differ from the rest."""
        other = copy.copy(self)
        other.fields = Fields({**self.fields.values, **changes}, self.fields.source)
        return other

    def per_layer(self, key: str, usual: list[Any]) -> list[Any]:
        if len(values := self.fields.get(key, list, usual)) != self.depth:
            self.fields.fail(key, f"has {len(values)} entries, and needs one for each of the {self.depth} layers")
        return values

    def require(self, **implemented: Collection[Any]) -> None:
        """Each key that is stated must have one of its `implemented` values."""
        for key, values in implemented.items():
            if key in self.fields.values and self.fields.values[key] not in values:
                self.fields.fail(
                    key, f"is {quoted(self.fields.values[key])}, which is not implemented", UnsupportedError
                )

    def layers_of_type(self, kind: str, usual: Collection[int]) -> list[bool]:
        """For each layer, whether `layer_types` gives it as `kind`. Without that key, the `usual` layers are."""
        fields = self.fields
        kinds = self.per_layer(
            "layer_types", [kind if index in usual else "full_attention" for index in range(self.depth)]
        )
        for each in kinds:
            if each not in ("full_attention", kind):
                fields.fail("layer_types", f"holds {each!r}, which is not implemented", UnsupportedError)
        return [each == kind for each in kinds]

    def switched_window(self) -> int | None:
        """The `sliding_window`, in the families where `use_sliding_window` turns it on."""
        used = self.fields.get("use_sliding_window", bool, False) and "sliding_window" in self.fields.values
        return self.fields.positive("sliding_window", int) if used else None

    def windowed(self, window: int | None, usual: Collection[int]) -> list[AttentionSpec]:
        """Each layer's attention. The sliding layers, which by default are the `usual` ones, get the `window`."""
        sliding = self.layers_of_type("sliding_attention", usual if window else ())
        if any(sliding) and not window:
            self.fields.fail("layer_types", "has sliding layers; also set `use_sliding_window` and `sliding_window`")
        attention = self.attention()
        return [replace(attention, window=window) if slides else attention for slides in sliding]

    def source(self, name: str, is_stored: Callable[[str], bool]) -> Source | None:
        """The tensors that the decoder's parameter `name` is made from, if it is not simply stored."""
        return None

    @staticmethod
    def drafter_config(fields: Fields) -> dict[str, Any]:
        """The config of a drafter of `drafter_model_type`, in the layout of DFlash's authors."""
        return dict(fields.values)

    @staticmethod
    def gguf_drafter_defaults(target: Fields) -> dict[str, Any]:
        """The settings that llama.cpp's converter leaves out of a drafter for this `target`."""
        return {}
