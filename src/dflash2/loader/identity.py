"""What a stored KV cache must have been computed with, to be used again."""

import json
from pathlib import Path

import dflash2
from dflash2.config.options import Speculation
from dflash2.loader.model import LoadedModel

_WEIGHT_SUFFIXES = (".safetensors", ".gguf")


def kv_identity(loaded: LoadedModel, speculation: Speculation) -> str:
    """The model, its drafter, and every setting that changes a bit of their KV caches.

    A fingerprint only samples the weights, so the sizes and times of their files count too.
    """
    target = loaded.target
    drafter = loaded.drafter_files
    return json.dumps(
        [
            dflash2.__version__,
            [loaded.checkpoint.fingerprint(), _file_stamps(loaded.checkpoint.path), loaded.config.values],
            drafter and [drafter.fingerprint(), _file_stamps(drafter.path), drafter.fields.values],
            [loaded.draft_name, speculation.strategy, loaded.weights],
            [type(target).__name__, target.device.type, target.dtype, target.storage.layout],
        ],
        default=str,
        sort_keys=True,
    )


def _file_stamps(checkpoint: Path) -> list[tuple[int, int]]:
    paths = sorted(checkpoint.iterdir()) if checkpoint.is_dir() else [checkpoint]
    stats = [path.stat() for path in paths if path.suffix in _WEIGHT_SUFFIXES]
    return [(stat.st_size, stat.st_mtime_ns) for stat in stats]
