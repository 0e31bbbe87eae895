"""Tools and their calls, and arguments that a model writes as tagged text in place of JSON."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from dflash2.chat.grammar import Grammar, Schema
from dflash2.errors import DFlash2Error

_ANNOTATIONS = {"title", "description", "default", "examples"}
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # Qwen's template writes these


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    strict: bool = False

    def described(self) -> dict[str, Any]:
        """As chat templates expect it."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def json_arguments(self, grammar: Grammar) -> str:
        return grammar.json({**self.parameters, "type": "object"}, strict=self.strict)

    def tagged_arguments(self, grammar: Grammar, opening: str, closing: str) -> str:
        """The declared arguments in order, each between `opening`, which has a place for its name, and `closing`."""
        required = self.parameters.get("required")
        parts = []
        for name in self._properties:
            argument = grammar.rule(f"{grammar.literal(opening.format(name))} {self._value(grammar, name, closing)}")
            parts.append(argument if isinstance(required, list) and name in required else f"{argument}?")
        return " ".join(parts)

    def typed(self, name: str, text: str) -> Any:
        """A tagged argument's value. Only the schema can tell the string 1 from the number."""
        kinds = {choice.get("type") for choice in self._choices(self._properties.get(name))}
        value = _PYTHON_WORDS.get(text.strip(), parse_json(text, text))
        if "string" in kinds:
            return None if value is None and "null" in kinds else text
        return value

    @property
    def _properties(self) -> dict[str, Any]:
        properties = self.parameters.get("properties")
        return properties if isinstance(properties, dict) else {}

    @property
    def _definitions(self) -> dict[str, Any]:
        return {key: value for key, value in self.parameters.items() if key in ("$defs", "definitions")}

    def _choices(self, schema: object, *, follow: bool = True) -> Iterator[Schema]:
        """The alternatives of a schema, each of one type or none."""
        if not isinstance(schema, dict):
            yield {}
        elif follow and (definition := self._definition(schema.get("$ref"))):
            yield from self._choices(definition, follow=False)
        elif (union := schema.get("anyOf") or schema.get("oneOf")) and isinstance(union, list):
            for member in union:
                yield from self._choices(member, follow=follow)
        elif kinds := schema.get("type", "string" if _words(schema) else None):
            for kind in kinds if isinstance(kinds, list) else [kinds]:
                yield schema | {"type": str(kind)}
        else:
            yield schema

    def _definition(self, reference: object) -> object:
        found: object = {"#": self._definitions}
        for key in str(reference).split("/"):
            found = found.get(key) if isinstance(found, dict) else None
        return found

    def _value(self, grammar: Grammar, name: str, closing: str) -> str:
        values = []
        for choice in self._choices(self._properties[name]):
            if choice.keys() - _ANNOTATIONS and choice.get("type") != "string":
                value = grammar.json({**choice, **self._definitions}, strict=self.strict)
                values.append(f"{value} {grammar.literal(closing)}")
            elif words := _words(choice):
                values += [grammar.literal(word + closing) for word in words]
            elif self.strict and (keyword := next((key for key in ("pattern", "format") if key in choice), None)):
                raise DFlash2Error(
                    f"This model writes strings bare, so `{keyword}` cannot be enforced on `{name}` of tool "
                    f"{self.name}. Remove it, or `strict`."
                )
            else:
                least, most = (n if type(n := choice.get(key)) is int else "" for key in ("minLength", "maxLength"))
                values.append(grammar.through(closing, f"/(?s:.{{{least or 0},{most}}})/"))
        return grammar.either(*values)


def parse_json(text: str, otherwise: object = None) -> Any:
    """Strict JSON, which unlike Python's has no NaN, lone surrogate or endless depth."""
    import pydantic_core  # only a request with tools needs it

    try:
        return pydantic_core.from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError):
        return otherwise


def dump_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _words(schema: Schema) -> list[str]:
    """The strings that a schema lists."""
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return [word for word in listed if isinstance(word, str)] if isinstance(listed, list) else []
