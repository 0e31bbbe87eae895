"""What each layer of a decoder is made of, and how each family's config.json says so."""

from dataclasses import dataclass, replace
from typing import Literal

from dflash2.errors import UnsupportedError
from dflash2.util.fields import Fields, is_kind, quoted


@dataclass(frozen=True)
class Visibility:
    """A layer's attention mask: whether it is causal, and its sliding window, in positions."""

    causal: bool = True
    window: int | None = None


@dataclass(frozen=True)
class LayerSpec(Visibility):
    """The defaults are a Llama layer. Sizes are the same in all layers, and stand in `ModelConfig`."""

    mixer: Literal["attention", "gated_delta"] = "attention"
    rope: bool = True
    post_norm_eps: float | None = None  # of the norms between each sublayer and the residual, if it has them
    feed_forward: Literal["mlp", "experts"] = "mlp"


def llama_layers(fields: Fields) -> list[LayerSpec]:
    return [LayerSpec()] * _depth(fields)


def qwen_layers(fields: Fields) -> list[LayerSpec]:
    """With `use_sliding_window`, the layers from `max_window_layers` on slide."""
    window = _qwen_window(fields)
    first = fields.get("max_window_layers", int, 28) if window else _depth(fields)
    sliding = _layers_of_type(fields, "sliding_attention", usual=range(first, _depth(fields)))
    if any(sliding) and not window:
        fields.fail("layer_types", "has sliding layers; also set `use_sliding_window` and `sliding_window`")
    return [LayerSpec(window=window if slides else None) for slides in sliding]


def qwen_moe_layers(fields: Fields) -> list[LayerSpec]:
    """Every `decoder_sparse_step`th layer has experts, except the `mlp_only_layers`. A window applies to all."""
    step = fields.positive("decoder_sparse_step", int, 1)
    mlp_only = fields.get("mlp_only_layers", list, [])
    dense = LayerSpec(window=_qwen_window(fields))
    sparse = replace(dense, feed_forward="experts") if expert_count(fields) else dense
    return [dense if (index + 1) % step or index in mlp_only else sparse for index in range(_depth(fields))]


def hybrid_layers(fields: Fields) -> list[LayerSpec]:
    """Gated DeltaNet, with attention in every `full_attention_interval`th layer."""
    interval = fields.positive("full_attention_interval", int, 4)
    usual = [index for index in range(_depth(fields)) if (index + 1) % interval]
    recurrent = _layers_of_type(fields, "linear_attention", usual)
    if all(recurrent):
        fields.fail("layer_types", "has no full_attention, which is not implemented", UnsupportedError)
    return [LayerSpec(mixer="gated_delta" if recurs else "attention") for recurs in recurrent]


def hybrid_moe_layers(fields: Fields) -> list[LayerSpec]:
    return [replace(layer, feed_forward="experts") for layer in hybrid_layers(fields)]


def muse_layers(fields: Fields) -> list[LayerSpec]:
    """Sliding layers with RoPE. Every fourth layer, counted back from the last, has neither a window nor RoPE."""
    depth = _depth(fields)
    local = [index for index in range(depth) if (depth - 1 - index) % 4]
    sliding = _layers_of_type(fields, "sliding_attention", usual=local)
    window = fields.positive("sliding_window", int, 2048)
    eps = fields.positive("post_norm_eps", float, 1e-8)
    # As in transformers, an entry only switches RoPE on or off. The base is `rope_theta`.
    thetas = fields.get("layer_rope_theta", list, [int(index in local) for index in range(depth)])
    if len(thetas) != depth or not all(is_kind(theta, float) for theta in thetas):
        fields.fail("layer_rope_theta", f"must hold a number for each of the {depth} layers, not {quoted(thetas)}")
    return [
        LayerSpec(window=window if slides else None, rope=bool(theta), post_norm_eps=eps)
        for slides, theta in zip(sliding, thetas, strict=True)
    ]


def smollm3_layers(fields: Fields) -> list[LayerSpec]:
    """Every `no_rope_layer_interval`th layer has no RoPE. Despite its name, `no_rope_layers` is 1 where there is."""
    depth = _depth(fields)
    interval = fields.positive("no_rope_layer_interval", int, 4)
    ropes = fields.get("no_rope_layers", list, [(index + 1) % interval for index in range(depth)])[:depth]
    if len(ropes) != depth or not all(isinstance(each, int) for each in ropes):
        fields.fail("no_rope_layers", f"must hold 0 or 1 for each of the {depth} layers, not {quoted(ropes)}")
    window = _qwen_window(fields)
    sliding = _layers_of_type(fields, "sliding_attention", [at for at in range(depth) if window and not ropes[at]])
    if any(sliding) and not window:
        fields.fail("layer_types", "has sliding layers; also set `use_sliding_window` and `sliding_window`")
    return [
        LayerSpec(window=window if slides else None, rope=bool(rope))
        for slides, rope in zip(sliding, ropes, strict=True)
    ]


def expert_count(fields: Fields) -> int:
    """Qwen publishes `num_experts`, and transformers saves it as `num_local_experts`."""
    return fields.get("num_local_experts" if "num_local_experts" in fields.values else "num_experts", int)


def _depth(fields: Fields) -> int:
    return fields.positive("num_hidden_layers", int)


def _qwen_window(fields: Fields) -> int | None:
    sliding = fields.get("use_sliding_window", bool, False) and "sliding_window" in fields.values
    return fields.positive("sliding_window", int) if sliding else None


def _layers_of_type(fields: Fields, kind: str, usual: range | list[int]) -> list[bool]:
    """For each layer, whether `layer_types` gives it as `kind` and not full attention. The `usual` ones by default."""
    depth = _depth(fields)
    kinds = fields.optional("layer_types", list)
    if kinds is None:
        return [index in usual for index in range(depth)]
    if len(kinds) != depth:
        fields.fail("layer_types", f"has {len(kinds)} entries, and needs one for each of the {depth} layers")
    for each in kinds:
        if each not in ("full_attention", kind):
            fields.fail("layer_types", f"holds {each!r}, which is not implemented", UnsupportedError)
    return [each == kind for each in kinds]
