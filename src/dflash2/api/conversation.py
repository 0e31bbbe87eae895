"""What the conversations of the three APIs have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, ClassVar

from dflash2.api.objects import ApiObject, Json, MediaPart
from dflash2.api.toolbox import Toolbox
from dflash2.chat.request import ChatRequest, merge_system_messages
from dflash2.errors import DFlash2Error, FieldError

# Claude Code opens its system prompt with a line that differs in every request, which would defeat the prefix cache.
# Proxies pass it on to any API, and may join it to the text that follows.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:(?:(?: *[\w-]+=[^;\n]*;?){1,32}|.*)\s*", re.MULTILINE)


class ApiConversation(ApiObject, ABC):
    """The fields of a body that make its prompt."""

    # Options that ask for reasoning, but that clients send to any model. For one that cannot reason they are hints.
    reasoning_hints: ClassVar[Sequence[str]] = ()

    @cached_property
    def chat(self) -> ChatRequest:
        return self._convert()

    @cached_property
    def toolbox(self) -> Toolbox:
        """The request's tools. Reading `chat` fills it."""
        return Toolbox()

    @cached_property
    def ignored_hints(self) -> set[str]:
        """The names of the hints inside the conversation that have no effect. Reading `chat` fills it."""
        return set()

    @abstractmethod
    def _convert(self) -> ChatRequest: ...

    def _chat_request(self, messages: Iterable[Json], **options: Any) -> ChatRequest:
        kept = []
        for message in messages:
            if message["role"] != "system" or not message["content"]:
                kept.append(message)
            elif content := _BILLING_LINE.sub("", message["content"]):
                kept.append(message | {"content": content})
        if not kept:
            raise DFlash2Error("The request has no message to answer. Add one.")
        tools = list(self.toolbox.tools.values())
        return ChatRequest(
            merge_system_messages(kept),
            tools,
            deferred_tools=self.toolbox.unlisted,
            all_plain_functions=self.toolbox.all_plain_functions,
            **options,
        )


def refuse_new_media(field: str, turns: Sequence[tuple[str, Sequence[object]]]) -> None:
    """Refuse a picture that the user asks about now. `turns` has the role and the parts of each entry of `field`.

    Elsewhere it becomes a placeholder: clients resend their history, so a refusal would end the session for good.
    A user message right after a tool result is how some clients send the tool's picture.
    """
    spoken = [index for index, (role, _) in enumerate(turns) if role not in ("system", "developer")]
    roles = [turns[index][0] for index in spoken[-2:]]
    if roles[-1:] != ["user"] or roles[0] == "tool":
        return
    for position, part in enumerate(turns[spoken[-1]][1]):
        if isinstance(part, MediaPart) and not part.is_text:
            name = f"{field}.{spoken[-1]}.content.{position}"
            # On the words "Could not process image", Claude Code takes the picture out of its history and goes on.
            raise FieldError(
                f"`{name}` cannot have type {part.type!r} here. Could not process {part.kind}: "
                "this model reads only text, so leave it out.",
                name,
            )
