"""Prepare requests, step the engine, and hand each update to its `Generation`."""

import os
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Protocol, runtime_checkable

from dflash2.chat.grammar import Vocabulary
from dflash2.chat.prompt import Prompt, PromptBuilder
from dflash2.chat.request import ChatRequest
from dflash2.chat.tokenizer import Tokenizer
from dflash2.config.options import Effort, SamplingParams
from dflash2.engine.contracts import Observer, Proposer, Target
from dflash2.engine.engine import Engine
from dflash2.engine.kv_cache.prefix_cache import KVLimits
from dflash2.errors import DFlash2Error
from dflash2.replies import Piece, Reply
from dflash2.runner.generation import Generation


@runtime_checkable
class PromptSource(Protocol):
    """Such as a conversation from a prompt file, which a base model takes as bare text."""

    def as_input(self, tokenizer: Tokenizer) -> ChatRequest | str: ...


Input = ChatRequest | PromptSource | Prompt | str | Sequence[int]  # a `Prompt` is built already

_CLOSED = "The LLM was closed before this request finished."


class Runner:
    """An engine with the text processing around it.

    A request is prepared on any thread, submitted, and then advanced by `step`. A server calls `step` on one thread of
    its own. In the library, whichever thread waits for a reply steps for all.
    """

    def __init__(
        self,
        target: Target,
        tokenizer: Tokenizer,
        end_tokens: Collection[int],
        proposer: Proposer | None,
        *,
        observers: Sequence[Observer] = (),
        limits: KVLimits | None = None,
        max_requests: int = 16,
        reasoning_effort: Effort | None = None,
        on_reasoning: Callable[[], None] | None = None,
    ) -> None:
        """
        Args:
            limits: Of the KV cache. By default there is no prefix cache.
            reasoning_effort: The default for chats.
            on_reasoning: Called for each request in whose reply the model may reason.
        """
        self.target = target
        self.tokenizer = tokenizer
        self.end_tokens = end_tokens
        self.engine = Engine(
            target, proposer, end_tokens, limits=limits, max_requests=max_requests, observers=observers
        )
        self.prompts = PromptBuilder(tokenizer, self.engine.context_length, self.vocabulary, reasoning_effort)
        self._on_reasoning = on_reasoning
        self._generations: dict[int, Generation] = {}  # waiting or running, by request id
        self._lock = threading.RLock()
        self._vocabulary_lock = threading.Lock()
        self._process = os.getpid()
        self._closed = False

    def vocabulary(self) -> Vocabulary:
        with self._vocabulary_lock:
            return self._vocabulary

    def prompt(self, given: Input, params: SamplingParams | None = None) -> Prompt:
        """Render and tokenize, and compile the grammar that the request or the schema in `params` calls for."""
        schema = params.json_schema if params else None
        if isinstance(given, Prompt):
            return given
        if isinstance(given, PromptSource):
            given = given.as_input(self.tokenizer)
        return self.prompts.chat(given, schema) if isinstance(given, ChatRequest) else self.prompts.raw(given, schema)

    def prepare(
        self, given: Input, params: SamplingParams, *, speculate: bool = True, cache_salt: str = ""
    ) -> Generation:
        """Everything that can be refused is refused here, before any work is queued."""
        started = time.perf_counter()
        prompt = self.prompt(given, params)
        self.engine.check(prompt.tokens, params)
        if prompt.may_reason and self._on_reasoning:
            self._on_reasoning()
        return Generation(
            prompt,
            params,
            self.tokenizer,
            self.end_tokens,
            self.target.kernels,
            started,
            speculate=speculate,
            cache_salt=cache_salt,
        )

    def submit(self, generation: Generation) -> None:
        matcher = generation.prompt.matcher
        with self._locked():
            if self._closed:
                raise DFlash2Error(_CLOSED)
            generation.request_id = self.engine.submit(
                generation.prompt.tokens,
                generation.params,
                generation.stops_at,
                generation.fail,
                constraint=matcher and matcher.copy(),
                speculate=generation.speculate,
                cache_salt=generation.cache_salt,
                benchmark=generation.benchmark,
            )
            self._generations[generation.request_id] = generation

    def step(self) -> list[Generation]:
        """Run one pass, and return the generations that got an output or an error from it."""
        with self._locked():
            generations = dict(self._generations)  # a stream may be closed, by the garbage collector, during the pass
            changed = {}
            try:
                for update in self.engine.step():
                    changed[update.request_id] = generation = generations[update.request_id]
                    try:
                        generation.add(update)
                    except Exception as error:
                        generation.fail(error)
                        self.engine.cancel(update.request_id)
            finally:
                for request_id, generation in generations.items():
                    if request_id not in self.engine and request_id in self._generations:
                        del self._generations[request_id]
                        if not generation.finished:
                            generation.fail(RuntimeError("A pass that this request shared was interrupted."))
                        changed[request_id] = generation
            return list(changed.values())

    def cancel(self, generation: Generation) -> None:
        """Stop the generation and free its blocks, unless it has ended."""
        with self._locked():
            self.engine.cancel(generation.request_id)
            self._generations.pop(generation.request_id, None)

    def close(self) -> None:
        """End every generation with an error, and take no more."""
        with self._locked():
            self._closed = True
            for generation in list(self._generations.values()):
                self.cancel(generation)
                generation.fail(DFlash2Error(_CLOSED))

    def stream(self, generation: Generation) -> Generator[list[Piece], None, None]:
        """Yield the new pieces after each step; there are none during prefill. Closing it cancels the generation."""
        with self._submitted([generation]):
            finished = False
            while not finished:
                self._step_unless(lambda: bool(generation.outputs) or generation.finished)
                finished = generation.finished
                yield [piece for output in generation.take_outputs() for piece in output.pieces]
        generation.result()

    def complete(self, generations: Sequence[Generation]) -> Generator[Generation, None, None]:
        """Run the generations in shared passes, and yield each as it ends. Closing this cancels the rest."""
        pending = dict.fromkeys(generations)
        with self._submitted(generations):
            while pending:
                self._step_unless(lambda: any(generation.finished for generation in pending))
                for generation in [generation for generation in pending if generation.finished]:
                    del pending[generation]
                    generation.outputs.clear()
                    yield generation

    def generate(self, inputs: Sequence[Input], params: SamplingParams) -> list[Reply]:
        """A reply to each input. The first error is raised."""
        generations = [self.prepare(given, params) for given in inputs]
        with closing(self.complete(generations)) as finished:
            replies = {generation: generation.result() for generation in finished}
        return [replies[generation] for generation in generations]

    def _step_unless(self, ready: Callable[[], bool]) -> None:
        if not ready():
            with self._locked():
                if not ready():  # another thread may have stepped while this one waited for the lock
                    self.step()

    @contextmanager
    def _submitted(self, generations: Sequence[Generation]) -> Iterator[None]:
        try:
            for generation in generations:
                self.submit(generation)
            yield
        finally:
            for generation in generations:
                self.cancel(generation)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.target.vocab_size, self.end_tokens)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        # A forked child lacks the parent's other threads, so a lock that one of them held would never be released.
        forked = self._process != os.getpid()
        if not self._lock.acquire(blocking=not forked):
            raise DFlash2Error(
                "This process was forked while another thread was generating. Load the model in the child, "
                "or use multiprocessing's start method `spawn`."
            )
        self._process = os.getpid()
        try:
            yield
        finally:
            self._lock.release()
