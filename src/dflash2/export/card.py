"""An exported drafter's model card."""

import shlex
import textwrap
from collections.abc import Collection, Mapping
from pathlib import Path

from dflash2.export.engines import ENGINES, Launch
from dflash2.export.gguf import CONVERTER, drafter_arguments

SOURCE_CARD = "SOURCE.md"
_CONFIRMED_FAMILIES = ("llama", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_text", "muse_glimmer")


def commands(launch: Launch, engines: Collection[str], target_folder: Path, *, converted: bool) -> dict[str, list[str]]:
    """By engine, the shell commands that start it."""
    steps = {name: [ENGINES[name].command(launch)] for name in engines}
    if "llama.cpp" in steps:
        conversions = [] if converted else [drafter_arguments(launch.folder, target_folder)]
        conversions.append([str(target_folder), "--outfile", "target.gguf"])
        steps["llama.cpp"][:0] = [shlex.join(["python", CONVERTER, *arguments]) for arguments in conversions]
    return steps


def card(launch: Launch, steps: Mapping[str, list[str]], obstacles: Mapping[str, str], *, has_source_card: bool) -> str:
    config = launch.config
    sections = [
        f"# A {'DFlash 2' if config.selector_rank else 'DFlash'} drafter",
        "It speeds up this model, whose embedding table and output head it borrows:",
        _block(launch.target),
        f"It has {len(config.stack.layers)} layers, reads the model's layers {sorted(config.taps)}, and drafts "
        f"{config.block_size - 1} tokens a pass. SGLang counts the token before them too, and the others do not.",
        "It was exported with dflash2. DFlash and DFlash 2 are the work of Z Lab and Inco AI.",
    ]
    if has_source_card:
        sections.append(f"The [card of the drafter that was exported]({SOURCE_CARD}) says where it comes from.")
    if launch.family not in _CONFIRMED_FAMILIES:
        sections.append("Engines support DFlash family by family. Check that yours has it for this model's.")
    for name, engine in ENGINES.items():
        if name in steps:
            sections += [f"## {engine.title}", _block("\n".join(steps[name]))]
        elif name in obstacles:
            sections += [f"## {engine.title}", obstacles[name]]
    return "\n\n".join(sections) + "\n"


def _block(text: str) -> str:
    """Names are users' text: an indented block keeps them from being read as Markdown."""
    return textwrap.indent(text, "    ")
