"""Pick a backend for a model's folder and load it."""

import os
from pathlib import Path

import torch

from dflash2.backends.eager.ops import EagerOps
from dflash2.backends.select import choose_dtype, choose_ops
from dflash2.checkpoint.safetensors import WeightFiles
from dflash2.config.fields import Fields, is_kind
from dflash2.config.model import ModelConfig
from dflash2.core import Target
from dflash2.errors import UnsupportedError, notices
from dflash2.hub import announced_size
from dflash2.system import check_fit
from dflash2.targets.builtin import BuiltinTarget
from dflash2.targets.compiled import CompiledTarget

COMPILE_VARIABLE = "DFLASH2_COMPILE"

_INT8_SHARE = 0.53  # of half-precision weights: a byte each, and their scales


def load_target(
    folder: Path, backend: str, device: torch.device, weights: str = "auto", *, drafter_size: int = 0
) -> Target:
    """Refuses, before it reads a weight, a model that leaves no room for `drafter_size` bytes."""
    fields = Fields.read(folder / "config.json")
    files = WeightFiles.of_model(folder)
    stored, size = files.main_dtype(), files.text_size()
    dtype = choose_dtype(device, stored, size)
    compiled, ops = os.environ.get(COMPILE_VARIABLE) == "1", None
    if _is_builtin(fields, backend):
        ops = EagerOps(device, dtype) if compiled else choose_ops(device, dtype, int8=weights == "int8")
    elif compiled:
        notices.warning("%s applies to the builtin backend only, so this model is not compiled.", COMPILE_VARIABLE)
    native, itemsize = ops is not None and ops.capabilities.repacks_weights, (stored or dtype).itemsize
    if weights == "int8" and not native:
        raise UnsupportedError(
            "Weights int8 need the builtin backend on the native CPU kernels, and this model would run on torch. "
            "Use weights auto."
        )
    growth = 1 if native or stored is None else dtype.itemsize / itemsize
    check_fit(device, size * (_INT8_SHARE * 2 / itemsize if weights == "int8" else growth), drafter_size * growth)
    if ops:
        return (CompiledTarget if compiled else BuiltinTarget)(fields, files, ops)

    from dflash2.targets.hf import TransformersTarget  # importing transformers takes seconds

    return TransformersTarget.load(folder, device, dtype)


def check_before_download(
    model: str | os.PathLike[str], device: torch.device, weights: str, revision: str | None = None
) -> None:
    """Spare the download of a model that cannot fit."""
    if size := announced_size(model, revision):
        check_fit(device, size * (_INT8_SHARE if weights == "int8" else 1))


def _is_builtin(fields: Fields, backend: str) -> bool:
    if backend == "transformers":
        return False
    try:
        ModelConfig.parse(fields)
    except UnsupportedError as error:
        if backend == "builtin":
            raise UnsupportedError(f"{error} Use backend transformers or auto.") from None
        return False
    return True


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
