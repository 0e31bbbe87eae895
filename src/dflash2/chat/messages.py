"""Messages in the shape that chat templates take: text as content, and a call's arguments as an object."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dflash2.chat.template import Message
from dflash2.chat.tools import parse_json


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
