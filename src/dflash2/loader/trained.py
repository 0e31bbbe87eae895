"""The drafters that `dflash2 train` has put in the user's cache, where every command looks for them."""

import os
from pathlib import Path

from dflash2.util.files import expanded

HOME_VARIABLE = "DFLASH2_HOME"
COMPACT_FOLDER = "compact"  # in a run with --portable: the drafter in our own layout, which is faster here
_IN_USE = "use-by-default"  # an empty file. A run that is unfinished, or that made its drafter worse, has none


def drafters_folder() -> Path:
    cache = expanded(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "dflash2"
    return expanded(os.environ.get(HOME_VARIABLE) or cache).absolute() / "drafters"


def use_by_default(run: Path) -> None:
    (run / _IN_USE).touch()


def trained_drafters() -> list[Path]:
    """The newest first."""
    markers = sorted(drafters_folder().glob(f"*/{_IN_USE}"), key=lambda marker: marker.stat().st_mtime_ns, reverse=True)
    return [own if (own := marker.with_name(COMPACT_FOLDER)).is_dir() else marker.parent for marker in markers]
