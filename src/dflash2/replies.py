"""What a request gives back, and how it is put together from the engine's updates."""

import time
from collections import deque
from dataclasses import dataclass

from dflash2.engine.engine import FinishReason, Update
from dflash2.text.detokenizer import Detokenizer


@dataclass(frozen=True)
class Stats:
    """
    Attributes:
        passes: Target passes after prefill.
        acceptance_length: Tokens a pass, the target's own included: (tokens - 1) / passes, since the first
            token comes from prefill. 1.0 if there was no pass.
        kernels: What ran the target: "avx2", "avx512", "avx512bw", "neon", "portable" or "torch".
        prompt_tokens: The prompt's length.
        time_to_first_token: Seconds from the call to the first token.
        decode_seconds: Seconds from the first token to the last.
        tokens_per_second: (tokens - 1) / decode_seconds. 0.0 if there was no pass.
        cached_tokens: How much of the prompt was still in the cache from an earlier request.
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
class Reply:
    """`token_ids` holds the generated tokens, with a final end token or the tokens of a stop string."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stats: Stats


@dataclass(frozen=True)
class Piece:
    """One token of a streamed reply.

    Attributes:
        text: The text it releases, which is empty while a character or a stop string may be half written.
        token_id: The token.
        drafted: Whether it was a guess that the target accepted.
        reply: On the last piece, the whole reply.
    """

    text: str
    token_id: int
    drafted: bool
    reply: Reply | None = None


class ReplyBuilder:
    def __init__(self, text: Detokenizer, prompt_tokens: int, kernels: str, started: float) -> None:
        self.pieces: deque[Piece] = deque()
        self.error: Exception | None = None
        self._stream, self._prompt_tokens, self._kernels, self._started = text, prompt_tokens, kernels, started
        self._tokens: list[int] = []
        self._texts: list[str] = []
        self._times: list[float] = []

    def stops_at(self, token: int) -> bool:
        self._texts.append(self._stream.push(token))
        return self._stream.stopped

    def fail(self, error: Exception) -> None:
        self.error = error

    def add(self, update: Update) -> None:
        self._times.append(time.perf_counter())
        start = len(self._tokens)
        self._tokens += update.tokens
        reply = self._finish(update.finish_reason, update.cached) if update.finish_reason else None
        for index, token in enumerate(update.tokens):
            last = index == len(update.tokens) - 1
            self.pieces.append(
                Piece(self._texts[start + index], token, index < update.accepted, reply if last else None)
            )

    def _finish(self, finish_reason: FinishReason, cached: int) -> Reply:
        if len(self._texts) < len(self._tokens):
            self._texts.append("")  # an end token has no text
        self._texts[-1] += self._stream.flush()
        passes, decoded, seconds = len(self._times) - 1, len(self._tokens) - 1, self._times[-1] - self._times[0]
        stats = Stats(
            passes=passes,
            acceptance_length=decoded / passes if passes else 1.0,
            kernels=self._kernels,
            prompt_tokens=self._prompt_tokens,
            time_to_first_token=self._times[0] - self._started,
            decode_seconds=seconds,
            tokens_per_second=decoded / seconds if seconds else 0.0,
            cached_tokens=cached,
        )
        return Reply("".join(self._texts), self._tokens, finish_reason, stats)
