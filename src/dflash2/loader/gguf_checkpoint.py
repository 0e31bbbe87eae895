"""A model or a drafter in a GGUF file, which holds its config, its tokenizer and its weights."""

from functools import cached_property
from pathlib import Path

from dflash2.chat.gguf_tokenizer import GgufVocabulary
from dflash2.chat.tokenizer import Tokenizer
from dflash2.models.gguf.config import read_architecture, read_config
from dflash2.models.gguf.weights import GgufWeights
from dflash2.models.spec import ModelConfig
from dflash2.util.fields import Fields
from dflash2.weights.gguf.files import GgufFiles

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
# A `general.name` that is the folder that the publisher converted from, and not the model's name.
_ORIGINALS = {"Muse Glimmer Hf": "meta-models/Muse-Glimmer-30B"}


class GgufCheckpoint:
    def __init__(self, path: Path) -> None:
        files = GgufFiles(path)
        architecture = read_architecture(files)  # before the types: another size of a foreign model would not help
        files.check_tensors()
        self._metadata = files.metadata
        self.path = files.path
        self.config = read_config(files, architecture)
        self.weights = GgufWeights(files, architecture, ModelConfig.parse(self.config))
        self.quantised = self.weights.quantisation is not None

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._vocabulary.tokenizer_parts())

    def end_tokens(self) -> set[int]:
        return self._vocabulary.end_tokens()

    def generation_config(self) -> Fields:
        values = {name: self._metadata.values.get(f"general.sampling.{key}") for name, key in _SAMPLING_KEYS.items()}
        return Fields(values, str(self.path))

    def fingerprint(self) -> str:
        return self.weights.fingerprint()

    def origins(self) -> list[str]:
        names = map(self._metadata.values.get, _ORIGIN_KEYS)
        return [_ORIGINALS.get(name, name) for name in names if isinstance(name, str)]

    @cached_property
    def _vocabulary(self) -> GgufVocabulary:
        return GgufVocabulary(self._metadata, self.config.get("vocab_size", int))
