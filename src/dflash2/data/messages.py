"""The messages of a data set, from the formats that trainers and request logs use, as chat templates take them."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dflash2.chat.messages import needs_conversion
from dflash2.data.records import key_of
from dflash2.errors import DFlash2Error
from dflash2.text.template import Message, text_of

_ROLES = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(("gpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")  # such a turn's text is a call, or a list of calls


def parsed(value: object) -> object:
    """A list or an object that was stored as a string: in JSON, or as Python prints it, which pandas writes to CSV."""
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value)
    return value


def needs_the_server(items: list[Message], row: Mapping[str, Any]) -> bool:
    """Whether they hold more than plain messages: Responses items, Anthropic blocks, pictures or custom tools."""
    return (
        isinstance(row.get("system"), list)
        or needs_conversion(row.get("tools"))
        or any("type" in item and "role" not in item and "from" not in item for item in items)
        or any(isinstance(item.get("content"), list) and text_of(item["content"]) is None for item in items)
    )


def read_as_the_server(body: Mapping[str, Any]) -> tuple[list[Message], list[Any]]:
    """The messages and tools of a request to any of its APIs."""
    from dflash2.chat.bodies import read_body  # only this needs pydantic

    request = read_body({key: value for key, value in body.items() if value})
    return list(request.messages), [tool.described() for tool in request.listed_tools]


def read_turns(items: list[Message]) -> list[Message]:
    """OpenAI or ShareGPT messages. Calls that have turns of their own join the assistant's message before them."""
    messages: list[Message] = []
    for message in map(_message, items):
        if message["role"] in _CALL_ROLES:
            reply = messages.pop() if messages and messages[-1]["role"] == "assistant" else {}
            calls = [*reply.get("tool_calls", ()), *_calls(message["content"])]
            message = {"role": "assistant", "content": "", **reply, "tool_calls": calls}
        messages.append(message)
    return messages


def _message(given: Message) -> dict[str, Any]:
    item = {key_of(key): value for key, value in given.items() if value is not None}
    role = item.pop("from", item.get("role"))
    content = text_of(item.pop("value", item.get("content")))
    if not isinstance(role, str) or content is None:
        raise DFlash2Error("every message needs a `role`, and text as its `content`.")
    if calls := item.pop("function_call", None) or item.get("tool_calls"):
        item["tool_calls"] = _calls(calls)
    return item | {"role": _ROLES.get(key_of(role), key_of(role)), "content": content}


def _calls(stored: object) -> list[dict[str, Any]]:
    """From a call or a list of them, with or without the `function` wrapper, and in JSON text at any level."""
    stored = parsed(stored) or []
    calls = []
    for each in map(parsed, stored if isinstance(stored, list) else [stored]):
        call = each if isinstance(each, dict) and "function" in each else {"type": "function", "function": each}
        function = parsed(call["function"])
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise DFlash2Error(f"a tool call needs a `name` and `arguments`, and this one is {each!r:.60}.")
        calls.append(call | {"function": function | {"arguments": parsed(function.get("arguments", {}))}})
    return calls
