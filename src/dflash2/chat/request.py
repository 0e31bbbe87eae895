"""A chat request in no API's terms. The library and each of the server's APIs build one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from dflash2.chat.grammar import check_schema
from dflash2.chat.messages import forced_tool_name, read_messages, read_tools
from dflash2.chat.reasoning import Reasoning
from dflash2.chat.tools import Tool
from dflash2.config.options import Effort
from dflash2.errors import DFlash2Error
from dflash2.text.template import Message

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
    """

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None
    parallel_calls: bool = True
    reasoning: Reasoning | None = None
    answer_prefix: str = ""
    template_variables: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_openai(
        cls,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        tool_choice: str | Mapping[str, Any] | None = "auto",
        parallel_tool_calls: bool = True,
        reasoning_effort: Effort | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Self:
        """From the fields of a chat completions request."""
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise DFlash2Error('chat_template_kwargs must be a mapping, such as {"enable_thinking": False}.')
        forced_tool = None if tool_choice in (None, "auto", "none", "required") else forced_tool_name(tool_choice)
        required = forced_tool is not None or tool_choice == "required"
        return cls(
            read_messages(messages),
            read_tools(tools),
            tool_choice="required" if required else "none" if tool_choice == "none" else "auto",
            forced_tool=forced_tool,
            parallel_calls=parallel_tool_calls,
            reasoning=Reasoning.at(reasoning_effort, "reasoning_effort"),
            template_variables=chat_template_kwargs or {},
        )

    def __post_init__(self) -> None:
        if len(self.tools) > MAX_TOOLS:
            raise DFlash2Error(f"There are {len(self.tools):,} tools. Give at most {MAX_TOOLS}.")
        for tool in self.tools:
            if not re.fullmatch(r"[\w.-]{1,128}", tool.name):
                raise DFlash2Error(f"A tool is named {tool.name!r:.60}. Use 1 to 128 letters, digits, _, . or -.")
            check_schema(tool.parameters, f"tool {tool.name}")
        if self.must_call and not self.callable_tools:
            raise DFlash2Error(f"tool_choice asks for {self.forced_tool or 'a call'!r:.60}. Add that tool to `tools`.")

    @property
    def must_call(self) -> bool:
        return self.tool_choice == "required" or self.forced_tool is not None

    @property
    def offered_tools(self) -> Sequence[Tool]:
        return () if self.tool_choice == "none" else self.tools

    @property
    def callable_tools(self) -> Sequence[Tool]:
        return [tool for tool in self.offered_tools if self.forced_tool in (None, tool.name)]

    @property
    def skips_reasoning(self) -> bool:
        return bool(self.answer_prefix or (self.reasoning and not self.reasoning.enabled))
