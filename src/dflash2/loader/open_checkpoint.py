"""Open a checkpoint in whichever format it is."""

from pathlib import Path

from dflash2.loader.checkpoint import AdapterCheckpoint, FolderCheckpoint
from dflash2.loader.gguf_checkpoint import GgufCheckpoint
from dflash2.weights.base import Checkpoint
from dflash2.weights.hub import ADAPTER_CONFIG


def open_checkpoint(source: Path | Checkpoint) -> Checkpoint:
    """Reads the config, and no weights. A checkpoint that is already open is returned as it is."""
    if not isinstance(source, Path):
        return source
    if source.is_file():
        return GgufCheckpoint(source)
    return AdapterCheckpoint(source) if (source / ADAPTER_CONFIG).exists() else FolderCheckpoint(source)
