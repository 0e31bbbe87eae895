"""Turn a prompt file's records, in any of the usual schemas, into conversations that await a reply."""

import json
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from dflash2.data.records import Record, key_of, read_records
from dflash2.errors import DFlash2Error, notices
from dflash2.text.template import Message, text_of

# The first of these that a record has holds its prompt.
FIELDS = (
    *("messages", "conversations", "conversation", "turns"),
    *("prompt", "question", "problem", "instruction", "query", "input", "text", "content", "user", "message"),
)
_MAX_LISTED_ERRORS = 20
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "developer": "system"}


class Conversation(NamedTuple):
    messages: list[Message]
    follow_ups: tuple[str, ...] = ()  # the user's later turns, each sent after a reply
    tools: list[Any] | None = None  # as the file has them

    @property
    def openai_tools(self) -> list[Any] | None:
        """Many data sets list bare functions, without the wrapper that chat completions put around each."""
        return self.tools and [
            {"type": "function", "function": tool} if isinstance(tool, dict) and "name" in tool else tool
            for tool in self.tools
        ]


def user_turns(first: str, *follow_ups: str) -> Conversation:
    return Conversation([{"role": "user", "content": first}], follow_ups)


def read_prompts(path: Path, field: str | None = None, *, skip_bad: bool = False) -> list[Conversation]:
    """`field` names the column or key of the prompts, where it is not one of the usual ones."""
    fields = (key_of(field),) if field else FIELDS
    conversations = []
    empty = []
    bad = []
    for record in read_records(path, fields):
        try:
            if conversation := _conversation(record, fields):
                conversations.append(conversation)
            else:
                empty.append(record.where)
        except DFlash2Error as error:
            bad.append(error)
    if bad and not (skip_bad and conversations):
        raise bad[0]
    if bad:
        notices.warning("Bad rows skipped: %d.\n  %s", len(bad), "\n  ".join(map(str, bad[:_MAX_LISTED_ERRORS])))
    if empty:
        notices.warning("Empty prompts skipped: %d. The first is at %s.", len(empty), empty[0])
    if not conversations:
        raise DFlash2Error(f"{path} holds no prompts. Write one on each line.")
    return conversations


def _conversation(record: Record, fields: tuple[str, ...]) -> Conversation | None:
    value = record.value
    row = {}
    if isinstance(value, DFlash2Error):
        raise value
    if isinstance(value, dict):
        row = {key_of(key): item for key, item in value.items()}
        present = [field for field in fields if field in row]
        if not present:
            raise DFlash2Error(
                f"{record.where} has no `{fields[0] if len(fields) == 1 else 'prompt'}`, only "
                f"{', '.join(value) or 'an empty object'}. Name the one that holds the prompt with --field."
            )
        field = next((field for field in present if row[field] is not None), present[0])
        value = row[field]
        if field == "instruction" and isinstance(value, str):  # Alpaca and Dolly
            value = "\n\n".join(part for part in (value, row.get("input"), row.get("context")) if _has_text(part))

    if value in (None, []) or (isinstance(value, str) and not _has_text(value)):
        return None
    if isinstance(value, str):
        value = [value]
    if isinstance(value, list) and all(map(_has_text, value)):
        conversation = user_turns(*value)
    elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
        conversation = Conversation([_message(item, record) for item in value])
        while conversation.messages and conversation.messages[-1]["role"] in ("assistant", "system"):
            conversation.messages.pop()  # the model generates the last reply itself
        if not any(_has_text(each["content"]) for each in conversation.messages if each["role"] != "system"):
            return None
    else:
        raise DFlash2Error(
            f"{record.where}: a prompt is text, a list of turns or a list of messages, not {value!r:.60}."
        )
    if _has_text(row.get("system")) and conversation.messages[0]["role"] != "system":
        conversation.messages.insert(0, {"role": "system", "content": row["system"]})
    tools = _parsed(row.get("tools"))
    return conversation._replace(tools=tools) if isinstance(tools, list) and tools else conversation


def _message(item: dict[str, Any], record: Record) -> Message:
    """An OpenAI or ShareGPT message."""
    item = {key_of(key): value for key, value in item.items() if value is not None}
    role = item.pop("from", item.get("role"))
    content = text_of(item.pop("value", item.get("content")))
    if not isinstance(role, str) or content is None:
        raise DFlash2Error(f"{record.where}: every message needs a `role`, and text as its `content`.")
    for call in item["tool_calls"] if isinstance(item.get("tool_calls"), list) else ():
        if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
            function["arguments"] = _parsed(function.get("arguments", {}))  # templates expect an object
    return item | {"role": _ROLES.get(key_of(role), key_of(role)), "content": content}


def _parsed(value: object) -> object:
    """JSON that was stored as a string, as the OpenAI API stores a call's arguments."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _has_text(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and bool(value.strip())
