"""Pick a backend for a checkpoint, check that the model fits in memory, and load it."""

from pathlib import Path

import torch

from dflash2.backends.select import choose_dtype, choose_kv_dtype, choose_ops
from dflash2.engine.contracts import Target
from dflash2.errors import UnsupportedError, notices
from dflash2.loader.checkpoint import Checkpoint, FolderCheckpoint, open_checkpoint
from dflash2.loader.fit import INT8_BYTES, Needs
from dflash2.loader.self_check import checked_target
from dflash2.models.targets.builtin import BuiltinTarget
from dflash2.util.fields import Fields
from dflash2.weights.base import StoredWeights


def load_target(
    model: Path | Checkpoint,
    backend: str,
    device: torch.device,
    weights: str = "auto",
    *,
    drafter_size: int = 0,
    kv_cache_dtype: str = "auto",
) -> Target:
    """Before it reads a weight, it refuses a model that does not fit beside a drafter of `drafter_size` bytes."""
    checkpoint = open_checkpoint(model)
    if is_builtin(checkpoint, backend):
        try:
            return load_builtin(checkpoint.config, checkpoint.weights, device, weights, drafter_size, kv_cache_dtype)
        except UnsupportedError as error:  # only now known: the layout of its tensors
            if backend != "auto" or weights == "int8" or checkpoint.is_gguf:
                raise
            obstacle: str | None = str(error)
    else:
        obstacle = checkpoint.obstacle
    assert isinstance(checkpoint, FolderCheckpoint)
    _check_transformers_reads(checkpoint, obstacle)
    if backend == "builtin":
        raise UnsupportedError(f"{obstacle} Use backend transformers or auto.")
    if backend == "auto":
        notices.warning("%s So the model runs on the transformers backend, which is slower.", obstacle)
    return _load_with_transformers(checkpoint, device, weights, drafter_size, kv_cache_dtype)


def is_builtin(checkpoint: Checkpoint, backend: str) -> bool:
    if checkpoint.is_gguf:
        if backend == "transformers":
            raise UnsupportedError("A GGUF file runs on the builtin backend only. Use backend builtin or auto.")
        return True
    return backend != "transformers" and checkpoint.obstacle is None


def load_builtin(
    config: Fields,
    files: StoredWeights,
    device: torch.device,
    weights: str,
    drafter_size: int = 0,
    kv_cache_dtype: str = "auto",
) -> Target:
    dtype = _torch_dtype(files, device)
    kv_dtype = choose_kv_dtype(kv_cache_dtype, dtype)
    ops = choose_ops(device, dtype, int8=weights == "int8" and device.type == "cpu", kv_dtype=kv_dtype)
    if ops.capabilities.repacks_weights:
        rounded = weights == "int8" and not files.quantisation
        shrink = INT8_BYTES / (files.main_dtype() or dtype).itemsize if rounded else 1
        Needs(files.text_size() * shrink, drafter_size).check(device)
    else:
        _check_torch_ops(files, device, dtype, weights, drafter_size)
    return checked_target(BuiltinTarget(config, files, ops))


def _load_with_transformers(
    checkpoint: FolderCheckpoint, device: torch.device, weights: str, drafter_size: int, kv_cache_dtype: str
) -> Target:
    files = checkpoint.files
    stored = None if checkpoint.quantised else files.main_dtype()
    dtype = stored or _torch_dtype(files, device)
    _check_torch_ops(files, device, dtype, weights, drafter_size)
    ops = choose_ops(device, torch.float32) if device.type == "cpu" and stored and stored.itemsize == 2 else None
    native = ops if ops and ops.capabilities.repacks_weights else None

    from dflash2.models.targets.hf import TransformersTarget  # importing transformers takes seconds

    target = TransformersTarget.load(checkpoint.model_folder, device, dtype, checkpoint.adapter, native)
    if kv_cache_dtype not in ("auto", own := str(target.dtype).removeprefix("torch.")):
        raise UnsupportedError(
            f"The transformers backend keeps this model's KV cache in {own}, not {kv_cache_dtype}. "
            "Use kv_cache_dtype auto."
        )
    return target


def _check_transformers_reads(checkpoint: FolderCheckpoint, obstacle: str | None) -> None:
    """transformers skips a quantisation that it does not know, and loads the codes as if they were weights."""
    if not checkpoint.quantised:
        checkpoint.refuse_undeclared_quantisation()
        return
    if checkpoint.adapter:
        raise UnsupportedError(
            f"The adapter's base model is quantised with {checkpoint.quant_method}, and cannot be merged into on the "
            "transformers backend. Set `base_model_name_or_path` in adapter_config.json to the unquantised model."
        )
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    settings = checkpoint.quantization_config.values if checkpoint.quantization_config else {}
    bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    if bitsandbytes or settings.get("quant_method") in AUTO_QUANTIZATION_CONFIG_MAPPING:
        return
    problem = f"cannot read weights that are quantised with {checkpoint.quant_method}"
    if obstacle:
        raise UnsupportedError(f"{obstacle} The transformers backend is no help: it {problem}.")
    raise UnsupportedError(f"The transformers backend {problem}. Use backend builtin or auto.")


def _torch_dtype(files: StoredWeights, device: torch.device) -> torch.dtype:
    if files.quantisation and device.type == "cpu":  # only the activations have this type, so it costs no memory
        return torch.float32
    return choose_dtype(device, files.main_dtype(), files.text_size())


def _check_torch_ops(
    files: StoredWeights, device: torch.device, dtype: torch.dtype, weights: str, drafter_size: int
) -> None:
    """Torch ops have no int8, and hold unquantised weights in `dtype`, which may be wider than the stored type."""
    if weights == "int8":
        raise UnsupportedError(
            "Weights int8 need the builtin backend on the native CPU kernels, and this model would run on torch. "
            "Use weights auto."
        )
    growth = dtype.itemsize / (files.main_dtype() or dtype).itemsize
    Needs(files.text_size() * (1 if files.quantisation else growth), drafter_size * growth).check(device)
