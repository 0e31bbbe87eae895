"""Pick a backend for a model's folder and load it."""

from pathlib import Path

import torch

from dflash2.checkpoint.weights import WeightFiles
from dflash2.config.fields import Fields, is_kind
from dflash2.config.stack import StackConfig
from dflash2.core import Target
from dflash2.errors import UnsupportedError
from dflash2.ops.choice import choose_dtype, choose_ops
from dflash2.targets.builtin import BuiltinTarget


def load_target(folder: Path, backend: str, device: torch.device, weights: str = "auto") -> Target:
    fields = Fields.read(folder / "config.json")
    files = WeightFiles.of_model(folder)
    dtype = choose_dtype(device, files.main_dtype(), files.size)
    if backend != "transformers":
        try:
            StackConfig.parse(fields)
        except UnsupportedError as error:
            if backend == "builtin":
                raise UnsupportedError(f"{error} Use backend transformers or auto.") from None
        else:
            ops = choose_ops(device, dtype, int8=weights == "int8")
            if weights == "auto" or ops.name != "torch":
                return BuiltinTarget(fields, files, ops)
    if weights == "int8":
        raise UnsupportedError(
            "Weights int8 need the builtin backend on the native CPU kernels, and this model would run on torch. "
            "Use weights auto."
        )

    from dflash2.targets.hf import TransformersTarget  # importing transformers takes seconds

    return TransformersTarget.load(folder, device, dtype)


def read_end_tokens(folder: Path) -> set[int]:
    """The end-of-text ids that the model's configs name."""
    config = Fields.read(folder / "config.json")
    for fields in (
        Fields.read(folder / "generation_config.json", required=False),
        config,
        config.section("text_config"),
    ):
        if (stated := fields.values.get("eos_token_id")) is not None:
            tokens = stated if isinstance(stated, list) else [stated]
            if not all(is_kind(token, int) for token in tokens):
                fields.fail("eos_token_id", f"must be a token id or a list of them, not {stated!r}")
            return set(tokens)
    return set()
