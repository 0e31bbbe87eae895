"""What the APIs share: one model, its engine, and the way from a request to its tickets."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from dflash2.chat.grammar import Vocabulary
from dflash2.chat.request import Prompt, PromptBuilder
from dflash2.config.options import SamplingParams
from dflash2.config.serving import ServeSettings
from dflash2.kv_cache.budget import MemoryPlan
from dflash2.llm import LLM
from dflash2.replies import ReplyBuilder
from dflash2.server.choices import Choice
from dflash2.server.guard import AdmissionLimit
from dflash2.server.metrics import Metrics
from dflash2.server.worker import Pass, Ticket, Worker
from dflash2.text.detokenizer import Detokenizer


@dataclass(frozen=True)
class Order:
    """`n` replies to each prompt."""

    prompts: Sequence[Prompt]
    params: SamplingParams
    n: int = 1
    logprobs: int | None = None
    speculate: bool = True


class Service:
    def __init__(self, llm: LLM, settings: ServeSettings) -> None:
        self.settings, self._loaded = settings, llm._loaded
        self.model, self.started = self._loaded.name, int(time.time())
        self.plan, self.metrics = MemoryPlan.make(self._loaded, settings), Metrics()
        self._engine = llm._new_engine(self.plan.budget, settings.max_requests)
        self.worker = Worker(self._engine, self.metrics)
        self.places = AdmissionLimit(settings.max_requests + settings.max_queue)
        self.prompter = PromptBuilder(self._loaded.tokenizer, self.plan.context, self.vocabulary)
        self._lock = threading.Lock()

    def vocabulary(self) -> Vocabulary:
        with self._lock:
            return self._vocabulary

    def raw_prompt(self, prompt: str | list[int]) -> Prompt:
        encode = partial(self._loaded.tokenizer.encode, context=self.plan.context)
        return Prompt(encode(prompt) if isinstance(prompt, str) else prompt)

    def tickets(
        self, order: Order, report: Callable[[Choice, list[Pass] | Exception], object]
    ) -> list[tuple[Choice, Ticket]]:
        """Everything that can be refused is refused here, before an answer begins."""
        if order.logprobs is not None:
            self.vocabulary()
        tickets: list[tuple[Choice, Ticket]] = []
        for prompt in order.prompts:
            self._engine.check(prompt.tokens, order.params)
            for draw in range(order.n):
                params = (
                    order.params if order.params.seed is None else replace(order.params, seed=order.params.seed + draw)
                )
                text = Detokenizer(partial(self._loaded.tokenizer.decode, keep=prompt.markers), params.stop_strings)
                builder = ReplyBuilder(text, len(prompt.tokens), self._loaded.target.kernels, time.perf_counter())
                choice, matcher = Choice(len(tickets), prompt, text), prompt.matcher and prompt.matcher.copy()
                ticket = Ticket(
                    prompt.tokens, params, builder, partial(report, choice), matcher, order.logprobs, order.speculate
                )
                tickets.append((choice, ticket))
        return tickets

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._loaded.tokenizer, self._loaded.target.vocab_size, self._loaded.end_tokens)
