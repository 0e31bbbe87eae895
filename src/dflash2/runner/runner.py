"""The one path from a request to a reply. The library, the server and every command go through it."""

import os
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Self
from weakref import WeakSet

from dflash2.api.prompt_files.prompts import Conversation
from dflash2.chat.grammar import Vocabulary
from dflash2.chat.prompt import Prompt, PromptBuilder
from dflash2.chat.request import ChatRequest
from dflash2.chat.tokenizer import Tokenizer
from dflash2.config.options import DEFAULT_MODEL, Effort, SamplingParams, Speculation, check_choices
from dflash2.engine.contracts import Proposer
from dflash2.engine.engine import Engine
from dflash2.engine.kv_cache.prefix_cache import KVBudget
from dflash2.errors import DFlash2Error, notices
from dflash2.loader.drafter import build_proposer
from dflash2.loader.model import LoadedModel, Location
from dflash2.replies import Piece, Reply
from dflash2.runner.generation import Generation
from dflash2.util.system import trim_heap

# A chat, a conversation from a prompt file, raw text, token ids, or a prompt that is built already.
Input = ChatRequest | Conversation | Prompt | str | Sequence[int]

_CLOSED = "The LLM was closed before this request finished."
_noted: WeakSet[LoadedModel] = WeakSet()  # the models for which `_note_thinking_mismatch` has spoken


def load_model(
    speculation: Speculation,
    model: Location = DEFAULT_MODEL,
    draft: Location | None = None,
    *,
    backend: str = "auto",
    device: str = "auto",
    weights: str = "auto",
    kv_cache_dtype: str = "auto",
    revision: str | None = None,
    chat_template: Location | None = None,
) -> LoadedModel:
    """Load a model, and its drafter if `speculation` runs one. `LLM` describes the arguments."""
    check_choices(backend=backend, device=device, weights=weights, kv_cache_dtype=kv_cache_dtype)
    loaded = LoadedModel(
        model,
        draft,
        backend=backend,
        device=device,
        weights=weights,
        kv_cache_dtype=kv_cache_dtype,
        revision=revision,
        chat_template=chat_template,
        drafting=speculation.drafting,
    )
    if speculation.strategy == "auto" and not loaded.drafter_or_mtp:
        notices.warning(
            "No drafter is known for %s, so only lookup will draft. Pass one as the draft, "
            "or make one with `dflash2 train%s`.",
            model,
            " --init auto" if loaded.related_drafter() else "",
        )
    return loaded


class Runner:
    """An engine with the text processing around it. Several runners may share one loaded model, taking turns.

    A request is prepared on any thread, submitted, and then advanced by `step`. A server calls `step` on one thread of
    its own. In the library, whichever thread waits for a reply steps for all.
    """

    def __init__(
        self,
        loaded: LoadedModel,
        proposer: Proposer | None,
        *,
        budget: KVBudget | None = None,
        max_requests: int = 16,
        reasoning_effort: Effort | None = None,
    ) -> None:
        """Without a `budget` there is no prefix cache. `reasoning_effort` is the default for chats."""
        self.loaded = loaded
        self.engine = Engine(loaded.target, proposer, loaded.end_tokens, budget=budget, max_requests=max_requests)
        self.prompts = PromptBuilder(loaded.tokenizer, self.engine.context_length, self.vocabulary, reasoning_effort)
        self._generations: dict[int, Generation] = {}  # waiting or running, by request id
        self._lock = threading.RLock()
        self._vocabulary_lock = threading.Lock()
        self._process = os.getpid()
        self._closed = False
        self._runs_drafter = False

    @classmethod
    def of(
        cls,
        loaded: LoadedModel,
        speculation: Speculation,
        proposer: Proposer | None = None,
        *,
        budget: KVBudget | None = None,
        max_requests: int = 16,
        reasoning_effort: Effort | None = None,
    ) -> Self:
        """With the proposer that a strategy calls for, which is built here unless it is given."""
        proposer = proposer or build_proposer(speculation, loaded.target, loaded.drafter_or_mtp)
        trim_heap()
        runner = cls(loaded, proposer, budget=budget, max_requests=max_requests, reasoning_effort=reasoning_effort)
        runner._runs_drafter = speculation.drafting
        return runner

    def vocabulary(self) -> Vocabulary:
        with self._vocabulary_lock:
            return self._vocabulary

    def prompt(self, given: Input, params: SamplingParams | None = None) -> Prompt:
        """Render and tokenize, and compile the grammar that the request or the schema in `params` calls for."""
        schema = params.json_schema if params else None
        if isinstance(given, Prompt):
            return given
        if isinstance(given, Conversation):
            request = given.request()
            if self.loaded.tokenizer.template is None:  # a base model gets the messages as bare text
                return self.prompts.raw("\n\n".join(message["content"] for message in request.messages), schema)
            _refuse_rendered_chat(request, self.loaded.tokenizer)
            given = request
        return self.prompts.chat(given, schema) if isinstance(given, ChatRequest) else self.prompts.raw(given, schema)

    def prepare(
        self, given: Input, params: SamplingParams, *, speculate: bool = True, cache_salt: str = ""
    ) -> Generation:
        """Everything that can be refused is refused here, before any work is queued."""
        started = time.perf_counter()
        prompt = self.prompt(given, params)
        self.engine.check(prompt.tokens, params)
        if prompt.may_reason and self._runs_drafter:
            _note_thinking_mismatch(self.loaded)
        return Generation(
            prompt,
            params,
            self.loaded.tokenizer,
            self.loaded.end_tokens,
            self.loaded.target.kernels,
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
        """A generation that has ended is ignored."""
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
        """Run them in shared passes, and yield each one as it finishes or fails. Closing it cancels the rest."""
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
        return Vocabulary(self.loaded.tokenizer, self.loaded.target.vocab_size, self.loaded.end_tokens)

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


def _refuse_rendered_chat(request: ChatRequest, tokenizer: Tokenizer) -> None:
    """The reader of prompt files splits chats in the usual templates into messages. This catches the model's own."""
    text = request.messages[0]["content"].lstrip()
    marker = next((each for each in tokenizer.added_tokens if each[:1] in "<[" and text.startswith(each)), None)
    if marker and len(request.messages) == 1 and tokenizer.added_tokens[marker] in tokenizer.special_tokens:
        raise DFlash2Error(
            f"A prompt begins with the marker {marker}, so a chat template was applied to it already. "
            "Give it as messages, or name another column with --field."
        )


def _note_thinking_mismatch(loaded: LoadedModel) -> None:
    if loaded.drafter_trained_without_thinking and loaded not in _noted:
        _noted.add(loaded)
        notices.warning(
            "The drafter %s was trained with thinking off, so fewer of its draft tokens are accepted while the "
            "model reasons. The output is unaffected. Use reasoning effort none, or train a drafter with thinking.",
            loaded.draft_name,
        )
