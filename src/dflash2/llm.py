"""The public API: text in, text out."""

import copy
import numbers
import threading
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Self, cast

from dflash2.config.options import DEFAULT_MODEL, SamplingParams, Speculation, check_choices
from dflash2.engine.engine import Engine
from dflash2.errors import DFlash2Error, notices
from dflash2.kv_cache.prefix_cache import KVBudget
from dflash2.loader.drafter import build_proposer
from dflash2.loader.model import LoadedModel, Location
from dflash2.replies import Piece, Reply, ReplyBuilder
from dflash2.system import trim_heap
from dflash2.text.detokenizer import Detokenizer
from dflash2.text.template import Message, check_messages

Prompt = str | Sequence[int] | Sequence[Message]


class LLM:
    """A language model that decodes speculatively. Calls from several threads share its passes.

    Args:
        model: A hub name or a folder.
        draft: The drafter's hub name or folder, "bundled", or "mtp" for the model's own MTP head.
            By default, the drafter known for this model; failing that, its MTP head; or else lookup alone.
        strategy: "auto" grows a tree of guesses from the drafter and from lookup, as wide as pays. "tree"
            uses no lookup, and "lookup" no drafter. "chain" is the published algorithm and nothing else,
            and "plain" does not speculate. All give the same output.
        backend: "builtin" is our decoder for Llama and Qwen2 to Qwen3.8, and "transformers" runs any causal
            language model. "auto" takes the first where it can.
        device: "cpu", "cuda", "mps", or "auto" for the best one present.
        weights: "auto" runs the target's weights exactly as stored. "int8" rounds them to bytes: a
            slightly different and faster model, on the native CPU kernels only.
        verification: With "noise", a seed gives the same reply under every strategy. "rejection" is
            the published rule for strategy "chain": the same distribution, but other draws.
        width: The tokens in a pass for each request, in place of the number that measures fastest.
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
    ) -> None:
        check_choices(backend=backend, device=device, weights=weights)
        speculation = Speculation(strategy, verification, width)
        self._loaded = LoadedModel(
            model, draft, backend=backend, device=device, weights=weights, drafting=speculation.drafting
        )
        self._lock = threading.RLock()
        self._start(speculation, KVBudget(idle_slots=1))
        trim_heap()
        if strategy == "auto" and not self._loaded.drafter_or_mtp:
            notices.warning(
                "No drafter is known for %s, so only lookup will draft. Pass one as the draft, "
                "or make one with `dflash2 train`.",
                model,
            )

    def generate(self, prompt: str | Sequence[int], params: SamplingParams | None = None) -> Reply:
        """Continue raw text or token ids."""
        return self.batch([prompt], params)[0]

    def chat(self, messages: Sequence[Message], params: SamplingParams | None = None) -> Reply:
        """Answer a conversation, written out by the model's chat template."""
        check_messages(messages)
        return self.batch([messages], params)[0]

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Generator[Piece, None, None]:
        """Yield the reply to messages, raw text or token ids, a token at a time. Closing it stops the work."""
        with self._requests([prompt], [params]) as (request_id,):
            yield from self._pieces(request_id)

    def batch(
        self, prompts: Sequence[Prompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Reply]:
        """Answer several prompts in shared passes, with one `params` for all or one for each."""
        if isinstance(prompts, str) or not isinstance(prompts, Sequence):
            raise DFlash2Error("batch takes a list of prompts. For one prompt, use generate or chat.")
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise DFlash2Error(
                f"There are {len(prompts)} prompts and {len(each)} params. Give one for all, or one each."
            )
        with self._requests(prompts, each) as ids:
            return [piece.reply for request_id in ids for piece in self._pieces(request_id) if piece.reply]

    def _start(self, speculation: Speculation, budget: KVBudget, max_requests: int = 16) -> None:
        self._speculation = speculation
        self._engine = self._new_engine(budget, max_requests)
        self._builders: dict[int, ReplyBuilder] = {}

    def _new_engine(self, budget: KVBudget, max_requests: int) -> Engine:
        proposer = build_proposer(self._speculation, self._loaded.target, self._loaded.drafter_or_mtp)
        return Engine(self._loaded.target, proposer, self._loaded.end_tokens, budget=budget, max_requests=max_requests)

    def _with_speculation(self, speculation: Speculation, idle_slots: int = 0, max_requests: int = 16) -> Self:
        """The same weights behind another engine. Without `idle_slots`, it reads every prompt anew."""
        other = copy.copy(self)
        other._start(speculation, KVBudget(idle_slots=idle_slots), max_requests)
        return other

    def _encode(self, prompt: Prompt) -> list[int]:
        tokenizer, context = self._loaded.tokenizer, self._loaded.target.context_length
        if isinstance(prompt, bytes) or not isinstance(prompt, Sequence):
            raise DFlash2Error(
                f"A prompt is text, a list of token ids or a list of messages, not {type(prompt).__name__}."
            )
        if isinstance(prompt, str):
            return tokenizer.encode(prompt, context=context)
        if any(isinstance(item, Mapping) for item in prompt):
            return tokenizer.encode(tokenizer.render(cast(Sequence[Message], prompt)), framed=False, context=context)
        if all(isinstance(item, numbers.Integral) for item in prompt):
            return [int(token) for token in cast(Sequence[int], prompt)]
        raise DFlash2Error("A list prompt holds token ids or messages. For several prompts, use batch.")

    @contextmanager
    def _requests(self, prompts: Sequence[Prompt], params: Sequence[SamplingParams | None]) -> Iterator[list[int]]:
        """Submit requests, and cancel whatever is left of them on the way out."""
        ids: list[int] = []
        try:
            for prompt, given in zip(prompts, params, strict=True):
                ids.append(self._submit(prompt, SamplingParams() if given is None else given))
            yield ids
        finally:
            with self._lock:
                for request_id in ids:
                    self._engine.cancel(request_id)
                    del self._builders[request_id]

    def _submit(self, prompt: Prompt, params: SamplingParams) -> int:
        if not isinstance(params, SamplingParams):
            raise DFlash2Error(f"params must be a SamplingParams, not {type(params).__name__}.")
        started, tokens = time.perf_counter(), self._encode(prompt)
        text = Detokenizer(self._loaded.tokenizer.decode, params.stop_strings)
        builder = ReplyBuilder(text, len(tokens), self._loaded.target.kernels, started)
        with self._lock:
            request_id = self._engine.submit(tokens, params, builder.stops_at, builder.fail)
            self._builders[request_id] = builder
        return request_id

    def _pieces(self, request_id: int) -> Iterator[Piece]:
        own = self._builders[request_id]
        pieces = own.pieces
        while True:
            while not pieces:
                with self._lock:
                    if pieces:  # another thread's step brought them
                        break
                    if request_id not in self._engine:
                        raise own.error or RuntimeError("A pass that this request shared was interrupted.")
                    for update in self._engine.step():
                        if builder := self._builders.get(update.request_id):
                            builder.add(update)
            piece = pieces.popleft()
            yield piece
            if piece.reply:
                return
