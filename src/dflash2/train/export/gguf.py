"""GGUF files, made by llama.cpp's own converter."""

import subprocess
import sys
from pathlib import Path

from dflash2.errors import DFlash2Error
from dflash2.train.export.engines import GGUF_NAME

CONVERTER = "convert_hf_to_gguf.py"


def find_converter(tree: Path) -> Path:
    converter = tree if tree.name == CONVERTER else tree / CONVERTER
    try:
        converter.open("rb").close()
    except OSError as error:
        raise DFlash2Error(
            f"{converter.parent} has no {CONVERTER} to run ({error.strerror}). Name the top folder of llama.cpp's "
            "source code; a build or an installed llama.cpp lacks it."
        ) from None
    return converter.absolute()


def drafter_arguments(folder: Path, target: Path) -> list[str]:
    # bfloat16, because a drafter's activations can overflow float16.
    return [str(folder), "--target-model-dir", str(target), "--outtype", "bf16", "--outfile", str(folder / GGUF_NAME)]


def convert(converter: Path, folder: Path, target: Path) -> None:
    command = [sys.executable, str(converter), *drafter_arguments(folder.absolute(), target.absolute())]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode or not (folder / GGUF_NAME).is_file():
        lines = result.stderr.strip().splitlines() or [f"status {result.returncode}"]
        if lines[-1].startswith("OSError: "):  # a full disk, which the caller reports as for its own writes
            raise OSError(f"in llama.cpp's converter: {lines[-1].removeprefix('OSError: ')}")
        raise DFlash2Error(
            f"llama.cpp's converter failed ({lines[-1][:300]}), so nothing was exported. "
            "Use a llama.cpp that has DFlash 2, or export without --llama-cpp."
        )
