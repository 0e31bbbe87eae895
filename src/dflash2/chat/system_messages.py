"""System messages in mid-conversation, which agents send after each tool result and many chat templates mishandle."""

from collections.abc import Callable, Sequence
from typing import Any

from dflash2.chat.messages import assistant_message, merge_system_messages, past_tool_call
from dflash2.chat.tools import Tool
from dflash2.errors import DFlash2Error
from dflash2.text.template import Message

_MOST_FRAMING = 80  # the characters that a template may put around a message: its role and end markers


def takes_later_system_messages(render: Callable[[Sequence[Message], Sequence[Tool]], str]) -> bool:
    """Whether a template writes such a message in its place, and changes nothing else. Found by rendering one.

    Qwen3.5's template raises an error, gpt-oss's drops the message, and Muse Glimmer's repeats every tool under it.
    """
    tools = [Tool("look", "Looks around.", {"type": "object", "properties": {}})]
    history = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        assistant_message("", "A thought.", [past_tool_call("123456789", "look", {})]),
        {"role": "tool", "content": "A result.", "tool_call_id": "123456789"},
    ]
    reminder = "A reminder."
    try:
        before = render(history, tools)
        after = render([*history, {"role": "system", "content": reminder}], tools)
    except DFlash2Error:
        return False
    start, result, rest = after.partition("A result.")
    return before.startswith(start + result) and reminder in rest and len(after) - len(before) <= _MOST_FRAMING


def fold_system_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Move each later system message, in tags, into the user message or tool result before it, or else after it.

    As a user message of its own it would begin a new turn, and templates drop the reasoning of earlier turns.
    """
    turns: list[tuple[dict[str, Any], list[str]]] = []  # each message, with the paragraphs of its content
    for message in merge_system_messages(messages):
        role = message["role"]
        previous = turns[-1][0]["role"] if turns else None
        text = f"<system>{message['content']}</system>" if role == "system" and turns else message["content"]
        if role == "system" and turns and previous != "assistant":
            turns[-1][1].append(text)
        elif role in ("user", "tool") and previous == "system" and len(turns) > 1:
            turns[-1] = message, [*turns[-1][1], text]
        else:
            turns.append((message, [text]))
    folded = [message | {"content": "\n\n".join(paragraphs)} for message, paragraphs in turns]
    # One that is left has only the assistant's messages beside it, so it does begin a turn.
    return folded[:1] + [each | {"role": "user"} if each["role"] == "system" else each for each in folded[1:]]
