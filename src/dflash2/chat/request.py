"""A chat request in no API's terms. The library and each of the server's APIs build one."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from dflash2.chat.grammar import check_schema
from dflash2.chat.reasoning import Reasoning
from dflash2.chat.template import Message
from dflash2.chat.tools import Tool, parse_json
from dflash2.errors import DFlash2Error

MAX_TOOLS = 512


@dataclass(frozen=True)
class ChatRequest:
    """
    Attributes:
        messages: As chat templates take them, with text as content, and a call's arguments as an object.
        tool_choice: Whether the reply may or must call tools.
        forced_tool: The one tool to call, once.
        answer_prefix: The answer's first words, which the reply continues.
        template_variables: More variables for the chat template.
        allowed_tools: The only tools that may be called. The prompt lists the others too, and so stays cached.
        deferred_tools: The tools that may be called, but which the prompt does not list: a message defines them.
        ending: Whether the prompt opens a new reply, stays inside its last message, or ends after that message.
        all_plain_functions: Whether the client gave every tool as a plain function, outside any namespace.
    """

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None
    parallel_calls: bool = True
    reasoning: Reasoning | None = None
    answer_prefix: str = ""
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    allowed_tools: Collection[str] | None = None
    deferred_tools: Collection[str] = ()
    ending: Literal["new_reply", "inside_message", "after_message"] = "new_reply"
    all_plain_functions: bool = True

    def __post_init__(self) -> None:
        if len(self.tools) > MAX_TOOLS:
            raise DFlash2Error(f"There are {len(self.tools):,} tools. Give at most {MAX_TOOLS}.")
        for tool in self.tools:
            if not re.fullmatch(r"[\w.-]{1,128}", tool.name):
                raise DFlash2Error(f"A tool is named {tool.name!r:.60}. Use 1 to 128 letters, digits, _, . or -.")
            check_schema(tool.parameters, f"tool {tool.name}")
        if unknown := set(self.allowed_tools or ()) - {tool.name for tool in self.tools}:
            raise DFlash2Error(f"tool_choice allows {min(unknown)!r:.60}. Add that tool to `tools`.")
        if self.must_call and not self.callable_tools:
            raise DFlash2Error(f"tool_choice asks for {self.forced_tool or 'a call'!r:.60}. Add that tool to `tools`.")

    @property
    def must_call(self) -> bool:
        return self.tool_choice == "required" or self.forced_tool is not None

    @property
    def offered_tools(self) -> Sequence[Tool]:
        return () if self.tool_choice == "none" else self.tools

    @property
    def listed_tools(self) -> Sequence[Tool]:
        """The tools that the chat template is given. It explains how to call tools only if there are some."""
        listed = [t for t in self.offered_tools if t.name not in self.deferred_tools or t.name == self.forced_tool]
        return listed or self.offered_tools

    @property
    def callable_tools(self) -> Sequence[Tool]:
        names = self.allowed_tools if self.forced_tool is None else [self.forced_tool]
        return [tool for tool in self.offered_tools if names is None or tool.name in names]

    @property
    def is_begun(self) -> bool:
        """Whether the prompt already holds the start of the reply."""
        return bool(self.answer_prefix) or self.ending == "inside_message"

    @property
    def skips_reasoning(self) -> bool:
        return self.is_begun or bool(self.reasoning and not self.reasoning.enabled)


def past_tool_call(call_id: str, name: str, arguments: object) -> dict[str, Any]:
    """A call in the history, as chat templates take it. Arguments that are no JSON object stay visible as they were."""
    value = parse_json(arguments or "{}") if isinstance(arguments, str) else arguments
    value = value if isinstance(value, Mapping) else {"arguments": arguments}
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": value}}


def merge_system_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Join the leading system messages into one, since many templates read only the first."""
    count = next((i for i, message in enumerate(messages) if message["role"] != "system"), len(messages))
    if count > 1:
        content = "\n\n".join(message["content"] for message in messages[:count])
        messages = [{"role": "system", "content": content}, *messages[count:]]
    return [dict(message) for message in messages]
