"""The ways in which data sets spell a conversation, restated as the messages of a request."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from dflash2.api.prompt_files.records import key_of

_ROLES = {
    **dict.fromkeys(("human", "inst"), "user"),
    **dict.fromkeys(("gpt", "bot", "model", "/inst"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response", "ipython"), "tool"),
}
# How the usual chat templates begin a turn: ChatML, Llama 3, Gemma, Zephyr and Phi, Mistral, and Guanaco.
_TURN = re.compile(
    r"<\|im_start\|>(\w+)|<\|start_header_id\|>(\w+)<\|end_header_id\|>|<start_of_turn>(\w+)"
    r"|<\|(system|user|assistant)\|>|\[(/?INST)\]|### (Human|Assistant):"
)
_ENDS = re.compile(
    r"(\s|</?s>|<bos>|<eos>|<end_of_turn>|<\|(im_end|eot_id|end|endoftext|(begin|end)_of_text)\|>){0,64}\Z"
)


def parsed(value: object) -> Any:
    """A list or an object that was stored as a string: in JSON, or as Python prints it, which pandas writes to CSV."""
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value)
    return value


def rendered_turns(text: str) -> list[dict[str, Any]] | None:
    """The messages of a chat to which a template was applied already. None for any other text."""
    text = re.sub(r"(?s)\[INST\]\s*<<SYS>>(.{0,100000}?)<</SYS>>", r"<|system|>\1[INST]", text, count=1)  # Llama 2's
    if not (turns := list(_TURN.finditer(text))) or not _ENDS.match(text[: turns[0].start()]):
        return None
    contents = (
        text[turn.end() : end] for turn, end in zip(turns, [*map(re.Match.start, turns[1:]), None], strict=True)
    )
    return [
        {"role": turn[turn.lastindex or 0], "content": _ENDS.sub("", content).strip()}
        for turn, content in zip(turns, contents, strict=True)
    ]


def as_messages(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """ShareGPT's keys and roles become OpenAI's. A turn that is a call joins the assistant's message before it."""
    messages: list[dict[str, Any]] = []
    for item in items:
        renamed = {"from": "role", "value": "content"}
        message = {renamed.get(key_of(key), key_of(key)): value for key, value in item.items() if value is not None}
        if isinstance(role := message.get("role"), str):
            message = {"content": ""} | message | {"role": _ROLES.get(key_of(role), key_of(role))}
        if calls := message.pop("function_call", None) or message.pop("tool_calls", None):
            message["tool_calls"] = _wrapped(calls)
        if message.get("role") in ("function_call", "tool_call"):
            reply = messages.pop() if messages and messages[-1].get("role") == "assistant" else {"role": "assistant"}
            message = reply | {"tool_calls": [*reply.get("tool_calls", ()), *_wrapped(message["content"])]}
        messages.append(message)
    return messages


def _wrapped(calls: object) -> list[Any]:
    """From a call or a list of them, with or without the `function` wrapper, and in JSON text at any level."""
    listed = map(parsed, calls if isinstance(calls := parsed(calls), list) else [calls])
    wrapped = (each if isinstance(each, dict) and "function" in each else {"function": each} for each in listed)
    return [each | {"function": parsed(each["function"])} for each in wrapped]
