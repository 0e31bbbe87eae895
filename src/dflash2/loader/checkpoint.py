"""A model or a drafter on disk: a folder in the transformers layout, a LoRA adapter's folder, or a GGUF file."""

import hashlib
import re
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path

from dflash2.chat.gguf_tokenizer import GgufVocabulary
from dflash2.chat.tokenizer import Tokenizer
from dflash2.errors import DFlash2Error, UnsupportedError
from dflash2.loader.drafter_gguf import DrafterGguf
from dflash2.models.families import GGUF_LAYOUTS, family_of
from dflash2.models.gguf.layout import GgufLayout
from dflash2.models.gguf.weights import GgufWeights
from dflash2.util.fields import Fields, is_kind, quoted
from dflash2.util.files import expanded
from dflash2.weights.base import StoredWeights, first_few
from dflash2.weights.gguf.files import GgufFiles
from dflash2.weights.hub import ADAPTER_CONFIG, base_models, is_local, locate
from dflash2.weights.lora import Adapter, MergedWeights
from dflash2.weights.quantised.mlx import MlxWeights, is_mlx_layout
from dflash2.weights.quantised.weights import read_quantised
from dflash2.weights.safetensors import WeightFiles

_QUANTISER_TENSOR = re.compile(
    r".*[._](weight_(global_)?scale\w*|scale_weight|weight_packed|weight_zero_point|qweight|qzeros|scales|SCB|absmax)"
)


class Checkpoint(ABC):
    """Opening one reads its config and no weights."""

    path: Path  # the folder, or the GGUF file; of a split GGUF, the first file
    config: Fields  # with the keys of a transformers config.json
    adapter: Adapter | None = None

    @property
    @abstractmethod
    def weights(self) -> StoredWeights:
        """Raises `UnsupportedError` for a quantisation that we cannot read."""

    @property
    @abstractmethod
    def quant_method(self) -> str | None:
        """The word gguf, or the quantiser that a folder declares, in its config or in a file beside it."""

    @property
    def is_gguf(self) -> bool:
        return self.quant_method == "gguf"

    @property
    def quantised(self) -> bool:
        return self.quant_method is not None

    @property
    def readable_weights(self) -> StoredWeights:
        """`weights`, or if their quantisation is unknown to us, the tensors as they are stored."""
        return self.weights

    @cached_property
    def obstacle(self) -> str | None:
        """Why our own decoder cannot run the model, if it cannot."""
        try:
            family_of(self.config).config()
            _ = self.weights
        except UnsupportedError as error:
            return str(error)
        return None

    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @abstractmethod
    def end_tokens(self) -> set[int]:
        """The tokens that end a reply, besides the tokenizer's own."""

    @abstractmethod
    def generation_config(self) -> Fields:
        """With the keys of a generation_config.json. It is empty if the files recommend nothing."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Identifies these very weights. A fine-tune or a quantised copy has another."""

    def norm_fingerprint(self) -> str | None:
        """A quantised copy has its original's. None for a quantisation that only transformers reads."""
        try:
            return self.weights.norm_fingerprint()
        except UnsupportedError:
            return None

    @abstractmethod
    def origins(self) -> list[str]:
        """The names that the files give for the model that they were converted from, most telling first."""

    def bases(self) -> list[str]:
        """The names that the files give for the model that this one was fine-tuned or converted from."""
        return []


class FolderCheckpoint(Checkpoint):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model_folder = path
        self.config = Fields.read(path / "config.json")

    @cached_property
    def files(self) -> WeightFiles:
        """The tensors as they are on disk, even if they are quantised in a way that we cannot read."""
        return WeightFiles.of_model(self.model_folder)

    @cached_property
    def weights(self) -> StoredWeights:
        if method := self.quant_method:
            return read_quantised(self.files, method, self.config, self.quantization_config)
        self.refuse_undeclared_quantisation()
        return MlxWeights(self.files) if is_mlx_layout(self.files) else self.files

    @property
    def readable_weights(self) -> StoredWeights:
        try:
            return self.weights
        except UnsupportedError:
            return self.files

    @property
    def quantization_config(self) -> Fields | None:
        """The quantiser's settings, from the top level or else the language model's section, as in transformers."""
        configs = (self.config, self.config.text_model())
        return next(
            (each.section("quantization_config") for each in configs if "quantization_config" in each.values), None
        )

    @cached_property
    def quant_method(self) -> str | None:
        settings = self.quantization_config
        if settings and (method := settings.optional("quant_method", str)):
            return method.lower()
        if "quantization" in self.config.values:
            return "mlx"
        if (self.model_folder / "hf_quant_config.json").exists():
            return "modelopt"
        return "a `quantization_config` that names no `quant_method`" if settings else None

    def refuse_undeclared_quantisation(self) -> None:
        """Without a config that explains them, codes would be taken for weights and their scales dropped."""
        suspects = [
            f"{name} ({self.files.stored_type(name)})"
            for name in self.files.names
            if _QUANTISER_TENSOR.fullmatch(name) or self._holds_codes(name)
        ]
        if suspects:
            raise UnsupportedError(
                f"{self.path} holds quantised tensors, and its config.json has no `quantization_config` to explain "
                f"them. Tensors that are scales, or not bf16, f16 or f32: {first_few(suspects, 3)}. "
                "Use the config that was saved with them, or an unquantised copy."
            )

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.path)

    def generation_config(self) -> Fields:
        """An adapter's own file comes before that of its base model."""
        own = Fields.read(self.path / "generation_config.json", required=False)
        return own if own.values else Fields.read(self.model_folder / "generation_config.json", required=False)

    def end_tokens(self) -> set[int]:
        for fields in (self.generation_config(), self.config, self.config.section("text_config")):
            if (stated := fields.values.get("eos_token_id")) is not None:
                tokens = stated if isinstance(stated, list) else [stated]
                if not all(is_kind(token, int) for token in tokens):
                    fields.fail("eos_token_id", f"must be a token id or a list of them, not {stated!r}")
                return set(tokens)
        return set()

    def fingerprint(self) -> str:
        return self.files.fingerprint()

    def origins(self) -> list[str]:
        return self.bases() if self.quantised else []

    def bases(self) -> list[str]:
        saved_from = self.config.values.get("_name_or_path")
        return [*base_models(self.model_folder), *([saved_from] if isinstance(saved_from, str) else [])]

    def _holds_codes(self, name: str) -> bool:
        """Integers are fine as a buffer, such as an attention mask or position ids, but not as a weight."""
        stored = self.files.stored_type(name)
        return stored not in ("BF16", "F16", "F32", "F64") and (stored.startswith("F") or name.endswith("weight"))


