"""The routes that only count or convert tokens. /tokenize and /detokenize take the bodies of vLLM and llama.cpp."""

from typing import Literal

from pydantic import AliasChoices, ConfigDict, Field

from dflash2.api.anthropic import MessagesBody
from dflash2.api.base import ServedModel, token_text
from dflash2.api.json_body import parse_object
from dflash2.api.objects import ApiObject, Json
from dflash2.api.openai_chat import ChatBody
from dflash2.api.responses import ResponsesBody
from dflash2.engine.sampler import check_tokens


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


def count_message_tokens(served: ServedModel, raw: bytes) -> Json:
    chat = MessagesBody.parse(raw, served.ignored).served_chat(served)
    return {"input_tokens": len(served.runner.prompts.tokens(chat))}


def count_response_tokens(served: ServedModel, raw: bytes) -> Json:
    chat = ResponsesBody.parse(raw, served.ignored).served_chat(served)
    return {"object": "response.input_tokens", "input_tokens": len(served.runner.prompts.tokens(chat))}


def tokenize(served: ServedModel, raw: bytes) -> Json:
    given = parse_object(raw)
    context = served.runner.engine.context_length
    body: TokenizeBody | TokenizeChatBody
    if "messages" in given:
        body = TokenizeChatBody.read(given, served.ignored)
        tokens = served.runner.prompts.tokens(body.served_chat(served))
    else:
        body = TokenizeBody.validated(given)
        # By default vLLM adds the BOS token to a `prompt`, and llama.cpp adds none to its `content`.
        add_special_tokens = "prompt" in given if body.add_special_tokens is None else body.add_special_tokens
        tokens = served.runner.tokenizer.encode(body.prompt, add_special_tokens=add_special_tokens, context=context)
    texts = [token_text(served, token) for token in tokens] if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": texts}


def detokenize(served: ServedModel, raw: bytes) -> Json:
    tokens = DetokenizeBody.validated(parse_object(raw)).tokens
    runner = served.runner
    check_tokens(tokens, runner.target.vocab_size, "`tokens`")
    text = runner.tokenizer.decode(tokens, keep=runner.tokenizer.special_tokens)
    return {"prompt": text, "content": text}


def tokenizer_info(served: ServedModel) -> Json:
    """With this, lm-eval needs no copy of the tokenizer."""
    tokenizer = served.runner.tokenizer
    template = tokenizer.template.source if tokenizer.template else None
    return {"eos_token": None, **tokenizer.named_tokens, "chat_template": template}
