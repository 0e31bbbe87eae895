"""A model's chat template, rendered in Jinja's sandbox the way transformers renders it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from dflash2.errors import DFlash2Error, first_line

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens

    def render(
        self, messages: Sequence[Message], tools: list[Any] | None = None, variables: Mapping[str, Any] | None = None
    ) -> str:
        """The conversation as text. Unless `add_generation_prompt` is a false variable, it opens the next reply."""
        check_messages(messages)
        messages = [{**message, "content": text_of(message.get("content"))} for message in messages]
        own = {"messages": messages, "tools": tools, "documents": None}
        try:
            return self._template.render(
                {"add_generation_prompt": True, **(variables or {}), **self._special_tokens, **own}
            )
        except Exception as error:  # a template is a program, and can fail like any other
            raise DFlash2Error(
                f"The model's chat template failed on these messages: {first_line(error)}. "
                "Check their roles, order and content."
            ) from None

    @cached_property
    def _template(self) -> jinja2.Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        helpers = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        return environment.from_string(self.source, helpers)


def text_of(content: object) -> str | None:
    """A message's content as one string, or None if it holds anything but text."""
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        return "\n".join(part["text"] for part in content)
    return "" if content is None else content if isinstance(content, str) else None


def check_messages(messages: Sequence[Message]) -> None:
    example = '{"role": "user", "content": "Hi"}'
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise DFlash2Error(f"Messages must be a list with at least one entry, such as [{example}].")
    for number, message in enumerate(messages, 1):
        if not (
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and text_of(message.get("content")) is not None
            and ("content" in message or message.get("tool_calls"))
        ):
            raise DFlash2Error(f"Message {number} needs a role, and text as its content, such as {example}.")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
