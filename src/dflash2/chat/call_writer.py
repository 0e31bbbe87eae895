"""One tool call while it is read: its arguments, typed by the schema and written out as JSON."""

from collections.abc import Callable, Mapping
from typing import Any

from dflash2.chat.literals import BRACKETS, WORDS, LiteralReader, escaped, parse_literal, scalar
from dflash2.chat.scanner import MalformedError, Reading
from dflash2.chat.schemas import TYPES, Schema, admits, listed, properties
from dflash2.chat.tools import Tool, dump_json, parse_json

# A call streams once its JSON is this long. A shorter one comes whole, so it never has to be withdrawn.
_STREAM_AFTER = 128
# A text is held for this long, in case it spells a number or nothing.
_LONGEST_SCALAR = 64


class Parameter:
    """What one argument may be."""

    def __init__(self, choices: list[Schema], *, required: bool) -> None:
        self.required = required
        self.types = {kind for each in choices for kind in ([each["type"]] if "type" in each else TYPES.values())}
        self.has_enum = any("enum" in each for each in choices)
        self._strings = [each for each in choices if each.get("type", "string") == "string"]

    def admits(self, value: object) -> bool:
        return admits(self.types, TYPES[type(value)])

    def is_empty(self, value: object) -> bool:
        """Whether a null or a blank stands for no value here. It does not where it is a valid value."""
        if value is None:
            return "null" not in self.types
        return isinstance(value, str) and not value.strip() and not any(_may_be(each, value) for each in self._strings)

    def typed(self, text: str, *, quoted: bool) -> Any:
        """The value that a text stands for. Only the schema can tell the string 1 from the number."""
        if not self._strings:
            value = parse_literal(text, text)
            if isinstance(value, float) and value.is_integer() and "number" not in self.types:
                value = int(value)
            return value if self.admits(value) or not quoted else text
        if quoted or any(text in listed(each, "enum") for each in self._strings):
            return text
        value = parse_literal(text, text) if text in WORDS or parse_json(text) is not None else text
        respelled = isinstance(value, str) or (isinstance(value, float) and dump_json(value) != text)  # as 1.10 is
        return value if self.admits(value) and not respelled else text


class CallWriter:
    def __init__(self, tools: Mapping[str, Tool], stream: Callable[[str, str], object] | None) -> None:
        """`tools` is keyed by every name that a model may write. `stream` takes a tool's name and a piece of JSON."""
        self.written_name = ""
        self.tool: Tool | None = None
        self.streaming = False
        self.given: set[str] = set()
        self._tools = tools
        self._stream = stream
        self._enum_values: dict[str, Any] = {}  # they may rule out some shapes of a union
        self._unsent = ["{"]
        self._length = 1
        self._separator = ""

    def begin(self, name: str) -> None:
        self.written_name = name
        self.tool = self._tools.get(name)
        if not self.tool:
            raise MalformedError

    def parameter(self, key: str) -> Parameter:
        assert self.tool
        required = any(key in listed(shape, "required") for shape in self.tool.shapes(self._enum_values))
        return Parameter(self.tool.choices(key, self._enum_values), required=required)

    def claim(self, key: str) -> Parameter:
        """An argument that is given twice has no one value."""
        if key in self.given:
            raise MalformedError
        self.given.add(key)
        return self.parameter(key)

    def expects(self, key: str) -> bool:
        """Whether an argument of this name may still come."""
        assert self.tool
        return key not in self.given and any(
            key in properties(shape) or shape.get("additionalProperties", not properties(shape)) is not False
            for shape in self.tool.shapes(self._enum_values)
        )

    def has_required(self) -> bool:
        assert self.tool
        return any(
            self.given >= set(map(str, listed(shape, "required"))) for shape in self.tool.shapes(self._enum_values)
        )

    def add(self, key: str, parameter: Parameter, value: object) -> None:
        if parameter.required or not parameter.is_empty(value):
            if parameter.has_enum:
                self._enum_values[key] = value
            self.open(key)
            self.write(dump_json(value))

    def open(self, key: str) -> None:
        self.write(f"{self._separator}{dump_json(key)}: ")
        self._separator = ", "

    def write(self, text: str) -> None:
        self._unsent.append(text)
        self._length += len(text)
        if self._stream and self.tool and self._length > _STREAM_AFTER:
            self.streaming = True
            self._stream(self.tool.name, "".join(self._unsent))
            self._unsent.clear()

    def close(self) -> str:
        """What has not been streamed, with the brace that makes it valid JSON."""
        return "".join(self._unsent) + "}"


class TextArgument:
    """An argument that the model writes as text, in quotes or bare. It streams once it is sure to be a string."""

    def __init__(self, call: CallWriter, key: str, parameter: Parameter, *, quoted: bool) -> None:
        self._call = call
        self._key = key
        self._parameter = parameter
        self._quoted = quoted
        self._held: list[str] = []
        self.length = 0
        self._streaming = False

    def write(self, text: str) -> None:
        if self._streaming:
            self._call.write(escaped(text))
            return
        self._held.append(text)
        self.length += len(text)
        if self.length - len(text) <= _LONGEST_SCALAR < self.length and self._is_string():
            self._streaming = True
            self._call.open(self._key)
            self._call.write('"' + escaped("".join(self._held)))

    def close(self) -> None:
        if self._streaming:
            self._call.write('"')
        else:
            self._call.add(self._key, self._parameter, self._parameter.typed("".join(self._held), quoted=self._quoted))

    def _is_string(self) -> bool:
        container = {"[": "array", "{": "object"}.get("".join(self._held)[:_LONGEST_SCALAR].lstrip()[:1])
        return "string" in self._parameter.types and (self._quoted or container not in self._parameter.types)


def read_arguments(reader: LiteralReader, call: CallWriter) -> Reading[None]:
    """Arguments that are written as one object."""

    def argument(_: int) -> Reading[None]:
        key = yield from reader.key()
        parameter = call.claim(key)
        opening = yield from reader.scanner.peek(*reader.quotes, *BRACKETS)
        if opening in reader.quotes:
            text = TextArgument(call, key, parameter, quoted=True)
            yield from reader.string(text.write)
            text.close()
        elif opening:
            call.open(key)
            yield from reader.value(call.write)
        else:
            word = yield from reader.word()
            value = scalar(word)
            fits = value is None or parameter.admits(value)
            call.add(key, parameter, value if fits else parameter.typed(word, quoted=False))

    return reader.members("{", argument)


def _may_be(string: Schema, blank: str) -> bool:
    if "enum" in string:
        return blank in listed(string, "enum")
    return bool(blank) or not (string.get("minLength") or "format" in string)
