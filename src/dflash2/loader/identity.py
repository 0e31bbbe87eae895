"""What a stored KV cache must have been computed with, to be used again."""

import json
import zlib
from pathlib import Path

import dflash2
from dflash2.config.options import Speculation
from dflash2.loader.drafter import LoadedDrafter
from dflash2.loader.model import LoadedModel
from dflash2.models.drafter import feeds_cache

_WEIGHT_SUFFIXES = (".safetensors", ".gguf")


def kv_identity(loaded: LoadedModel, speculation: Speculation) -> str:
    """The model, its drafter, and every setting that changes a bit of their KV caches.

    A fingerprint only samples the weights, so the sizes and times of their files count too.
    """
    target = loaded.target
    drafter = loaded.drafter
    return json.dumps(
        [
            dflash2.__version__,
            [loaded.checkpoint.fingerprint(), _file_stamps(loaded.checkpoint.path), loaded.config.values],
            drafter and [_cache_weights_checksum(drafter), drafter.files.config],
            [type(loaded.drafter_or_mtp).__name__, speculation.strategy, loaded.weights],
            [type(target).__name__, target.device.type, target.dtype, target.storage.layout],
        ],
        default=str,
        sort_keys=True,
    )


def _cache_weights_checksum(drafter: LoadedDrafter) -> int:
    """Of the weights that make its KV cache. `serve --learn` changes only the others."""
    checksum = 0
    for name in filter(feeds_cache, drafter.shapes):
        checksum = zlib.crc32(drafter.files.read_floats(name).float().contiguous().numpy().data, checksum)
    return checksum


def _file_stamps(checkpoint: Path) -> list[tuple[int, int]]:
    paths = sorted(checkpoint.iterdir()) if checkpoint.is_dir() else [checkpoint]
    stats = [path.stat() for path in paths if path.suffix in _WEIGHT_SUFFIXES]
    return [(stat.st_size, stat.st_mtime_ns) for stat in stats]
