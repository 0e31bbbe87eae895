"""Text from files, models and servers must reach the terminal as text, never as escape codes."""

import re
import sys

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all control characters but tab and newline


def printable(text: object) -> str:
    """With each control character spelled out, as in \\x1b."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", str(text))


def without_controls(text: str) -> str:
    return _CONTROL.sub("", text)


def print_error(error: object) -> None:
    print(f"error: {printable(error)}", file=sys.stderr)
