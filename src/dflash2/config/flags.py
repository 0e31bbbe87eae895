"""A setting is declared once, as a dataclass field with its help. The commands derive their flags from the fields."""

import shlex
from argparse import ArgumentTypeError
from collections.abc import Mapping
from dataclasses import field
from pathlib import Path
from typing import Any


def flag(default: Any, text: str, metavar: str | None = None, **argparse_options: Any) -> Any:
    """A field with a flag of the same name, unless `name` gives another. Without a default in `text`, one is added."""
    return field(
        default=default, metadata={"help": text, **({"metavar": metavar} if metavar else {}), **argparse_options}
    )


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def amount(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"must be a whole number, 0 or more, not {text!r}")
    return int(text)


def gigabytes(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise ArgumentTypeError(f"must be a number above 0, not {text!r}")
    return float(text)


def folder(text: str) -> Path:
    """An unset shell variable must not mean the working directory."""
    if not text.strip():
        raise ArgumentTypeError("is empty. Name a folder, or leave the flag out")
    return Path(text).expanduser()


def api_key(text: str) -> str:
    """An unset shell variable must not open the server, and no header can carry the line end of a key's file."""
    if not text.strip():
        raise ArgumentTypeError("is empty. Give a key, or leave the flag out")
    return text.strip()


def command_line(command: str, options: Mapping[str, object]) -> str:
    """A `dflash2` command for a user to paste, with those of the flags that have a value."""
    return shlex.join(["dflash2", command, *(str(word) for pair in options.items() if pair[1] for word in pair)])
