"""An exported drafter's model card."""

import shlex
import sys
import textwrap
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from dflash2.errors import DFlash2Error
from dflash2.loader.drafter_files import BUNDLED
from dflash2.train.export.engines import ENGINES, TARGET_GGUF, Launch

SOURCE_CARD = "SOURCE.md"
_CONVERTER = "convert_hf_to_gguf.py"
_CONFIRMED_FAMILIES = ("llama", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_text", "muse_glimmer")


def commands(
    launch: Launch, engines: Collection[str], target_path: Path | None, converter: Path | None = None
) -> dict[str, list[str]]:
    """By engine, the shell commands that start it. A path that is not given gets a placeholder and a comment."""
    if launch.quantisation == "gguf" and target_path:
        launch = replace(launch, target_gguf=target_path)
    steps = {name: [*_comments(ENGINES[name].placeholders), ENGINES[name].command(launch)] for name in engines}
    if "llama.cpp" in steps and launch.target_gguf == Path(TARGET_GGUF):
        steps["llama.cpp"][:0] = _target_conversion(launch, target_path, converter)
    return steps


def find_converter(tree: Path) -> Path:
    converter = tree if tree.name == _CONVERTER else tree / _CONVERTER
    if not converter.is_file():
        raise DFlash2Error(
            f"{converter.parent} has no {_CONVERTER}. Name the top folder of llama.cpp's source code; a build or an "
            "installed llama.cpp lacks it."
        )
    return converter.absolute()


def _target_conversion(launch: Launch, target_path: Path | None, converter: Path | None) -> list[str]:
    """The command that makes the target's GGUF file, after a comment for each placeholder."""
    if launch.quantisation:  # the converter reads only some quantised folders
        return _comments({TARGET_GGUF: "a GGUF file of the model"})
    placeholders = {} if converter else {"LLAMA_CPP": "the folder of llama.cpp's source code"}
    program = [sys.executable, str(converter)] if converter else ["python", f"LLAMA_CPP/{_CONVERTER}"]
    if not target_path:
        download = shlex.join(["hf", "download", launch.target, *launch.revision_arguments])
        placeholders["TARGET_FOLDER"] = f"the folder that `{download}` prints"
    conversion = shlex.join([*program, str(target_path or "TARGET_FOLDER"), "--outfile", TARGET_GGUF])
    return [*_comments(placeholders), "# Any GGUF file of the model will do as well.", conversion]


def _comments(placeholders: Mapping[str, str]) -> list[str]:
    return [f"# {name} stands for {meaning}." for name, meaning in placeholders.items()]


def source_files(folder: Path) -> dict[str, Path]:
    """A drafter's own card and the pictures that it shows, by the names that they get in an export."""
    if folder.parent == BUNDLED.parent:
        folder = folder.parent  # the bundled drafters have one card
    # If the drafter is itself an export, the original card is its SOURCE.md.
    cards = [path for name in (SOURCE_CARD, "README.md") if (path := folder / name).is_file()]
    if not cards:
        return {}
    text = cards[0].read_text("utf-8", "replace")
    pictures = {path.name: path for path in folder.glob("*.png") if f"]({path.name})" in text and path.is_file()}
    return {SOURCE_CARD: cards[0]} | pictures


def card(
    launch: Launch,
    steps: Mapping[str, list[str]],
    obstacles: Mapping[str, str],
    *,
    warning: str | None,
    has_source_card: bool,
    without_thinking: bool,
) -> str:
    config = launch.config
    shared = "" if config.carried else ", whose embedding table and LM head it shares"
    sections = [
        f"# A {config.head_type.title} drafter",
        f"It speeds up this model{shared}:",
        _block(launch.target),
        f"It has {len(config.backbone.layers)} layers, reads the model's layers {sorted(config.taps)}, and drafts "
        f"{config.block_size - 1} tokens a pass. SGLang and oMLX also count the token before them.",
        "It was exported with dflash2. DFlash and DFlash 2 are the work of Z Lab and Inco AI.",
    ]
    if warning:
        sections.append(warning)
    if without_thinking:
        sections.append("It was trained with thinking off, so fewer draft tokens are accepted while the model reasons.")
    if has_source_card:
        sections.append(f"[{SOURCE_CARD}]({SOURCE_CARD}) describes the drafter and its files before the export.")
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
