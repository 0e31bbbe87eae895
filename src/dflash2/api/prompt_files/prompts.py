"""Turn a prompt file's records, in any of the usual schemas, into conversations that await a reply."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from dflash2.api.anthropic import MessagesConversation, is_anthropic
from dflash2.api.openai_chat import ChatConversation, read_chat
from dflash2.api.prompt_files.messages import as_messages, parsed, rendered_turns
from dflash2.api.prompt_files.records import Record, key_of, read_records
from dflash2.api.prompt_files.traffic import check_record_version
from dflash2.api.responses import ResponsesConversation
from dflash2.chat.request import ChatRequest
from dflash2.chat.template import Message
from dflash2.chat.tokenizer import Tokenizer
from dflash2.config.options import Effort
from dflash2.errors import DFlash2Error, notices

_LIST_FIELDS = ("messages", "conversations", "conversation", "turns")
_TEXT_FIELDS = ("prompt", "question", "problem", "instruction", "query", "input", "text", "content", "message", "user")
_REQUEST_FIELDS = ("request", "body")
FIELDS = (*_LIST_FIELDS, *_TEXT_FIELDS, *_REQUEST_FIELDS)
_REPLY_FIELDS = ("output", "response", "completion", "answer")
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']""")
_MAX_LISTED_ERRORS = 20


class AmbiguousFileError(DFlash2Error):
    """Skipping such rows would not help: the others would be misread too."""


class Conversation(NamedTuple):
    messages: list[Message]
    follow_ups: tuple[str, ...] = ()  # the user's later turns, each sent after a reply
    tools: list[Any] | None = None  # as in chat completions
    reply: Message | None = None  # the file's own answer to the last message
    effort: Effort | None = None  # of the model's reasoning, in place of the default

    def request(self) -> ChatRequest:
        return read_chat(self.messages, tools=self.tools, reasoning_effort=self.effort)

    def as_input(self, tokenizer: Tokenizer) -> ChatRequest | str:
        request = self.request()
        if tokenizer.template is None:  # a base model gets the messages as bare text
            return "\n\n".join(message["content"] for message in request.messages)
        _refuse_rendered_chat(request, tokenizer)
        return request


def user_turns(first: str, *follow_ups: str) -> Conversation:
    return Conversation([{"role": "user", "content": first}], follow_ups)


def read_prompts(path: Path, field: str | None = None, *, skip_bad: bool = False) -> list[Conversation]:
    """`field` names the column or key of the prompts, or a dotted path to it, where it is not one of the usual ones."""
    field = field and key_of(field)
    conversations, empty, bad = [], [], []
    for record in read_records(path, {field, field.partition(".")[0]} if field else FIELDS):
        try:
            if conversation := _conversation(record, field):
                conversations.append(conversation)
            else:
                empty.append(record.where)
        except DFlash2Error as error:
            if not skip_bad or isinstance(error, AmbiguousFileError):
                raise
            bad.append(error)
    if not conversations:
        raise bad[0] if bad else DFlash2Error(f"{path} holds no prompts. Write one on each line.")
    if bad:
        notices.warning("Bad rows skipped: %d.\n  %s", len(bad), "\n  ".join(map(str, bad[:_MAX_LISTED_ERRORS])))
    if empty:
        notices.warning("Empty prompts skipped: %d. The first is at %s.", len(empty), empty[0])
    return conversations


def _usual_field(row: dict[str, Any], where: str) -> str:
    """A list of messages comes first, and then `prompt`. Of the other keys, only one may hold text."""
    if listed := [key for key in _LIST_FIELDS if isinstance(parsed(row.get(key)), list)]:
        return listed[0]
    texts = [key for key in FIELDS if isinstance(row.get(key), str | list)]
    if "prompt" in texts or (
        "instruction" in texts and row.keys() & {"input", "output"}
    ):  # Alpaca repeats it as `text`
        return "prompt" if "prompt" in texts else "instruction"
    ids = [key for key in texts if re.fullmatch(r"\S*" if key in ("user", *_LIST_FIELDS) else r"\d+", str(row[key]))]
    if len(texts := [key for key in texts if key not in ids] or texts) > 1:
        raise AmbiguousFileError(f"{where} has text under `{'` and `'.join(texts)}`. Name the prompt with --field.")
    requests = [key for key in FIELDS if isinstance(row.get(key), dict)]
    return next(iter(requests if texts == ids else texts), None) or next(
        (key for key in FIELDS if key in row), "prompt"
    )


