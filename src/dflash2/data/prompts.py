"""Turn a prompt file's records, in any of the usual schemas, into conversations that await a reply."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from dflash2.data.messages import needs_the_server, parsed, read_as_the_server, read_turns
from dflash2.data.records import Record, key_of, read_records
from dflash2.data.traffic import check_record_version
from dflash2.errors import DFlash2Error, notices
from dflash2.text.template import Message

_LIST_FIELDS = ("messages", "conversations", "conversation", "turns")
# The first of these that a record has holds its prompt. `user` is last, because it often holds a name.
FIELDS = (
    *_LIST_FIELDS,
    *("prompt", "question", "problem", "instruction", "query", "input", "text", "content", "message"),
    *("request", "body", "user"),
)
_REPLY_FIELDS = ("output", "response", "completion", "answer")
_LABEL = re.compile(r"[\w.@:/#-]*", re.ASCII)
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']""")
_MAX_LISTED_ERRORS = 20


class Conversation(NamedTuple):
    messages: list[Message]
    follow_ups: tuple[str, ...] = ()  # the user's later turns, each sent after a reply
    tools: list[Any] | None = None  # as the file has them
    reply: Message | None = None  # the file's own answer to the last message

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
    """`field` names the column or key of the prompts, or a dotted path to it, where it is not one of the usual ones."""
    if field:
        records = read_records(path, {key_of(field), key_of(field.partition(".")[0])})
        fields: Sequence[str] = [key_of(field)]
    else:
        records = read_records(path, FIELDS)
        fields = _ranked_fields(records, path)
    conversations = []
    empty = []
    bad = []
    for record in records:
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


def _ranked_fields(records: Sequence[Record], path: Path) -> list[str]:
    """`FIELDS`, with those that hold only ids, counts or single words in this file moved behind those with text."""
    has_text: dict[str, bool] = {}
    for row in (record.value for record in records if isinstance(record.value, dict)):
        for key, value in row.items():
            text = isinstance(value, list | dict) or (isinstance(value, str) and not _LABEL.fullmatch(value))
            has_text[key] = has_text.get(key, False) or text
    with_text = {key_of(key) for key, text in has_text.items() if text} - {"user"}
    fields = sorted(FIELDS, key=lambda field: field not in with_text)
    names = set(map(key_of, has_text))
    found = [field for field in fields if field in names and not (field == "input" and "instruction" in names)]
    if len(found) > 1 or (found and found[0] not in with_text and len(names) > 1):
        notices.warning(
            "The prompts of %s are read from `%s`. Name another column or key with --field.", path, found[0]
        )
    return fields


def _find_prompt(record: Record, fields: Sequence[str]) -> tuple[str, Any, dict[str, Any]]:
    """The prompt's key and value, and the object that holds it, where a system prompt and tools may stand too."""
    row = {key_of(key): item for key, item in record.value.items()}
    present = [field for field in fields if field in row]
    head, dot, rest = fields[0].partition(".")
    if not present and dot and isinstance(inner := parsed(row.get(head)), dict | list):
        inner = inner if isinstance(inner, dict) else {str(index): item for index, item in enumerate(inner)}
        return _find_prompt(Record(f"{record.where}, in `{head}`,", inner), [rest])
    if not present:
        raise DFlash2Error(
            f"{record.where} has no `{fields[0] if len(fields) == 1 else 'prompt'}`, only "
            f"{', '.join(record.value) or 'an empty object'}. Name the one that holds the prompt with --field."
        )
    field = next((field for field in present if row[field] is not None), present[0])
    value = row[field]
    if isinstance(value, dict):  # such as a logged request
        return _find_prompt(Record(f"{record.where}, in `{field}`,", value), FIELDS)
    if isinstance(value, str) and (_MESSAGES_AS_TEXT.match(value) or (field in _LIST_FIELDS and value[:1] == "[")):
        value = parsed(value)
    if field == "instruction" and isinstance(value, str):  # Alpaca and Dolly
        value = "\n\n".join(part for part in (value, row.get("input"), row.get("context")) if _has_text(part))
    return field, value, row


def _conversation(record: Record, fields: Sequence[str]) -> Conversation | None:
    if isinstance(record.value, DFlash2Error):
        raise record.value
    if isinstance(record.value, dict):
        check_record_version(record.value, record.where)
    field, value, row = _find_prompt(record, fields) if isinstance(record.value, dict) else ("", record.value, {})
    if value in (None, []) or (isinstance(value, str) and not _has_text(value)):
        return None
    try:
        conversation = _read(field, [value] if isinstance(value, str) else value, row)
    except DFlash2Error as error:
        raise DFlash2Error(f"{record.where}: {error}") from None
    messages = conversation.messages
    reply = None if conversation.follow_ups else _reply_beside(row)
    while messages and messages[-1]["role"] in ("assistant", "system"):
        if (last := messages.pop())["role"] == "assistant":
            reply = last
    if not any(_has_text(each["content"]) for each in messages if each["role"] != "system"):
        return None
    return conversation._replace(reply=reply)


def _read(field: str, items: object, row: dict[str, Any]) -> Conversation:
    tools = parsed(row.get("tools") or row.get("functions"))
    tools = tools if isinstance(tools, list) and tools else None
    if isinstance(items, list) and all(map(_has_text, items)):
        messages, follow_ups, *_ = user_turns(*items)
    elif isinstance(items, list) and all(isinstance(item, dict) for item in items):
        messages = items
        follow_ups = ()
    else:
        raise DFlash2Error(f"a prompt is text, a list of turns or a list of messages, not {items!r:.60}.")

    beyond_text = needs_the_server(messages, row)
    if field == "input" and (beyond_text or tools or "instructions" in row):
        messages, tools = read_as_the_server(
            {"input": messages, "instructions": row.get("instructions"), "tools": tools}
        )
    elif beyond_text:
        messages, tools = read_as_the_server({"messages": messages, "system": row.get("system"), "tools": tools})
    else:
        messages = read_turns(messages)
    if _has_text(row.get("system")) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": row["system"]})
    return Conversation(messages, follow_ups, tools or None)


def _reply_beside(row: dict[str, Any]) -> Message | None:
    """As in Alpaca's records, and in pairs of a prompt and a completion."""
    text = next(filter(_has_text, map(row.get, _REPLY_FIELDS)), None)
    return {"role": "assistant", "content": text} if text else None


def _has_text(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and bool(value.strip())
