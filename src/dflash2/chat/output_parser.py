"""Split a reply into reasoning, text and tool calls as it is written, alike however it is cut into pieces."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from dflash2.chat.tool_formats import Region, ToolFormat
from dflash2.chat.tools import Tool, dump_json


class Fragment(NamedTuple):
    """A short call is one `call`. A long one is a run of `partial_call`s, and then a `call` or a `withdrawn_call`.

    Their texts join to the arguments as JSON. The closing brace comes only with `call`.
    """

    kind: Literal["reasoning", "text", "partial_call", "call", "withdrawn_call"]
    text: str
    name: str = ""


class OutputParser:
    """White space beside a marker is dropped. A call comes whole or not at all, and a malformed one is text."""

    def __init__(
        self,
        form: ToolFormat | None = None,
        tools: Sequence[Tool] = (),
        reply_start: str = "",
        *,
        parallel_calls: bool = True,
    ) -> None:
        """`reply_start` is the end of the prompt, if that already belongs to the reply."""
        self._format = form
        self._tools = tools
        self._parser = _parser(form, bool(tools)) if form and (form.reasons or tools) else None
        self._region = "text"
        self._held_space = ""
        self._after_marker = False
        self.feed(reply_start)
        self._held_space = ""

    @property
    def in_reasoning(self) -> bool:
        return self._region == "reasoning"

    def feed(self, text: str) -> list[Fragment]:
        if not self._parser:
            return [Fragment("text", text)] if text else []
        return [fragment for event in self._parser.feed(text) for fragment in self._fragments(event)]

    def finish(self, *, cut_off: bool) -> list[Fragment]:
        """What was held back. A call that the token limit has `cut_off` is dropped."""
        fragments: list[Fragment] = []
        for event in self._parser.finalize()[1] if self._parser else ():
            if cut_off and event["field"] == "call":
                return fragments
            fragments += self._fragments(event, last=True)
        return [*fragments, Fragment("text", self._held_space)] if self._held_space else fragments

    def _fragments(self, event: dict[str, Any], *, last: bool = False) -> list[Fragment]:
        region = event["field"]
        if event["type"] == "region_chunk":
            return [] if region == "call" else self._prose(event["text"])
        if region == "text":
            return []
        self._region = region if event["type"] == "region_open" else "text"
        if region != "call":
            self._held_space = ""
            self._after_marker = True
        elif event["type"] == "region_close":
            assert self._format
            opening = event["value"]["opening"]
            body = event["value"]["body"]
            if not (calls := self._format.read_calls(opening, body, self._tools)):
                return self._prose(opening + body + ("" if last else self._format.call.closing or ""))
            self._held_space = ""
            self._after_marker = True
            return [Fragment("call", dump_json(call.arguments), call.name) for call in calls]
        return []

    def _prose(self, text: str) -> list[Fragment]:
        text = text.lstrip() if self._after_marker else self._held_space + text
        certain = text.rstrip()
        self._held_space = text[len(certain) :]
        self._after_marker &= not certain
        return [Fragment("reasoning" if self.in_reasoning else "text", certain)] if certain else []


def _parser(form: ToolFormat, calls: bool) -> Any:
    from transformers.utils.chat_parsing import ResponseParser  # importing transformers takes seconds

    fields: dict[str, Any] = {"text": {}}
    if form.reasons:
        fields["reasoning"] = _field(form.reasoning)
    if form.answer:
        fields["answer"] = _field(form.answer)
    if calls:
        fields["call"] = _field(form.call)
    return ResponseParser({"start_anchor_pattern": "^", "fields": fields}, prefix="")


def _field(region: Region) -> dict[str, Any]:
    field = {
        "open_pattern": f"(?P<opening>{region.opening})",
        "content_args": {"strip": False},
        "transform": {"opening": "{opening}", "body": "{content}"},
    }
    return field | {"close": region.closing} if region.closing else field
