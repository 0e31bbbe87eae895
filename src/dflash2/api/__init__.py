"""The conversation in a request body of each API, validated and converted to a `ChatRequest`."""

from collections.abc import Mapping
from typing import Any

from dflash2.api.anthropic import MessagesConversation, is_anthropic
from dflash2.api.openai_chat import ChatConversation
from dflash2.api.responses import ResponsesConversation
from dflash2.chat.request import ChatRequest


def read_body(body: Mapping[str, Any]) -> ChatRequest:
    """A logged body of any of the three APIs, told apart by shape. A final assistant message stays a message."""
    if "input" in body:
        return ResponsesConversation.validated(dict(body)).chat
    return (MessagesConversation if is_anthropic(body) else ChatConversation).validated(dict(body)).chat
