"""Tools, and what their schemas say about each argument."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pydantic_core

from dflash2.chat.grammar import Grammar
from dflash2.chat.schemas import Schema, TooManyAlternativesError, alternatives, listed, properties, step_allowance
from dflash2.errors import DFlash2Error


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    strict: bool = False

    def described(self, *, with_strict: bool = False) -> dict[str, Any]:
        """As chat templates expect it, or `with_strict` as a request gives it."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {
            "type": "function",
            "function": function | {"strict": True} if with_strict and self.strict else function,
        }

    def json_arguments(self, grammar: Grammar) -> str:
        return grammar.json({**self.parameters, "type": "object"}, strict=self.strict)

    def alternatives(self, schema: object, steps_left: Iterator[int]) -> list[Schema]:
        """Those of a part of this tool's schema."""
        return alternatives(schema, self.parameters, steps_left)

    def shapes(self, given: Mapping[str, Any]) -> list[Schema]:
        """The alternatives for the arguments as a whole that the `given` ones have not ruled out."""
        steps_left = step_allowance()

        def agrees(shape: Schema) -> bool:
            declared = properties(shape)
            return all(
                any(value in (listed(each, "enum") or [value]) for each in self._read(declared.get(name), steps_left))
                for name, value in given.items()
            )

        return self._shapes if len(self._shapes) == 1 else list(filter(agrees, self._shapes)) or self._shapes

    def choices(self, name: str, given: Mapping[str, Any]) -> list[Schema]:
        """The alternatives for one argument."""
        shapes = self.shapes(given)
        declared = [properties(shape)[name] for shape in shapes if name in properties(shape)]
        schemas = declared or [shape.get("additionalProperties") for shape in shapes]
        steps_left = step_allowance()
        return [each for schema in schemas for each in self._read(schema, steps_left)]

    @cached_property
    def _shapes(self) -> list[Schema]:
        return self._read(self.parameters, step_allowance())

    def _read(self, schema: object, steps_left: Iterator[int]) -> list[Schema]:
        """A schema that is too intricate says nothing, since a reply must not fail for it."""
        try:
            return self.alternatives(schema, steps_left)
        except TooManyAlternativesError:
            return [{}]


def string_pattern(tool: Tool, name: str, schema: Schema) -> str:
    """For a grammar, the regular expression of a string that is written without escapes."""
    if tool.strict and (keyword := next((key for key in ("pattern", "format") if key in schema), None)):
        raise DFlash2Error(
            f"This model writes strings bare, so `{keyword}` cannot be enforced on `{name}` of tool "
            f"{tool.name}. Remove it, or `strict`."
        )
    least, most = (n if type(n := schema.get(key)) is int else "" for key in ("minLength", "maxLength"))
    return f"/(?s:.{{{least or 0},{most}}})/"


def parse_json(text: str, otherwise: object = None) -> Any:
    """Strict JSON, which unlike Python's has no NaN, lone surrogate or endless depth."""
    try:
        return pydantic_core.from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError):
        return otherwise


def dump_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
