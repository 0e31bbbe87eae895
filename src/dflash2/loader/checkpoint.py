"""A checkpoint in the transformers layout: a folder with config.json, a tokenizer and safetensors files."""

import hashlib
import re
from functools import cached_property
from pathlib import Path

from dflash2.chat.tokenizer import Tokenizer
from dflash2.errors import DFlash2Error, UnsupportedError
from dflash2.util.fields import Fields, is_kind
from dflash2.weights.base import StoredWeights, first_few
from dflash2.weights.hub import ADAPTER_CONFIG, base_models, expanded, is_local, locate
from dflash2.weights.lora import Adapter, MergedWeights
from dflash2.weights.quantised.weights import read_quantised
from dflash2.weights.safetensors import WeightFiles

_QUANTISER_TENSOR = re.compile(
    r".*[._](weight_(global_)?scale\w*|scale_weight|weight_packed|weight_zero_point|qweight|qzeros|scales|SCB|absmax)"
)


class FolderCheckpoint:
    adapter: Adapter | None = None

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
        return self.files

    @property
    def quantised(self) -> bool:
        return self.quant_method is not None

    @property
    def quantization_config(self) -> Fields | None:
        """Where transformers looks for it: at the top level, and then in the language model's section."""
        configs = (self.config, self.config.text_model())
        return next(
            (each.section("quantization_config") for each in configs if "quantization_config" in each.values), None
        )

    @cached_property
    def quant_method(self) -> str | None:
        """The quantiser that the folder declares, in its config or in a file beside it."""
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
        """An adapter's own comes before its base's."""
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
            text = self.config.text_model().values | {"vocab_size": vocab_size}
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
