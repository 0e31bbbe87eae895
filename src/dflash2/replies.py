"""What a request gives back."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Stats:
    """
    Attributes:
        passes: Target passes after prefill.
        acceptance_length: Tokens a pass, the target's own included: (tokens - 1) / passes, since the first
            token comes from prefill. 1.0 if there was no pass.
        kernels: What ran the target: "avx2", "avx512", "avx512bw", "neon", "portable", "triton" or "torch".
        prompt_tokens: The prompt's length.
        time_to_first_token: Seconds from the call to the first token.
        decode_seconds: Seconds from the first token to the last.
        tokens_per_second: (tokens - 1) / decode_seconds. 0.0 if there was no pass.
        cached_tokens: How many of the prompt's tokens came from the prefix cache.
    """

    passes: int
    acceptance_length: float
    kernels: str
    prompt_tokens: int
    time_to_first_token: float
    decode_seconds: float
    tokens_per_second: float
    cached_tokens: int = 0


@dataclass(frozen=True)
class ToolCall:
    """Answer it with the message {"role": "tool", "tool_call_id": call.id, "content": ...}."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class TokenLogprob:
    """The model's own log probabilities at one position, before biases, penalties, temperature and schemas.

    Attributes:
        token_id: The token at that position.
        logprob: Its log probability.
        top_logprobs: By token id, those of the likeliest tokens, best first.
    """

    token_id: int
    logprob: float
    top_logprobs: dict[int, float]


@dataclass(frozen=True)
class Reply:
    """
    Attributes:
        text: All that was generated, with reasoning and tool calls as the model wrote them.
        token_ids: The generated tokens, with a final end token or the tokens of a stop string.
        content: The answer alone.
        reasoning: The reasoning without its tags, or "".
        logprobs: An entry for each of `token_ids`, if `SamplingParams.logprobs` asked for them.
        prompt_logprobs: One for each token of the prompt but the first, if `SamplingParams.prompt_logprobs` asked.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stats: Stats
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob] | None = None

    @property
    def message(self) -> dict[str, Any]:
        """The assistant message to append to the history, in the shape of OpenAI's chat completions."""
        as_text = partial(json.dumps, ensure_ascii=False)
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": as_text(call.arguments)}}
            for call in self.tool_calls
        ]
        return assistant_message(self.content, self.reasoning, calls)


@dataclass(frozen=True)
class Piece:
    """One token of a streamed reply. Joined over all pieces, each of its texts equals the reply's.

    Attributes:
        text: The text that it releases, which is empty while a character or a stop string may be incomplete.
        token_id: The token.
        drafted: Whether it was a draft token that the target accepted.
        reply: On the last piece, the whole reply.
        content: What it adds to the answer.
        reasoning: What it adds to the reasoning.
        tool_calls: The calls that it completes.
        logprob: Its log probability, if asked for.
    """

    text: str
    token_id: int
    drafted: bool
    reply: Reply | None = None
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprob: TokenLogprob | None = None


def assistant_message(content: str, reasoning: str, tool_calls: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Templates test whether these keys are present, so empty ones are left out."""
    optional = {"reasoning_content": reasoning, "tool_calls": list(tool_calls)}
    return {"role": "assistant", "content": content} | {key: value for key, value in optional.items() if value}
