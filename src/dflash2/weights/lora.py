"""A LoRA adapter from PEFT or mlx-lm, merged into its base model's weights as they are read."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dflash2.errors import DFlash2Error, UnsupportedError, first_line
from dflash2.util.fields import Fields, is_kind, quoted
from dflash2.weights.base import OTHER_PARTS, StoredWeights, first_few
from dflash2.weights.hub import ADAPTER_CONFIG
from dflash2.weights.matrix import Weight
from dflash2.weights.safetensors import WeightFiles

_MERGE_WITH_PEFT = "Merge it with PEFT's merge_and_unload(), and load the saved result"
_FUSE_WITH_MLX = "Merge it with `mlx_lm.fuse`, and load the saved result"
_MLX_PARTS = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}

_HEAD = "lm_head.weight"
_EMBEDDING = "embed_tokens.weight"
_MERGED_KEYS = (
    *("peft_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "rank_pattern", "alpha_pattern"),
    *("use_rslora", "use_dora", "fan_in_fan_out", "init_lora_weights", "trainable_token_indices"),
    "ensure_weight_tying",
)
# These only steer training, or say which tensors the adapter has. Any other key that is set may change the maths.
_HARMLESS_KEYS = (
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "bias", "lora_bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("modules_to_tie", "target_modules_to_tie", "megatron_core", "qalora_group_size", "eva_config", "loftq_config"),
    "runtime_config",
)
# The others, such as PiSSA, OLoRA and LoftQ, also change the base weights, and that change is not saved.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal", "nora")
_PART = re.compile(
    r"(.+)\.(lora_[AB](?=\.weight$)|lora_embedding_[AB]$|lora_B\.bias$|lora_magnitude_vector|trainable_tokens_delta$)"
)
_WRAPPER = re.compile(r"(?<=\.)(base_layer|token_adapter|modules_to_save)\.")


class Adapter:
    """What an adapter changes in each of the base's tensors. The result computes what the adapter does in PEFT."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        config = Fields.read(folder / ADAPTER_CONFIG)
        self._is_mlx = "lora_parameters" in config.values
        self.config = config = _from_mlx(config) if self._is_mlx else config
        if (kind := config.get("peft_type", str, "LORA")) != "LORA":
            config.fail(
                "peft_type", f"is {quoted(kind)}, and only LORA is merged. {_MERGE_WITH_PEFT}", UnsupportedError
            )
        for key, value in config.values.items():
            unknown = value and key not in (*_MERGED_KEYS, *_HARMLESS_KEYS)
            if unknown or (key == "init_lora_weights" and value not in _PLAIN_INITIALISATIONS):
                config.fail(key, f"is {quoted(value)}, which is not implemented. {_MERGE_WITH_PEFT}", UnsupportedError)
        weights = folder / ("adapters.safetensors" if self._is_mlx else "adapter_model.safetensors")
        if not weights.exists():
            raise DFlash2Error(
                f"{folder} has no {weights.name}. An adapter_model.bin is a pickle, and is never loaded: "
                "save the adapter as safetensors."
            )
        self.files = WeightFiles([weights])
        self._parts: dict[str, dict[str, str]] = {}  # for each changed tensor, the stored name of each part by role
        self._modules: dict[str, str] = {}  # and its module's full name, which the config's patterns match
        for stored in self.files.names:
            name = _WRAPPER.sub("", stored.removeprefix("base_model.model."))
            role = "whole"
            if self._is_mlx:
                name = _mlx_name(name, self.files.shape(stored), folder)
            if part := _PART.match(name):
                role = part[2]
                name = part[1] + (".bias" if role == "lora_B.bias" else ".weight")
                self._modules[_key(name)] = part[1]
            if not OTHER_PARTS.match(name) and ".original_module." not in name:
                self._parts.setdefault(_key(name), {})[role] = stored

    @property
    def vocab_size(self) -> int | None:
        """The rows of the adapter's own embedding table or LM head, which it has if tokens were added."""
        return next((shape[0] for name in (_EMBEDDING, _HEAD) if (shape := self.saved_shape(name))), None)

    def changes(self, name: str) -> bool:
        return _key(name) in self._parts

    def saved_shape(self, name: str) -> tuple[int, ...] | None:
        stored = self._parts.get(_key(name), {}).get("whole")
        return self.files.shape(stored) if stored else None

    def tie_head(self) -> None:
        """Where a base has tied embeddings, apply their change to the LM head too, in the two cases where PEFT does."""
        parts = self._parts.get(_EMBEDDING, {})
        if parts and ("trainable_tokens_delta" in parts or self.config.get("ensure_weight_tying", bool, False)):
            self._parts[_HEAD] = parts
            self._modules[_HEAD] = self._modules.get(_EMBEDDING, "")

    def check(self, names: Iterable[str]) -> None:
        """Refuse an adapter with tensors that belong to none of the base's."""
        if unused := sorted(self._parts.keys() - set(map(_key, names))):
            stored = [name for key in unused for name in self._parts[key].values()]
            raise UnsupportedError(
                f"The adapter in {self.folder} has tensors that fit none of its base model's: {first_few(stored, 3)}. "
                f"Check `base_model_name_or_path`. If that is right: {_MERGE_WITH_PEFT}."
            )

    def merged(self, name: str, base: Tensor) -> Tensor:
        """The base's tensor with the adapter's change, in float32."""
        stored = self._parts[_key(name)]
        parts = {role: self.files.read_floats(each).float() for role, each in stored.items()}
        if self._is_mlx:
            parts = {role: part.t() for role, part in parts.items()}
        try:
            return self._merge(self._modules.get(_key(name), ""), parts.pop("whole", base.float()), parts)
        except (RuntimeError, LookupError, TypeError, re.error) as error:
            raise DFlash2Error(
                f"The adapter in {self.folder} does not fit {name} of its base model ({first_line(error)}). "
                f"Check `base_model_name_or_path` in {ADAPTER_CONFIG}, and that the adapter is whole."
            ) from None

    def merge_into(self, model: Any) -> None:
        """Merge the adapter into a model that transformers has loaded."""
        if self.vocab_size:
            model.resize_token_embeddings(self.vocab_size, mean_resizing=False)
        if model.get_input_embeddings().weight is model.get_output_embeddings().weight:
            self.tie_head()
        names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
        self.check(names)
        for name in filter(self.changes, names):
            base = model.get_parameter(name).data
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, torch.nn.Parameter(self.merged(name, base).to(base.dtype)))

    def _merge(self, module: str, weight: Tensor, parts: dict[str, Tensor]) -> Tensor:
        if not parts:
            return weight
        if "trainable_tokens_delta" in parts:  # despite their name, they are whole rows
            tokens = self.config.values["trainable_token_indices"]
            if isinstance(tokens, dict):
                tokens = {module.endswith(ending): each for ending, each in tokens.items()}[True]
            return weight.index_copy(0, torch.tensor(tokens), parts["trainable_tokens_delta"])
        if "lora_B.bias" in parts:
            return weight + self._scale(module) * parts["lora_B.bias"]
        kind = "lora_embedding" if "lora_embedding_A" in parts else "lora"
        # An embedding table and GPT-2's Conv1D are [inputs, outputs].
        transposed = kind == "lora_embedding" or (
            self.config.get("fan_in_fan_out", bool, False) and not module.endswith("lm_head")
        )
        weight = weight.T if transposed else weight
        weight = weight.addmm(parts[f"{kind}_B"], parts[f"{kind}_A"], alpha=self._scale(module))
        if self.config.get("use_dora", bool, False):
            weight *= (parts["lora_magnitude_vector"] / weight.norm(dim=1))[:, None]
        return (weight.T if transposed else weight).contiguous()

    def _scale(self, module: str) -> float:
        def setting(key: str, patterns: str) -> float:
            by_pattern = self.config.get(patterns, dict, {})
            matches = (value for each, value in by_pattern.items() if re.fullmatch(rf"(.*\.)?({each})", module))
            value = next(matches, self.config.values.get(key, 8))
            if not is_kind(value, float) or (key == "r" and value <= 0):
                self.config.fail(key, f"and `{patterns}` must hold numbers above zero, not {quoted(value)}")
            return value

        rank = setting("r", "rank_pattern")
        stabilised = self.config.get("use_rslora", bool, False)
        return setting("lora_alpha", "alpha_pattern") / (math.sqrt(rank) if stabilised else rank)


