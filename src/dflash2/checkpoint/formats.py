"""Open a checkpoint in whichever format it is."""

from pathlib import Path

from dflash2.checkpoint.base import Checkpoint
from dflash2.checkpoint.folder import FolderCheckpoint
from dflash2.errors import DFlash2Error


def open_checkpoint(source: Path | Checkpoint) -> Checkpoint:
    """Reads the config, and no weights. A checkpoint that is already open is returned as it is."""
    if not isinstance(source, Path):
        return source
    if source.is_file():
        raise DFlash2Error(f"{source} is a file. Name the folder that holds config.json and the .safetensors files.")
    return FolderCheckpoint(source)