def _find_prompt(record: Record, field: str | None) -> tuple[str, Any, dict[str, Any]]:
    """The prompt's key and value, and the object that holds it, where a system prompt and tools may stand too."""
    row = {key_of(key): item for key, item in record.value.items()}
    field = field or _usual_field(row, record.where)
    head, dot, rest = field.partition(".")
    if field not in row and dot and isinstance(inner := parsed(row.get(head)), dict | list):
        inner = inner if isinstance(inner, dict) else {str(index): item for index, item in enumerate(inner)}
        return _find_prompt(Record(f"{record.where}, in `{head}`,", inner), rest)
    if field not in row:
        keys = ", ".join(record.value) or "an empty object"
        raise DFlash2Error(f"{record.where} has no `{field}`, only {keys}. Name the prompt with --field.")
    value = row[field]
    if isinstance(value, dict):  # such as a logged request
        return _find_prompt(Record(f"{record.where}, in `{field}`,", value), None)
    if isinstance(value, str) and (_MESSAGES_AS_TEXT.match(value) or (field in _LIST_FIELDS and value[:1] == "[")):
        value = parsed(value)
    if field in ("instruction", "question") and isinstance(value, str):  # Alpaca, Dolly and SQuAD
        value = "\n\n".join(part for part in (value, row.get("input"), row.get("context")) if _has_text(part))
    return field, value, row


def _conversation(record: Record, field: str | None) -> Conversation | None:
    if isinstance(value := record.value, DFlash2Error):
        raise value
    row: dict[str, Any] = {}
    if isinstance(value, dict):
        check_record_version(value, record.where)
        field, value, row = _find_prompt(record, field)
    if value in (None, []) or (isinstance(value, str) and not _has_text(value)):
        return None
    turns = rendered_turns(value) if isinstance(value, str) else None
    if turns and not row and not any(turn["content"] for turn in turns):
        raise AmbiguousFileError(
            f"{record.where} is a chat template's marker, and a text file has one prompt on each line. "
            'Save each chat as a line of JSONL, as in {"text": "..."}.'
        )
    items = [value] if isinstance(value, str) else value
    try:
        messages, follow_ups, tools, *_ = _read(turns or items, field, row)
    except DFlash2Error as error:
        raise DFlash2Error(f"{record.where}: {error}") from None
    answer = None if follow_ups else next(filter(_has_text, map(row.get, _REPLY_FIELDS)), None)
    reply: Message | None = {"role": "assistant", "content": answer} if answer else None
    while messages and messages[-1]["role"] in ("assistant", "system"):
        if (last := messages.pop())["role"] == "assistant" and (last["content"] or last.get("tool_calls")):
            reply = last
    asks = any(_has_text(each["content"]) for each in messages if each["role"] != "system")
    return Conversation(messages, follow_ups, tools, reply) if asks else None


def _read(items: Any, field: str | None, row: dict[str, Any]) -> Conversation:
    """As the server would read a request with these messages, and the row's system prompt and tools."""
    follow_ups: tuple[str, ...] = ()
    if isinstance(items, list) and all(map(_has_text, items)):
        items, follow_ups, *_ = user_turns(*items)
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise DFlash2Error(f"a prompt is text, a list of turns or a list of messages, not {items!r:.60}.")
    tools = tools if isinstance(tools := parsed(row.get("tools") or row.get("functions")), list) else []
    system = row.get("system") or row.get("system_prompt")
    if field == "input" and (tools or "instructions" in row or any("type" in item for item in items)):
        request = read_logged_body({"input": items, "instructions": row.get("instructions") or system, "tools": tools})
    else:
        messages = [*_history(parsed(row.get("history")) or []), *as_messages(items)]
        if system and isinstance(system, str | list) and messages[0].get("role") != "system":
            messages.insert(0, {"role": "system", "content": system})
        request = read_logged_body({"messages": messages, "tools": tools})
    described = [tool.described(with_strict=True) for tool in request.listed_tools]
    return Conversation(list(request.messages), follow_ups, described or None)


def _history(history: object) -> list[dict[str, Any]]:
    """Alpaca's earlier turns: pairs of an instruction and its answer, or messages."""
    if isinstance(history, list) and all(isinstance(each, dict) for each in history):
        return as_messages(history)
    if not (isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history)):
        raise DFlash2Error(f"`history` must list pairs of a question and its answer, not {history!r:.60}.")
    return [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _has_text(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and bool(value.strip())


def _refuse_rendered_chat(request: ChatRequest, tokenizer: Tokenizer) -> None:
    """Chats in the usual templates were split into messages when the file was read. This catches the model's own."""
    text = request.messages[0]["content"].lstrip()
    marker = next((each for each in tokenizer.added_tokens if each[:1] in "<[" and text.startswith(each)), None)
    if marker and len(request.messages) == 1 and tokenizer.added_tokens[marker] in tokenizer.special_tokens:
        raise DFlash2Error(
            f"A prompt begins with the marker {marker}, so a chat template was applied to it already. "
            "Give it as messages, or name another column with --field."
        )


def read_logged_body(body: Mapping[str, Any]) -> ChatRequest:
    """A logged body of any of the three APIs, told apart by shape. A final assistant message stays a message."""
    if "input" in body:
        return ResponsesConversation.validated(dict(body)).chat
    return (MessagesConversation if is_anthropic(body) else ChatConversation).validated(dict(body)).chat
