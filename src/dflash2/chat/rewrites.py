"""Ways to restate a conversation, for a chat template that would refuse or drop a part of it as it is."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from dflash2.chat.formats.base import ToolFormat
from dflash2.chat.request import merge_system_messages
from dflash2.chat.template import Message
from dflash2.chat.tools import dump_json

Messages = Sequence[Message]
Rewrite = Callable[[Messages], Messages]

_TOOL_INSTRUCTIONS = (
    "You can call these tools:\n{}\n\nTo call one, write:\n"
    '<tool_call>\n{{"name": <its name>, "arguments": <a JSON object>}}\n</tool_call>'
)


def content_as_parts(messages: Messages, roles: Sequence[str] = ("system", "user", "assistant", "tool")) -> Messages:
    return [
        {**each, "content": [{"type": "text", "text": each["content"] or ""}]} if each["role"] in roles else each
        for each in messages
    ]


def join_neighbours(messages: Messages) -> Messages:
    """For a template that wants the user and the assistant to alternate."""
    joined: list[Message] = []
    for message in messages:
        before = joined[-1] if joined else {}
        if before.get("role") == message["role"] in ("user", "assistant") and not before.get("tool_calls"):
            message = {**joined.pop(), **message, "content": _paragraphs(before["content"], message["content"])}
        joined.append(message)
    return joined


def system_into_user(messages: Messages) -> Messages:
    first, *rest = messages
    if first["role"] != "system":
        return messages
    if rest and rest[0]["role"] == "user":
        return [{**rest[0], "content": _paragraphs(first["content"], rest[0]["content"])}, *rest[1:]]
    return [{**first, "role": "user"}, *rest]


def fold_later_system_messages(messages: Messages) -> Messages:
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
    # A system message that is still left stands between two of the assistant's, so it has to become a user's turn.
    return folded[:1] + [each | {"role": "user"} if each["role"] == "system" else each for each in folded[1:]]


def tools_into_system(messages: Messages, tools: Sequence[Any]) -> Messages:
    """List the tools, and explain Qwen3's format for calling them."""
    instructions = _TOOL_INSTRUCTIONS.format("\n".join(dump_json(tool["function"]) for tool in tools))
    if messages[0]["role"] == "system":
        return [{**messages[0], "content": _paragraphs(messages[0]["content"], instructions)}, *messages[1:]]
    return [{"role": "system", "content": instructions}, *messages]


def short_call_ids(messages: Messages) -> Messages:
    """Mistral's templates insist on nine letters or digits."""

    def short(call_id: str) -> str:
        return hashlib.sha256(call_id.encode(errors="surrogatepass")).hexdigest()[:9]

    return [
        {**each, "tool_call_id": short(each.get("tool_call_id", ""))} if each["role"] == "tool" else each
        for each in _with_calls(messages, lambda call: {**call, "id": short(call.get("id", ""))})
    ]


def arguments_as_json(messages: Messages) -> Messages:
    def encoded(call: Message) -> Message:
        return {**call, "function": {**call["function"], "arguments": dump_json(call["function"]["arguments"])}}

    return _with_calls(messages, encoded)


def calls_as_text(messages: Messages, form: ToolFormat) -> Messages:
    rewritten = []
    for message in map(dict, messages):
        if calls := [call["function"] for call in message.pop("tool_calls", ())]:
            written = (form.write_call(call["name"], call["arguments"]) for call in calls)
            message["content"] = "\n".join(filter(None, [message["content"], *written]))
        rewritten.append(message)
    return rewritten


def results_as_user(messages: Messages) -> Messages:
    """The results of one message's calls share a user's turn."""
    rewritten: list[Message] = []
    for before, message in zip([None, *messages], messages, strict=False):
        if message["role"] == "tool":
            earlier = f"{rewritten.pop()['content']}\n" if before and before["role"] == "tool" else ""
            message = {"role": "user", "content": f"{earlier}<tool_response>\n{message['content']}\n</tool_response>"}
        rewritten.append(message)
    return rewritten


def one_call_a_message(messages: Messages) -> Messages:
    """Each of a message's calls becomes a message, followed by its result."""
    arranged: list[Message] = []
    waiting: list[Any] = []  # the calls of the latest assistant message that have no result yet
    head: Message = {}  # its text and reasoning, which go with the first call

    def add_call(index: int) -> None:
        nonlocal head
        arranged.append({"role": "assistant", "content": "", **head, "tool_calls": [waiting.pop(index)]})
        head = {}

    for message in messages:
        if message["role"] == "tool" and waiting:
            add_call(next((i for i, call in enumerate(waiting) if call.get("id") == message.get("tool_call_id")), 0))
        while message["role"] != "tool" and waiting:
            add_call(0)
        if message.get("tool_calls"):
            waiting += message["tool_calls"]
            head = message
        else:
            arranged.append(message)
    while waiting:
        add_call(0)
    return arranged


def text_before_calls(messages: Messages) -> Messages:
    """The text beside a call becomes a message of its own."""
    rewritten: list[Message] = []
    for message in messages:
        if message.get("tool_calls") and message["content"]:
            rewritten.append({"role": "assistant", "content": message["content"]})
            message = {**message, "content": ""}
        rewritten.append(message)
    return rewritten


def reasoning_under(messages: Messages, key: str) -> Messages:
    return [{**each, key: each["reasoning_content"]} if "reasoning_content" in each else each for each in messages]


def reasoning_with_text(messages: Messages) -> Messages:
    """Beside a call, gpt-oss's template takes either `thinking` or text, and renders both as reasoning."""
    return [
        {**each, "thinking": _paragraphs(each["reasoning_content"], each["content"]), "content": ""}
        if "reasoning_content" in each and each.get("tool_calls")
        else each
        for each in messages
    ]


def reasoning_in_content(messages: Messages, form: ToolFormat) -> Messages:
    """Only the reasoning since the user last spoke, which is what the templates of reasoning models keep."""
    start = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=0)
    rewritten = list(messages[:start])
    for message in map(dict, messages[start:]):
        if (form.reasons or message.get("tool_calls")) and (reasoning := message.pop("reasoning_content", "")):
            padding = form.after_reasoning[:1]
            tagged = f"{form.reasoning_start}{padding}{reasoning}{padding}{form.reasoning_end}{form.after_reasoning}"
            message["content"] = tagged + message["content"]
        rewritten.append(message)
    return rewritten


def _with_calls(messages: Messages, change: Callable[[Message], Message]) -> Messages:
    return [
        {**each, "tool_calls": list(map(change, each["tool_calls"]))} if each.get("tool_calls") else each
        for each in messages
    ]


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
