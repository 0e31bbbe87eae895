"""Write a drafter for vLLM, SGLang, llama.cpp, TensorRT-LLM and oMLX."""

import sys
from argparse import ArgumentParser, Namespace

from dflash2.cli.terminal import exit_on_sigterm
from dflash2.config.flags import count
from dflash2.config.training import EXPORT_ENGINES
from dflash2.util.files import expanded
from dflash2.util.terminal import printable


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--draft", help="a drafter's hub name or folder, or `bundled` (default: the one known for the model)")
    add("--model", help="its target's hub name, folder or GGUF file (default: the one that the drafter names)")
    add("--revision", metavar="REF", help="a hub branch, tag or commit of the target (default: the one trained on)")
    add("--context", type=count, metavar="N", help="the context in the engines' commands (default: each engine's own)")
    add("--out", type=expanded, required=True, metavar="DIR", help="a new or empty folder")
    add(
        "--engine",
        choices=EXPORT_ENGINES,
        nargs="+",
        action="extend",
        default=[],
        help="refuse a drafter that these cannot run (default: export for all that can)",
    )
    add(
        "--llama-cpp",
        type=expanded,
        metavar="TREE",
        help="llama.cpp's source folder: for the command that converts the target",
    )


def run(options: Namespace) -> int:
    from dflash2.train.export.engines import ENGINES
    from dflash2.train.export.folder import export

    with exit_on_sigterm():  # so that partial files are removed
        steps = export(
            options.model,
            options.draft,
            options.out,
            options.engine,
            options.llama_cpp,
            options.revision,
            options.context,
        )
    print(f"Exported to {printable(options.out)}, and checked by reading it back.", file=sys.stderr)
    sections = ["\n".join([f"# {ENGINES[name].title}", *lines]) for name, lines in steps.items()]
    print(printable("\n\n".join(sections)))
    return 0
