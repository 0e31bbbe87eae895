"""Other projects' drafter configs, translated into the authors' layout."""

from collections.abc import Mapping
from typing import Any

from dflash2.config.training import ARCHITECTURES
from dflash2.errors import UnsupportedError
from dflash2.models.families import FAMILIES, find_family
from dflash2.models.family import LOGIT_KEYS, Family
from dflash2.util.fields import Fields, is_kind

SPECULATORS_KEY = "speculators_model_type"

_SELECTOR_DEFAULTS = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}


def is_drafter(fields: Fields) -> bool:
    marked = any(key in fields.values for key in ("dflash_config", "target_layer_ids", SPECULATORS_KEY))
    return marked or family_with_layout(fields) is not None


def family_with_layout(fields: Fields) -> type[Family] | None:
    """The family in whose own layout a drafter is stored, if it is in one."""
    stated = fields.values.get("model_type")
    return next((each for each in FAMILIES.values() if stated and each.drafter_model_type == stated), None)


def in_authors_layout(fields: Fields, target: Fields) -> Fields:
    """The `target`'s config supplies what the other layouts leave out."""
    if SPECULATORS_KEY in fields.values:
        values = _from_speculators(fields)
    elif family := family_with_layout(fields):
        values = family.drafter_config(fields)
    else:
        if "num_target_layers" not in fields.with_section("dflash_config").values:  # NVIDIA's drafters leave it out
            fields = with_settings(fields, {"num_target_layers": target.values.get("num_hidden_layers")})
        return _with_gemma_scale(fields, target)
    borrowed = {key: target.values.get(key) for key in ("vocab_size", *LOGIT_KEYS)}
    borrowed["num_target_layers"] = target.values.get("num_hidden_layers")
    sliding = "sliding_attention" in Fields(values, fields.source).get("layer_types", list, [])
    return Fields(borrowed | values | {"model_type": "qwen3", "use_sliding_window": sliding}, fields.source)


def from_gguf(fields: Fields, target: Fields) -> Fields:
    """A GGUF drafter does not record its target's depth. If `target` lacks it too, it follows from the taps."""
    taps = fields.section("dflash_config").get("target_layer_ids", list, [0])
    depth = target.get("num_hidden_layers", int, max(taps) + 2)
    values = fields.values | {"num_target_layers": depth}
    if family := find_family(target.get("model_type", str, "")):
        stated = fields.with_section("dflash_config").values
        values |= {key: value for key, value in family.gguf_drafter_defaults(target).items() if key not in stated}
    return Fields(values, fields.source)


def with_vocab_size(fields: Fields, size: int) -> Fields:
    """For a target with more or fewer embedding rows. A mask token that is cut off gives way to the last token."""
    stated = fields.with_section("dflash_config").values
    changes = {"vocab_size": size, "mask_token_id": min(stated["mask_token_id"], size - 1)}
    if stated.get("draft_vocab_size") == stated["vocab_size"]:
        changes["draft_vocab_size"] = size
    return with_settings(fields, changes)


def with_settings(fields: Fields, changes: Mapping[str, Any]) -> Fields:
    """Each key changes wherever it is stated, at the top level or in `dflash_config`. None removes it."""
    nested = fields.section("dflash_config").values
    top = {key: value for key, value in changes.items() if key in fields.values or key not in nested}
    nested = Fields({key: changes.get(key, value) for key, value in nested.items()}, fields.source).values
    return Fields(fields.values | top | {"dflash_config": nested}, fields.source)


def _with_gemma_scale(fields: Fields, target: Fields) -> Fields:
    """The authors' Gemma drafters state no scale, and their MLX loop and llama.cpp give them Gemma's own.

    A drafter that was trained here has a `dflash2` key, and sees the bare table.
    """
    stated = fields.with_section("dflash_config").values
    is_gemma = target.get("model_type", str, "").startswith("gemma")
    if not is_gemma or "input_embedding_scale" in stated or "dflash2" in stated:
        return fields
    return with_settings(fields, {"input_embedding_scale": fields.positive("hidden_size", int) ** 0.5})


def _from_speculators(fields: Fields) -> dict[str, Any]:
    kind = fields.get(SPECULATORS_KEY, str)
    if kind not in ARCHITECTURES:
        fields.fail(SPECULATORS_KEY, f"is {kind!r}; only {', '.join(ARCHITECTURES)} are implemented", UnsupportedError)
    states = fields.get("aux_hidden_state_layer_ids", list)
    if not states or not all(is_kind(state, int) and state > 0 for state in states):
        fields.fail("aux_hidden_state_layer_ids", f"must list layers counted from 1, not {states}")
    stack = fields.get("transformer_layer_config", dict)
    consumed = (SPECULATORS_KEY, "aux_hidden_state_layer_ids", "transformer_layer_config", "speculators_config")
    values = {key: value for key, value in (stack | fields.values).items() if key not in consumed}
    if kind == "dspark":
        values.setdefault("sample_from_anchor", False)
    else:
        values.pop("draft_vocab_size", None)  # it sizes the drafter's own LM head: see `DrafterFiles.own_head`
    if values.get("target_hidden_size") == stack.get("hidden_size"):
        values.pop("target_hidden_size", None)
    # Otherwise sliding layers are causal and full ones are not, which is also the authors' default.
    if fields.get("sliding_window_non_causal", bool, kind == "dflash2"):
        values["is_causal"] = False
    values["architectures"] = [ARCHITECTURES[kind]]
    values["target_layer_ids"] = [state - 1 for state in states]
    return {"block_size": 8} | (_SELECTOR_DEFAULTS if kind == "dflash2" else {}) | values
