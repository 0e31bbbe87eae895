"""List the models on this machine, with the backend and the drafter that each would get."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from dflash2.errors import DFlash2Error, notices
from dflash2.util.terminal import printable


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "It looks in the hub cache, and in the folders of Ollama, LM Studio and llama.cpp."


def run(options: Namespace) -> int:
    from dflash2.weights.stores import stored_models

    rows = [row for name, path in stored_models().items() if (row := _describe(name, path))]
    if not rows:
        notices.warning(
            "No model was found. A command downloads the one that you name, as in `dflash2 chat OWNER/NAME`."
        )
        return 0
    rows.insert(0, ["MODEL", "SIZE", "BACKEND", "DRAFTER"])
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(len(row[column]) for row in cells if len(row) == len(rows[0])) for column in range(len(rows[0]))]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0


def _describe(name: str, path: Path) -> list[str] | None:
    """Nothing is downloaded. None for a drafter."""
    from dflash2.loader.checkpoint import open_checkpoint
    from dflash2.loader.drafter_layouts import is_drafter
    from dflash2.loader.model_files import ModelFiles
    from dflash2.loader.mtp_files import has_mtp
    from dflash2.loader.published import published_drafter
    from dflash2.loader.target import is_builtin

    try:
        if is_drafter(open_checkpoint(path).config):
            return None
        files = ModelFiles(path, None, drafting=False)
        checkpoint = files.checkpoint
        names = [name, path.name, *(checkpoint.origins() if checkpoint.is_gguf else ())]
        drafter = (
            ("trained here" if files.trained_drafter() else "bundled" if files.bundled_drafter() else None)
            or next(filter(None, map(published_drafter, names)), None)
            or ("its MTP head" if has_mtp(checkpoint) else "none; `dflash2 train` makes one")
        )
        backend = "builtin (fast)" if is_builtin(checkpoint, "auto") else "transformers (slow)"
        return [name, f"{checkpoint.readable_weights.text_size() / 1e9:.3g} GB", backend, drafter]
    except DFlash2Error as error:
        return [name, f"does not run: {error}"]