class MergedWeights(StoredWeights):
    """A changed tensor keeps its float type. A quantised one becomes floats, since rounding would erase the change."""

    def __init__(self, base: StoredWeights, adapter: Adapter) -> None:
        self._base = base
        self._adapter = adapter
        self._sources = {name: name for name in base.names}
        embedding = next((name for name in base.names if _key(name) == _EMBEDDING), None)
        if embedding and _HEAD not in map(_key, base.names):
            adapter.tie_head()
            if adapter.changes(_HEAD) or adapter.changes(embedding):
                self._sources[_HEAD] = embedding
        self.quantisation = base.quantisation
        self.size = self.size_of(self.names)

    @property
    def names(self) -> Collection[str]:
        return self._sources.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return self._adapter.saved_shape(name) or self._base.shape(self._sources[name])

    def dtype(self, name: str) -> torch.dtype | None:
        return self._base.dtype(self._sources[name])

    def size_of(self, names: Iterable[str]) -> int:
        return sum(
            math.prod(self.shape(name)) * (self.dtype(name) or torch.float32).itemsize
            if self._adapter.changes(name)
            else self._base.size_of([self._sources[name]])
            for name in names
        )

    def read(self, name: str) -> Weight:
        if not self._adapter.changes(name):
            return self._base.read(self._sources[name])
        return self._adapter.merged(name, self._base.read_floats(self._sources[name])).to(self.dtype(name))

    def check(self, expected: Mapping[str, tuple[int, ...]], *, ignore: Collection[str] = ()) -> None:
        self._adapter.check(self.names)
        super().check(expected, ignore=ignore)

    def _mismatch(self, faults: str) -> str:
        return f"With the adapter in {self._adapter.folder}: {self._base._mismatch(faults)}"


def _from_mlx(config: Fields) -> Fields:
    """As PEFT's config. mlx-lm states the scale itself, whatever the rank."""
    if (kind := config.get("fine_tune_type", str, "lora")) not in ("lora", "dora"):
        config.fail("fine_tune_type", f"is {quoted(kind)}. {_FUSE_WITH_MLX}", UnsupportedError)
    scale = config.section("lora_parameters").get("scale", float)
    values = {
        "base_model_name_or_path": config.get("model", str),
        "use_dora": kind == "dora",
        "r": 1,
        "lora_alpha": scale,
    }
    return Fields(values, config.source)


def _mlx_name(name: str, shape: tuple[int, ...], folder: Path) -> str:
    """PEFT's name for a tensor of an MLX adapter, which stores its factors transposed."""
    module, _, part = name.rpartition(".")
    if part not in _MLX_PARTS or len(shape) > 2 or "embed" in module:
        raise UnsupportedError(
            f"The MLX adapter in {folder} changes {name}, which is not implemented. {_FUSE_WITH_MLX}."
        )
    return f"{module}.{_MLX_PARTS[part]}"


def _key(name: str) -> str:
    """A tensor's name without the prefixes that depend on which transformers class held the model."""
    return re.sub(r"^((language_)?model\.|transformer\.)+", "", name)
