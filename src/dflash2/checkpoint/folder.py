"""A checkpoint in the transformers layout: a folder with config.json, a tokenizer and safetensors files."""

import re
from functools import cached_property
from pathlib import Path

from dflash2.checkpoint.base import StoredWeights, first_few
from dflash2.checkpoint.quantised.weights import read_quantised
from dflash2.checkpoint.safetensors import WeightFiles
from dflash2.config.fields import Fields, is_kind
from dflash2.errors import UnsupportedError
from dflash2.hub import base_models
from dflash2.text.tokenizer import Tokenizer

_QUANTISER_TENSOR = re.compile(
    r".*[._](weight_(global_)?scale\w*|scale_weight|weight_packed|weight_zero_point|qweight|qzeros|scales|SCB|absmax)"
)


class FolderCheckpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = Fields.read(path / "config.json")

    @cached_property
    def files(self) -> WeightFiles:
        """The tensors as they are on disk, even if they are quantised in a way that we cannot read."""
        return WeightFiles.of_model(self.path)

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
            return method
        if "quantization" in self.config.values:
            return "mlx"
        if (self.path / "hf_quant_config.json").exists():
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

    def end_tokens(self) -> set[int]:
        generation = Fields.read(self.path / "generation_config.json", required=False)
        for fields in (generation, self.config, self.config.section("text_config")):
            if (stated := fields.values.get("eos_token_id")) is not None:
                tokens = stated if isinstance(stated, list) else [stated]
                if not all(is_kind(token, int) for token in tokens):
                    fields.fail("eos_token_id", f"must be a token id or a list of them, not {stated!r}")
                return set(tokens)
        return set()

    def fingerprint(self) -> str:
        return self.files.fingerprint()

    def origins(self) -> list[str]:
        if not self.quantised:  # then its card's `base_model` is another model, which it was fine-tuned from
            return []
        saved_from = self.config.values.get("_name_or_path")
        return [*base_models(self.path), *([saved_from] if isinstance(saved_from, str) else [])]

    def _holds_codes(self, name: str) -> bool:
        """Integers are fine as a buffer, such as an attention mask or position ids, but not as a weight."""
        stored = self.files.stored_type(name)
        return stored not in ("BF16", "F16", "F32", "F64") and (stored.startswith("F") or name.endswith("weight"))
