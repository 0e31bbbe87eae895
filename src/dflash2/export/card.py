"""An exported drafter's model card."""

import shlex
import sys
import textwrap
from collections.abc import Collection, Mapping
from pathlib import Path

from dflash2.export.engines import ENGINES, Launch
from dflash2.export.gguf import CONVERTER, drafter_arguments

SOURCE_CARD = "SOURCE.md"
_CONFIRMED_FAMILIES = ("llama", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_text", "muse_glimmer")


def commands(
    launch: Launch,
    engines: Collection[str],
    target_folder: Path | None,
    *,
    converted: bool,
    converter: Path | None = None,
) -> dict[str, list[str]]:
    """By engine, the shell commands that start it. A path that is not given gets a placeholder and a comment."""
    steps = {name: [ENGINES[name].command(launch)] for name in engines}
    if "llama.cpp" in steps:
        target = target_folder or Path("TARGET_FOLDER")
        program = [sys.executable, str(converter)] if converter else ["python", f"LLAMA_CPP/{CONVERTER}"]
        conversions = [] if converted else [drafter_arguments(launch.folder, target)]
        conversions.append([str(target), "--outfile", "target.gguf"])
        steps["llama.cpp"][:0] = [
            *([] if converter else ["# LLAMA_CPP stands for the folder of llama.cpp's source code."]),
            *(
                []
                if target_folder
                else [f"# TARGET_FOLDER stands for the folder that `hf download {launch.target}` prints."]
            ),
            *(shlex.join([*program, *arguments]) for arguments in conversions),
        ]
    return steps


def source_files(folder: Path) -> dict[str, Path]:
    """A drafter's own card and the pictures that it shows, by the names that they get in an export."""
    # If the drafter is itself an export, the original card is its SOURCE.md.
    cards = [path for name in (SOURCE_CARD, "README.md") if (path := folder / name).is_file()]
    if not cards:
        return {}
    text = cards[0].read_text("utf-8", "replace")
    pictures = {path.name: path for path in folder.glob("*.png") if f"]({path.name})" in text and path.is_file()}
    return {SOURCE_CARD: cards[0]} | pictures


def card(launch: Launch, steps: Mapping[str, list[str]], obstacles: Mapping[str, str], *, has_source_card: bool) -> str:
    config = launch.config
    sections = [
        f"# A {'DFlash 2' if config.selector_rank else 'DFlash'} drafter",
        "It speeds up this model, whose embedding table and LM head it shares:",
        _block(launch.target),
        f"It has {len(config.backbone.layers)} layers, reads the model's layers {sorted(config.taps)}, and drafts "
        f"{config.block_size - 1} tokens a pass. Only SGLang also counts the token before them.",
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
    """An indented code block, so that names from users are not read as Markdown."""
    return textwrap.indent(text, "    ")
