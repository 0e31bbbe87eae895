"""What a benchmark needs of whatever it times, and the client for our own strategies."""

from collections.abc import Sequence
from typing import Protocol

from dflash2.api.prompt_files.prompts import Conversation
from dflash2.config.options import SamplingParams, Speculation
from dflash2.engine.contracts import common_length
from dflash2.engine.kv_cache.prefix_cache import KVLimits
from dflash2.loader.model import LoadedModel
from dflash2.measure.bench.answers import Answer, Difference, explain_difference
from dflash2.replies import Reply


class Client(Protocol):
    name: str

    def answer(self, conversation: Conversation, params: SamplingParams) -> Answer: ...

    def answer_all(
        self, conversations: Sequence[Conversation], params: SamplingParams, concurrency: int
    ) -> list[Answer]: ...

    def compare(
        self, conversation: Conversation, params: SamplingParams, plain: Answer, answer: Answer
    ) -> Difference | None:
        """How this client's `answer` differs from plain decoding's, if it does."""


class Strategy:
    """One way of decoding, in this process. Without `prefix_entries` it has no prefix cache."""

    def __init__(self, loaded: LoadedModel, speculation: Speculation, prefix_entries: int = 0) -> None:
        self.name = speculation.strategy + (f"/{speculation.width}" if speculation.width else "")
        self._loaded = loaded
        self._speculation = speculation
        self._runner = loaded.runner(speculation, limits=KVLimits(prefix_entries=prefix_entries))

    def with_prefix_cache(self) -> "Strategy":
        return Strategy(self._loaded, self._speculation, prefix_entries=1)

    def answer(self, conversation: Conversation, params: SamplingParams) -> Answer:
        return _as_answer(self._runner.generate([conversation], params)[0])

    def answer_all(
        self, conversations: Sequence[Conversation], params: SamplingParams, concurrency: int
    ) -> list[Answer]:
        runner = self._loaded.runner(self._speculation, max_requests=concurrency)
        return [_as_answer(reply) for reply in runner.generate(conversations, params)]

    def compare(
        self, conversation: Conversation, params: SamplingParams, plain: Answer, answer: Answer
    ) -> Difference | None:
        if answer.token_ids == plain.token_ids:
            return None
        if self._speculation.verification == "rejection" and params.temperature:
            return Difference("draw", common_length(plain.token_ids, answer.token_ids))
        prompt = self.encode(conversation)
        return explain_difference(self._loaded.target, prompt, params, plain.token_ids, answer.token_ids)

    def encode(self, conversation: Conversation) -> list[int]:
        """The prompt's tokens. Raises `ContextLengthError` if no reply fits after them."""
        tokens = self._runner.prompt(conversation).tokens
        self._runner.engine.check(tokens, SamplingParams())
        return tokens


def _as_answer(reply: Reply) -> Answer:
    return Answer(
        text=reply.text,
        token_ids=reply.token_ids,
        tokens=len(reply.token_ids),
        passes=reply.stats.passes,
        time_to_first_token=reply.stats.time_to_first_token,
        decode_seconds=reply.stats.decode_seconds,
        cached_tokens=reply.stats.cached_tokens,
        message=reply.message,
    )
