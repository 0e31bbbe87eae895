"""Measure every figure in the docs, and write the tables and the chart. docs/speed.md has the method.

Each part is saved as it goes, and a second run measures only what is missing.
"""

import argparse
import shutil
from pathlib import Path

import run
import store
from inputs import SCRIPTS, Inputs
from pages import PAGES, write_pages
from parts import PARTS
from peer import LlamaCpp
from store import Origin

from dflash2.cli.arguments import count
from dflash2.cli.results import exit_on_sigterm
from dflash2.cli.terminal import run_command
from dflash2.errors import DFlash2Error
from dflash2.weights.hub import expanded


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python scripts/figures", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help="only these of: %(choices)s")
    add("--redo", action="store_true", help="measure them again, even if they are saved")
    add("--mix", action="store_true", help="keep saved parts of another commit or machine, and say so in the docs")
    add("--minutes", type=count, default=40, help="for all the parts (default: %(default)s); more take more prompts")
    add("--quick", action="store_true", help="try every part briefly on the 135M, and write to copies of the docs")
    add("--prepare", action="store_true", help="only fetch and make the models")
    add("--render", action="store_true", help="only write the docs, from the saved results")
    add("--machine", metavar="TEXT", help="what the docs call this machine (default: its threads and processor)")
    add("--llama-cpp", type=expanded, metavar="FOLDER", help="llama.cpp's source, to measure it too")
    add("--llama-bin", type=expanded, metavar="FOLDER", help="its programs (default: build/bin in its source)")
    add("--llama-version", metavar="TEXT", help="its version (default: its source's commit)")
    add("--mlx-python", type=expanded, metavar="PYTHON", help="an interpreter with MLX, to run an export there")
    add("--data-dir", type=expanded, metavar="FOLDER", help="read the five sets from here, not the hub")
    add("--cache", type=expanded, default="~/.cache/dflash2/figures", help="for GGUF files (default: %(default)s)")
    add("--results", type=expanded, metavar="FOLDER", help="for the saved parts (default: in the cache)")
    return parser.parse_args()


def measure(options: argparse.Namespace, folder: Path) -> list[str]:
    """Returns the parts that failed."""
    llama_cpp = options.llama_cpp and LlamaCpp(options.llama_cpp, options.llama_bin or options.llama_cpp / "build/bin")
    inputs = Inputs(options.cache, llama_cpp, options.data_dir, options.mlx_python, options.quick)
    parts = {name: part for name, part in PARTS.items() if name in options.parts}
    if not options.mlx_python:
        parts.pop("mlx", None)
    if options.prepare:
        run.prepare(parts, inputs)
        return []
    version = (options.llama_version or llama_cpp.commit()) if llama_cpp else None
    origin = Origin.here(options.machine, version)
    names = run.pending(parts, store.load(folder), origin, redo=options.redo, mix=options.mix)
    parts = {name: parts[name] for name in names}
    inputs.datasets()  # so that a wrong --data-dir is refused at once
    run.prepare(parts, inputs)
    share_seconds = 60 * options.minutes / sum(part.share for part in PARTS.values())
    with exit_on_sigterm():
        return run.measure(parts, inputs, origin, folder, share_seconds)


def main() -> int:
    options = parse_arguments()
    folder = options.results or options.cache / ("quick" if options.quick else "results")
    for each in (options.cache, folder):
        each.mkdir(parents=True, exist_ok=True)
    failed = [] if options.render else measure(options, folder)
    if not options.prepare:
        root = SCRIPTS.parent
        if options.quick:
            (folder / "docs").mkdir(exist_ok=True)
            for page in PAGES:
                shutil.copy(root / page, folder / page)
            root = folder
        write_pages(root, store.load(folder))
        print(f"Wrote the figures into {root}, from {folder}.")
    if failed:
        raise DFlash2Error(f"These parts failed: {', '.join(failed)}. The same command tries them again.")
    return 0


if __name__ == "__main__":
    raise SystemExit(run_command(main))
