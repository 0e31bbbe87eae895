"""The APIs' kinds of tool. A model knows only functions with flat names, so each kind is presented as one."""

from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple

import pydantic_core
from pydantic import AfterValidator, AliasChoices, AliasPath, Field

from dflash2.api.objects import ApiObject, Json
from dflash2.chat.tools import Tool, dump_json
from dflash2.errors import DFlash2Error

Name = Annotated[str, Field(max_length=128)]
Parameters = Annotated[Json, AfterValidator(lambda schema: schema or {"type": "object", "properties": {}})]

_DEFAULT_NAMESPACE = "functions"
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class ClientName(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str = ""
    kind: Literal["function", "custom", "tool_search"] = "function"

    @property
    def flat(self) -> str:
        """The tool's name as the model knows it."""
        if self.namespace in ("", _DEFAULT_NAMESPACE):
            return self.name
        return f"{self.namespace.removesuffix('__')}__{self.name}"


class Function(ApiObject):
    name: Name
    description: str = ""
    parameters: Parameters = Field(
        default_factory=dict, validate_default=True, validation_alias=AliasChoices("parameters", "input_schema")
    )
    strict: bool = False
    defer_loading: bool = False

    def define(self, namespace: str = "") -> "Definition":
        known = ClientName(self.name, namespace)
        return Definition(known, Tool(known.flat, self.description, self.parameters, self.strict), self.defer_loading)


class Custom(ApiObject):
    """OpenAI's tool that takes free text, which becomes the one argument `input`. Its grammar is only described."""

    name: Name
    description: str = ""
    defer_loading: bool = False
    grammar: str = Field(
        "",
        exclude=True,
        validation_alias=AliasChoices(AliasPath("format", "definition"), AliasPath("format", "grammar", "definition")),
    )

    def define(self, namespace: str = "") -> "Definition":
        known = ClientName(self.name, namespace, "custom")
        rule = f"It must match this grammar:\n{self.grammar.strip()}" if self.grammar else ""
        description = f"{self.description}\n\nGive the raw text as `input`. {rule}".strip()
        return Definition(known, Tool(known.flat, description, _FREE_TEXT), self.defer_loading)


class Definition(NamedTuple):
    known: ClientName
    tool: Tool
    deferred: bool = False


def free_text(arguments: str) -> str:
    """A custom tool's input, from its call's arguments, or from as much of them as has been written."""
    given = pydantic_core.from_json(arguments or "{}", allow_partial="trailing-strings")
    value = given.get("input", next(iter(given.values()), ""))
    return value if isinstance(value, str) else dump_json(value)


class Toolbox:
    """The tools of one request.

    A tool that is loaded or added in mid-conversation is defined by a message at that place. Adding it to the list at
    the top of the prompt would make the whole conversation miss the prefix cache.
    """

    def __init__(self) -> None:
        self.tools: dict[str, Tool] = {}
        self.client_names: dict[str, ClientName] = {}
        self.unlisted: set[str] = set()
        self._flat_names: dict[str, str] = {}  # by bare name
        self._shown: dict[str, Tool] = {}  # the definitions that the prompt holds so far

    @property
    def all_plain_functions(self) -> bool:
        return all(known == ClientName(known.name) for known in self.client_names.values())

    def declare(self, definitions: Iterable[Definition], *, may_defer: bool = False) -> None:
        """Tools for the top of the prompt. With `may_defer` the client can load deferred ones, so they are left out."""
        for known, tool, deferred in definitions:
            self._keep(known, tool)
            if deferred and may_defer:
                self.unlisted.add(tool.name)
            else:
                self._shown[tool.name] = tool

    def add(self, definitions: Iterable[Definition]) -> str:
        """Tools that arrive in mid-conversation, and the text that tells the model."""
        lines = []
        for known, tool, _ in definitions:
            if tool.name not in self.tools:
                self.unlisted.add(tool.name)
            self._keep(known, tool)
            lines.append(self.load(tool.name))
        return "\n".join(lines)

    def load(self, name: str) -> str:
        """The text for a reference to a tool: its definition, the first time."""
        tool = self.tools.get(name)
        if tool is None or self._shown.get(name) == tool:
            return f"The tool {name} is available."
        self._shown[name] = tool
        return f"The tool {name} is available: {dump_json(tool.described()['function'])}"

    def flat_name(self, known: ClientName) -> str:
        """A tool choice may leave out the namespace."""
        if known.namespace or known.flat in self.tools:
            return known.flat
        return self._flat_names.get(known.name, known.name)

    def _keep(self, known: ClientName, tool: Tool) -> None:
        if self.client_names.setdefault(tool.name, known).name != known.name:
            raise DFlash2Error(f"With their namespaces, two tools are named {tool.name!r:.60}. Rename one.")
        self._flat_names.setdefault(known.name, tool.name)
        self.tools[tool.name] = tool
