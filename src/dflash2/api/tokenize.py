"""The routes that only count or convert tokens. /tokenize and /detokenize take the bodies of vLLM and llama.cpp."""

from typing import Literal

from pydantic import AliasChoices, ConfigDict, Field

from dflash2.api.anthropic_out import MessagesBody
from dflash2.api.base import token_text
from dflash2.api.json_body import parse_object
from dflash2.api.objects import ApiObject, Json
from dflash2.api.openai_chat_out import ChatBody
from dflash2.api.responses_out import ResponsesBody
from dflash2.engine.sampler import check_tokens
from dflash2.server.service import Service


class TokenizeBody(ApiObject):
    model_config = ConfigDict(extra="forbid")

    model: str = ""
    prompt: str = Field(validation_alias=AliasChoices("prompt", "content"))
    add_special_tokens: bool | None = Field(None, validation_alias=AliasChoices("add_special_tokens", "add_special"))
    return_token_strs: bool = False


class TokenizeChatBody(ChatBody):
    add_special_tokens: Literal[False] = False  # the chat template writes them
    return_token_strs: bool = False


class DetokenizeBody(ApiObject):
    model_config = ConfigDict(extra="forbid")

    model: str = ""
    tokens: list[int]


def count_message_tokens(service: Service, raw: bytes) -> Json:
    chat = MessagesBody.parse(raw, service.settings.ignored).served_chat(service)
    return {"input_tokens": len(service.runner.prompts.tokens(chat))}


def count_response_tokens(service: Service, raw: bytes) -> Json:
    chat = ResponsesBody.parse(raw, service.settings.ignored).served_chat(service)
    return {"object": "response.input_tokens", "input_tokens": len(service.runner.prompts.tokens(chat))}


def tokenize(service: Service, raw: bytes) -> Json:
    given = parse_object(raw)
    context = service.runner.engine.context_length
    body: TokenizeBody | TokenizeChatBody
    if "messages" in given:
        body = TokenizeChatBody.read(given, service.settings.ignored)
        tokens = service.runner.prompts.tokens(body.served_chat(service))
    else:
        body = TokenizeBody.validated(given)
        # By default vLLM adds the BOS token to a `prompt`, and llama.cpp adds none to its `content`.
        framed = "prompt" in given if body.add_special_tokens is None else body.add_special_tokens
        tokens = service.runner.loaded.tokenizer.encode(body.prompt, framed=framed, context=context)
    texts = [token_text(service, token) for token in tokens] if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": texts}


def detokenize(service: Service, raw: bytes) -> Json:
    tokens = DetokenizeBody.validated(parse_object(raw)).tokens
    loaded = service.runner.loaded
    check_tokens(tokens, loaded.target.vocab_size, "`tokens`")
    text = loaded.tokenizer.decode(tokens, keep=loaded.tokenizer.special_tokens)
    return {"prompt": text, "content": text}


def tokenizer_info(service: Service) -> Json:
    """With this, lm-eval needs no copy of the tokenizer."""
    tokenizer = service.runner.loaded.tokenizer
    template = tokenizer.template.source if tokenizer.template else None
    return {"eos_token": None, **tokenizer.named_tokens, "chat_template": template}
