"""Typed access to a JSON file or to GGUF metadata, with errors that name the file and the field."""

import json
import math
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from dflash2.errors import DFlash2Error, first_line
from dflash2.util.files import decode_text

T = TypeVar("T")

_KIND_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}
_SHORT = reprlib.Repr()
_SHORT.maxstring = 80


def is_kind(value: object, kind: type) -> bool:
    """Like `isinstance`, but a bool is no number, a whole number is a float, and a float is finite."""
    if isinstance(value, bool):
        return kind is bool
    if kind is float:
        return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return isinstance(value, kind)


def quoted(value: object) -> str:
    """A value from a file, for a message: on one line, without control characters, and short however large it is."""
    return _SHORT.repr(value)


class Fields:
    """The keys of one JSON object. A null counts as absent, except to those who read `with_nulls`."""

    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self.with_nulls = dict(values)
        self.values = {key: value for key, value in values.items() if value is not None}
        self.source = source

    @classmethod
    def read(cls, path: Path, *, required: bool = True) -> Self:
        try:
            values = json.loads(decode_text(path.read_bytes(), path))
        except (FileNotFoundError, NotADirectoryError):
            if not required:
                return cls({}, str(path))
            inner = sorted([*path.parent.glob(f"*/{path.name}"), *path.parent.glob(f"snapshots/*/{path.name}")])
            such_as = f", such as {inner[0].parent}" if inner else ""
            raise DFlash2Error(
                f"{path.parent} has no {path.name}. Name the folder that holds the model's files{such_as}."
            ) from None
        except OSError as error:
            raise DFlash2Error(f"{path} cannot be read ({error.strerror}). Check it and its permissions.") from None
        except DFlash2Error:
            raise
        except (ValueError, RecursionError) as error:
            raise DFlash2Error(
                f"{path} cannot be read as JSON ({first_line(error)}). Repair it or fetch it again."
            ) from None
        if not isinstance(values, dict):
            raise DFlash2Error(f"{path} must hold a JSON object. Repair it or fetch it again.")
        return cls(values, str(path))

    def fail(self, key: str, problem: str, error: type[DFlash2Error] = DFlash2Error) -> NoReturn:
        raise error(f"{self.source}: `{key}` {problem}.")

    def optional(self, key: str, kind: type[T]) -> T | None:
        value = self.values.get(key)
        if value is not None and not is_kind(value, kind):
            self.fail(key, f"must be {_KIND_NAMES[kind]}, not {quoted(value)}")
        return value

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The field's value. Without a default, the field is required."""
        value = self.optional(key, kind)
        if value is not None:
            return value
        if default is None:
            self._missing(key, kind)
        return default

    def _missing(self, key: str, kind: type) -> NoReturn:
        self.fail(key, f"is missing; add it as {_KIND_NAMES[kind]}")

    def positive(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.get(key, kind, default)
        if value <= 0:  # type: ignore[operator]
            self.fail(key, f"must be above zero, not {value}")
        return value

    def section(self, key: str) -> "Fields":
        return Fields(self.get(key, dict, {}), self.source)

    def text_model(self) -> "Fields":
        """The language model's part of a config that may also describe a vision tower."""
        return self.section("text_config") if "text_config" in self.values else self

    def with_section(self, key: str) -> "Fields":
        """These fields with a nested object's lifted beside them. Where both give a key, they must agree."""
        nested = self.section(key).values
        for name, value in nested.items():
            if name in self.values and self.values[name] != value:
                self.fail(name, f"is {value!r} in `{key}` but {self.values[name]!r} elsewhere; keep one")
        return Fields(self.values | nested, self.source)