class AdapterCheckpoint(FolderCheckpoint):
    """A folder with a LoRA adapter. `model_folder` is the base model that it names."""

    adapter: Adapter

    def __init__(self, path: Path) -> None:
        self.adapter = Adapter(path)
        super().__init__(self._locate_base(path))
        self.path = path
        if vocab_size := self.adapter.vocab_size:
            text = self.config.text_model().with_nulls | {"vocab_size": vocab_size}
            nested = "text_config" in self.config.values
            self.config = Fields(self.config.values | {"text_config": text} if nested else text, self.config.source)

    @cached_property
    def weights(self) -> StoredWeights:
        return MergedWeights(FolderCheckpoint(self.model_folder).weights, self.adapter)

    def tokenizer(self) -> Tokenizer:
        has_own = any((self.path / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))
        return Tokenizer(self.path if has_own else self.model_folder)

    def fingerprint(self) -> str:
        return hashlib.sha256((super().fingerprint() + self.adapter.files.fingerprint()).encode()).hexdigest()[:16]

    def origins(self) -> list[str]:
        return []

    def bases(self) -> list[str]:
        return [self.adapter.config.get("base_model_name_or_path", str, ""), *super().bases()]

    def _locate_base(self, path: Path) -> Path:
        config = self.adapter.config
        name = config.get("base_model_name_or_path", str, "")
        if any(path.glob("model.safetensors*")):
            if name and path.resolve() in (expanded(name).resolve(), (path / name).resolve()):
                return path
            raise DFlash2Error(
                f"{path} has both an adapter and whole weights, which may hold it already. If they do, remove "
                f'{ADAPTER_CONFIG}. If they are its base, set `base_model_name_or_path` in that file to ".".'
            )
        name = config.get("base_model_name_or_path", str)
        try:
            base = locate(name, revision=None if is_local(name) else config.optional("revision", str))
        except DFlash2Error as error:
            config.fail("base_model_name_or_path", f"must name the adapter's base model. {error}".removesuffix("."))
        if base.is_file() or (base / ADAPTER_CONFIG).exists():
            config.fail("base_model_name_or_path", "names a GGUF or another adapter. Name the base's safetensors")
        return base


_ORIGIN_KEYS = (
    "general.source.repo_url",
    "general.name",
    "general.base_model.0.repo_url",
    "general.base_model.0.name",
)
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class GgufCheckpoint(Checkpoint):
    quant_method = "gguf"

    def __init__(self, path: Path) -> None:
        files = GgufFiles(path)
        # The architecture is checked before the tensors' types, since another size of a foreign model would not help.
        self._layout = layout = _layout_of(files)
        files.check_tensors()
        self.metadata = files.metadata
        self.path = files.path
        self.config = Fields(layout.config(), str(self.path))
        self._weights = GgufWeights(layout, family_of(self.config).config())

    @property
    def weights(self) -> GgufWeights:
        return self._weights

    @property
    def quantised(self) -> bool:
        return self.weights.quantisation is not None

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._vocabulary.tokenizer_parts())

    def end_tokens(self) -> set[int]:
        return self._vocabulary.end_tokens()

    def generation_config(self) -> Fields:
        values = {name: self.metadata.values.get(f"general.sampling.{key}") for name, key in _SAMPLING_KEYS.items()}
        return Fields(values, str(self.path))

    def fingerprint(self) -> str:
        return self.weights.fingerprint()

    def origins(self) -> list[str]:
        names = map(self.metadata.values.get, _ORIGIN_KEYS)
        return [self._layout.model_names.get(name, name) for name in names if isinstance(name, str)]

    @cached_property
    def _vocabulary(self) -> GgufVocabulary:
        return GgufVocabulary(self.metadata, self.config.get("vocab_size", int))


def _layout_of(files: GgufFiles) -> GgufLayout:
    metadata = files.metadata
    architecture = metadata.get("general.architecture", str)
    if (kind := "mmproj" if architecture == "clip" else metadata.get("general.type", str, "model")) != "model":
        raise UnsupportedError(f"{files.path} is a GGUF file of type {quoted(kind)}. Name the model's own file.")
    layouts = GGUF_LAYOUTS | {DrafterGguf.architecture: DrafterGguf}
    if architecture not in layouts:
        raise UnsupportedError(
            f"{files.path} has the architecture {quoted(architecture)}, and GGUF files are read for "
            f"{', '.join(layouts)} only. Use the model's safetensors files, which run through transformers."
        )
    return layouts[architecture](files)


def open_checkpoint(source: Path | Checkpoint) -> Checkpoint:
    """A checkpoint that is already open is returned as it is."""
    if not isinstance(source, Path):
        return source
    if source.is_file():
        return GgufCheckpoint(source)
    return AdapterCheckpoint(source) if (source / ADAPTER_CONFIG).exists() else FolderCheckpoint(source)
