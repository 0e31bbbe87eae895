"""Messages and tools in the shape of OpenAI's chat completions, converted to what chat templates take."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dflash2.chat.tools import Tool, parse_json
from dflash2.errors import DFlash2Error
from dflash2.text.template import Message, text_of

_MESSAGE = '{"role": "user", "content": "Hi"}'
_TOOL = '{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}'
_TOOL_CALL = '{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}'
_CONVERTED_TYPES = ("custom", "allowed_tools", "image_url", "video_url", "input_audio", "file")
NO_PARAMETERS = {"type": "object", "properties": {}}


def read_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Content becomes one string and a call's arguments an object. Unknown roles and keys go on to the template."""
    if not _is_list(messages) or not messages:
        raise DFlash2Error(f"Messages must be a list with at least one entry, such as [{_MESSAGE}].")
    result: list[dict[str, Any]] = []
    for number, given in enumerate(messages, 1):
        message = _read_message(given, number)
        if message["role"] == "developer":
            message["role"] = "system"
            if len(result) == 1 and result[0]["role"] == "system":
                message = merge_system_messages([result.pop(), message])[0]
        result.append(message)
    return result


def read_tools(tools: Sequence[Mapping[str, Any]] | None) -> list[Tool]:
    if tools is not None and not _is_list(tools):
        raise DFlash2Error(f"tools must be a list, such as [{_TOOL}].")
    result = []
    for number, tool in enumerate(tools or (), 1):
        function = _function_of(tool)
        description = function.get("description") or ""
        parameters = function.get("parameters") or function.get("input_schema") or NO_PARAMETERS
        if not function or not isinstance(description, str) or not isinstance(parameters, Mapping):
            raise DFlash2Error(f"Tool {number} must be a function with a name and a JSON schema, such as {_TOOL}.")
        result.append(Tool(function["name"], description, parameters, bool(function.get("strict"))))
    return result


def needs_conversion(*given: object) -> bool:
    """Whether messages, tools or a tool choice hold a picture, a custom tool or the like, which `bodies` converts."""
    for each in given:
        if isinstance(each, Mapping):
            if each.get("type") in _CONVERTED_TYPES or needs_conversion(each.get("content"), each.get("tool_calls")):
                return True
        elif isinstance(each, list | tuple) and needs_conversion(*each):
            return True
    return False


def forced_tool_name(tool_choice: object) -> str:
    if not (function := _function_of(tool_choice)):
        raise DFlash2Error(
            f"tool_choice cannot be {tool_choice!r:.60}. Use 'auto', 'none', 'required', "
            'or {"type": "function", "function": {"name": "f"}}.'
        )
    return function["name"]


def assistant_message(content: str, reasoning: str, tool_calls: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Templates test whether these keys are present, so empty ones are left out."""
    optional = {"reasoning_content": reasoning, "tool_calls": list(tool_calls)}
    return {"role": "assistant", "content": content} | {key: value for key, value in optional.items() if value}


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


def _read_message(given: object, number: int) -> dict[str, Any]:
    if not (
        isinstance(given, Mapping)
        and isinstance(role := given.get("role"), str)
        and (content := text_of(given.get("content"))) is not None
        and ("content" in given or role in ("assistant", "tool"))
    ):
        raise DFlash2Error(f"Message {number} needs a role, and text as its content, such as {_MESSAGE}.")
    message = {key: value for key, value in given.items() if value is not None} | {"content": content}
    if role == "tool":
        return {"tool_call_id": ""} | message
    if role != "assistant":
        return message
    calls: Any = message.pop("tool_calls", ())
    if not _is_list(calls) or not all(map(_function_of, calls)):
        raise DFlash2Error(f"The tool_calls of message {number} must be a list of calls, such as [{_TOOL_CALL}].")
    reasoning = message.pop("reasoning_content", "") or message.get("reasoning", "")
    return message | assistant_message(content, reasoning, map(_read_tool_call, calls))


def _read_tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return past_tool_call(call.get("id") or "", function["name"], function.get("arguments") or {})


def _function_of(given: object) -> Mapping[str, Any]:
    """The named function inside a tool, a call or a tool_choice. It is empty if there is none."""
    function = given.get("function") if isinstance(given, Mapping) else None
    return function if isinstance(function, Mapping) and isinstance(function.get("name"), str) else {}


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)
