"""The public API: text in, text out."""

import asyncio
import gc
import numbers
import os
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, contextmanager
from functools import cache, partial
from typing import Any, Self, TypedDict, Unpack, cast

import torch

from dflash2.api.openai_chat import read_chat
from dflash2.chat.request import ChatRequest
from dflash2.chat.template import Message
from dflash2.chat.tokenizer import Tokenizer
from dflash2.config.options import DEFAULT_MODEL, Effort, Location, ModelOptions, SamplingParams, Speculation
from dflash2.engine.kv_cache.prefix_cache import KVLimits
from dflash2.errors import DFlash2Error
from dflash2.loader.model import LoadedModel, load_model
from dflash2.replies import Piece, Reply
from dflash2.runner.generation import Generation
from dflash2.runner.runner import Input, Runner
from dflash2.util import terminal
from dflash2.util.system import trim_heap

PromptLike = str | Sequence[int] | Sequence[Message]


_CLOSED = "This LLM is closed. Make a new one."


class ChatOptions(TypedDict, total=False):
    """The keywords of every method that takes messages. Each means what it does in OpenAI's chat completions."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    reasoning_effort: Effort | None  # mapped to the nearest level that the chat template knows
    chat_template_kwargs: Mapping[str, Any] | None


class LLM:
    """A language model that decodes speculatively. Calls from several threads share its passes.

    Args:
        model: A hub name, a folder, a GGUF file, or a hub name with a GGUF tag, as in "owner/name:Q4_K_M".
        draft: A drafter, named like a model, "bundled" for the one shipped for a SmolLM model, or "mtp" for the
            model's MTP head. By default, one from `dflash2 train`, the bundled or published one, or else the MTP head,
            or else lookup alone.
        strategy: "auto" grows a tree of draft tokens from the drafter and from lookup, as wide as pays. "tree"
            uses no lookup, and "lookup" no drafter. "chain" is the published algorithm and nothing else,
            and "plain" does not speculate. All give the same output.
        backend: "builtin" is our own decoder, and "transformers" runs any causal language model. "auto" takes
            the first where it can.
        device: "cpu", "cuda", "cuda:1" and so on, "mps", or "auto" for the best one present.
        weights: "auto" runs the target's weights exactly as stored. "int8" quantises them at load: a
            slightly different and faster model, on the native CPU kernels only.
        verification: With "noise", a seed gives the same reply under every strategy. "rejection" is
            the published rule for strategy "chain": the same distribution, but other draws.
        width: The tokens in a pass for each request, in place of the number that measures fastest.
        revision: A hub branch, tag or commit of the model.
        reasoning_effort: The default for the chats that give none. By default, the chat template decides.
        kv_cache_dtype: "auto" keeps the KV cache in 16 bits. "float32" rounds nothing, at twice the size.
        context: The most tokens of a prompt and its reply. By default, as many as the model takes.
        chat_template: A Jinja file, to use in place of the model's chat template.
        threads: The CPU threads, which torch's own ops then use too. By default, the physical cores that the container
            and the model can use. No bit of a reply depends on it.
    """

    def __init__(
        self,
        model: Location = DEFAULT_MODEL,
        draft: Location | None = None,
        *,
        strategy: str = "auto",
        backend: str = "auto",
        device: str = "auto",
        weights: str = "auto",
        verification: str = "noise",
        width: int | None = None,
        revision: str | None = None,
        reasoning_effort: Effort | None = None,
        kv_cache_dtype: str = "auto",
        chat_template: Location | None = None,
        threads: int | None = None,
        context: int | None = None,
    ) -> None:
        self._speculation = speculation = Speculation(strategy, verification, width)
        options = ModelOptions(
            model,
            draft=draft,
            revision=revision,
            chat_template=chat_template,
            backend=backend,
            device=device,
            weights=weights,
            kv_cache_dtype=kv_cache_dtype,
            reasoning_effort=reasoning_effort,
            threads=threads,
            context=context,
        )
        loaded = load_model(options, speculation)
        self._open_model: LoadedModel | None = loaded
        self._tokenizer = loaded.tokenizer
        self._open_runner: Runner | None = loaded.runner(speculation, limits=KVLimits(prefix_entries=1))

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, with `encode(text)`, `decode(token_ids)` and `render(messages)`."""
        return self._tokenizer

    def generate(self, prompt: str | Sequence[int], params: SamplingParams | None = None) -> Reply:
        """Continue raw text or token ids."""
        return self._runner.generate([_as_input(prompt, {})], self._params(params))[0]

    def chat(
        self, messages: Sequence[Message], params: SamplingParams | None = None, **options: Unpack[ChatOptions]
    ) -> Reply:
        """Answer a conversation, rendered by the model's chat template."""
        return self._runner.generate([_chat_request(messages, options)], self._params(params))[0]

    def stream(
        self,
        prompt: PromptLike,
        params: SamplingParams | None = None,
        *,
        progress: Callable[[int, int], object] | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[Piece, None, None]:
        """Yield the reply to messages, raw text or token ids, a token at a time. Closing it stops the work.

        Between the chunks of a long prefill, `progress` is called with the computed and the total prompt tokens.
        """
        runner = self._runner
        generation = self._prepare(prompt, params, options)
        total = len(generation.prompt.tokens)
        with closing(runner.stream(generation)) as steps:
            for pieces in steps:
                if progress and not pieces and 0 < (computed := runner.engine.computed(generation.request_id)) < total:
                    progress(computed, total)
                yield from pieces

    def batch(
        self,
        prompts: Sequence[PromptLike],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        progress: bool | Callable[[int, int], object] = False,
        **options: Unpack[ChatOptions],
    ) -> list[Reply]:
        """Answer several prompts in shared passes, with one `params` for all or one for each.

        Every prompt is checked before any runs, and an error names its prompt. `progress` is True for a bar on standard
        error, or a function that is called with the finished and the total number of replies.
        """
        if isinstance(prompts, str) or not isinstance(prompts, Sequence):
            raise DFlash2Error("batch takes a list of prompts. For one prompt, use generate or chat.")
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise DFlash2Error(
                f"There are {len(prompts)} prompts and {len(each)} params. Give one for all, or one each."
            )
        indices = {}
        for index, (prompt, own_params) in enumerate(zip(prompts, each, strict=True)):
            with _naming_prompt(index, len(prompts)):
                indices[self._prepare(prompt, own_params, options)] = index
        with closing(self._runner.complete(list(indices))) as finished, terminal.progress(log=True) as show:
            report = partial(show, "Replies") if progress is True else progress
            for count, generation in enumerate(finished, 1):
                with _naming_prompt(indices[generation], len(prompts)):
                    generation.result()
                if report:
                    report(count, len(prompts))
        return [generation.result() for generation in indices]

    async def achat(
        self, messages: Sequence[Message], params: SamplingParams | None = None, **options: Unpack[ChatOptions]
    ) -> Reply:
        """`chat` for asyncio. Concurrent calls share passes, and cancelling one stops its work."""
        return await self._last_reply(self._astream(_chat_request(messages, options), params))

    async def agenerate(self, prompt: str | Sequence[int], params: SamplingParams | None = None) -> Reply:
        """`generate` for asyncio."""
        return await self._last_reply(self.astream(prompt, params))

    def astream(
        self, prompt: PromptLike, params: SamplingParams | None = None, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[Piece, None]:
        """`stream` for asyncio."""
        return self._astream(_as_input(prompt, options), params)

    def close(self) -> None:
        """Free the weights and the KV cache. Requests that are under way end with an error."""
        if self._open_runner:
            self._open_runner.close()
            self._open_runner = self._open_model = None
            gc.collect()
            trim_heap()
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _runner(self) -> Runner:
        if self._open_runner is None:
            raise DFlash2Error(_CLOSED)
        return self._open_runner

    @property
    def _loaded(self) -> LoadedModel:
        if self._open_model is None:
            raise DFlash2Error(_CLOSED)
        return self._open_model

    def _params(self, params: SamplingParams | None) -> SamplingParams:
        if not isinstance(params, SamplingParams | None):
            raise DFlash2Error(f"params must be a SamplingParams, not {type(params).__name__}.")
        return (params or SamplingParams()).with_defaults(self._loaded.plan.sampling)

    def _prepare(self, prompt: PromptLike, params: SamplingParams | None, options: ChatOptions) -> Generation:
        return self._runner.prepare(_as_input(prompt, options), self._params(params))

    async def _astream(self, given: Input, params: SamplingParams | None) -> AsyncGenerator[Piece, None]:
        generation = await asyncio.to_thread(self._runner.prepare, given, self._params(params))
        steps = self._runner.stream(generation)
        thread = _engine_thread(os.getpid())
        try:
            while (pieces := await asyncio.wrap_future(thread.submit(next, steps, None))) is not None:
                for piece in pieces:
                    yield piece
        finally:
            thread.submit(steps.close)  # after the step that may be running, and without blocking the event loop

    @staticmethod
    async def _last_reply(pieces: AsyncGenerator[Piece, None]) -> Reply:
        async with aclosing(pieces):
            (reply,) = [piece.reply async for piece in pieces if piece.reply]
        return reply


@cache
def _engine_thread(process: int) -> ThreadPoolExecutor:
    """All async calls of a process step on one thread, since each thread that computes gets its own OpenMP team."""
    return ThreadPoolExecutor(1, "dflash2")


def _as_input(prompt: PromptLike, options: ChatOptions) -> Input:
    if isinstance(prompt, bytes) or not isinstance(prompt, Sequence):
        raise DFlash2Error(f"A prompt is text, a list of token ids or a list of messages, not {type(prompt).__name__}.")
    if not isinstance(prompt, str) and any(isinstance(item, Mapping) for item in prompt):
        return _chat_request(cast(Sequence[Message], prompt), options)
    if given := [name for name, value in options.items() if value not in (None, [], {}, "auto", True)]:
        raise DFlash2Error(f"{given[0]} applies to a list of messages, not to raw text or token ids. Leave it out.")
    if isinstance(prompt, str):
        return prompt
    if all(isinstance(item, numbers.Integral) for item in prompt):
        return [int(token) for token in cast(Sequence[int], prompt)]
    raise DFlash2Error("A list prompt holds token ids or messages. For several prompts, use batch.")


def _chat_request(messages: Sequence[Message], options: ChatOptions) -> ChatRequest:
    if unknown := sorted(options.keys() - ChatOptions.__optional_keys__):
        raise TypeError(
            f"Unexpected keyword {unknown[0]!r}. Sampling options go in SamplingParams, "
            f"and the keywords are: {', '.join(ChatOptions.__annotations__)}."
        )
    return read_chat(messages, **options)


@contextmanager
def _naming_prompt(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except DFlash2Error as error:
        raise type(error)(f"Prompt {index + 1} of {count} (index {index}): {error}") from None
