"""The tensors of a model's multi-token prediction (MTP) head, which are stored with the model's own."""

from collections.abc import Mapping
from pathlib import Path

from dflash2.errors import DFlash2Error, UnsupportedError
from dflash2.loader.checkpoint import Checkpoint, open_checkpoint
from dflash2.models.weights import DecoderWeights
from dflash2.util.fields import Fields
from dflash2.weights.matrix import Weight

_PREFIX = "mtp."


class MtpFiles:
    def __init__(self, model: Path | Checkpoint) -> None:
        checkpoint = open_checkpoint(model)
        self._path = checkpoint.path
        self._files = checkpoint.weights
        if not has_mtp(checkpoint):
            raise DFlash2Error(
                f"{checkpoint.path} has no MTP head. Qwen3.5 and Qwen3.8 are published with one, which fine-tuning "
                "and quantising often drop. Use another drafter, or make one with `dflash2 train`."
            )
        self._weights = DecoderWeights(checkpoint.config, self._files)
        self.target = self._weights.config
        self.size = self._files.size_of(name for name in self._files.names if name.startswith(_PREFIX))

    def check_target(self, config: Fields) -> None:
        """Refuse a model that this head, which may come from a file of its own, does not belong to."""
        text_config = config.text_model()
        sizes = (text_config.values.get(key) for key in ("hidden_size", "vocab_size", "num_hidden_layers"))
        if tuple(sizes) != (self.target.hidden_size, self.target.vocab_size, self.target.depth):
            raise DFlash2Error(f"The MTP head in {self._path} was made for another model. Use this model's own.")

    def check(self, expected: Mapping[str, tuple[int, ...]]) -> None:
        shapes = self._weights.stored_shapes({_PREFIX + name: shape for name, shape in expected.items()})
        self._files.check(shapes, ignore={name for name in self._files.names if not name.startswith(_PREFIX)})

    def read(self, name: str) -> Weight:
        return self._weights.read(_PREFIX + name)


def has_mtp(checkpoint: Checkpoint) -> bool:
    try:
        return f"{_PREFIX}fc.weight" in checkpoint.weights.names
    except UnsupportedError:  # a quantisation that only transformers reads, and it drops the head
        return False
