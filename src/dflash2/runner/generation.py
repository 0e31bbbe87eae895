"""One reply in the making: it turns the engine's updates into text, reasoning, tool calls and finally a `Reply`."""

import json
import secrets
import time
from collections import deque
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from dflash2.chat.detokenizer import Detokenizer
from dflash2.chat.output_parser import Fragment
from dflash2.chat.prompt import Prompt
from dflash2.chat.tokenizer import Tokenizer
from dflash2.config.options import SamplingParams
from dflash2.engine.engine import Update
from dflash2.engine.verify import FinishReason
from dflash2.replies import Piece, Reply, Stats, TokenLogprob, ToolCall


class StepOutput(NamedTuple):
    """What one step of the engine added to a reply."""

    update: Update
    pieces: list[Piece]
    fragments: list[list[Fragment]]  # for each piece, its reasoning, content and calls in the order of writing
    reasoning_tokens: int  # in the reply so far
    time: float


class _Parsed(NamedTuple):
    """What one token released."""

    text: str
    fragments: list[Fragment]
    in_reasoning: bool


class Generation:
    """`Runner.prepare` makes one. The runner's steps then append to its `outputs`, or set its `error`."""

    def __init__(
        self,
        prompt: Prompt,
        params: SamplingParams,
        tokenizer: Tokenizer,
        end_tokens: Collection[int],
        kernels: str,
        started: float,
        *,
        speculate: bool = True,
        cache_salt: str = "",
    ) -> None:
        self.prompt = prompt
        self.params = params
        self.speculate = speculate
        self.cache_salt = cache_salt
        self.benchmark = False  # as in `Engine.submit`
        self.request_id = -1  # the engine's, once it is submitted
        self.outputs: deque[StepOutput] = deque()
        self.prompt_logprobs: list[TokenLogprob] = []  # complete before the first output
        self.reply: Reply | None = None
        self.error: Exception | None = None
        self._reasoning_tokens = 0
        self._kernels = kernels
        self._parser = prompt.new_parser()
        self._started = started
        self._step_times: list[float] = []
        self._pieces: list[Piece] = []
        self._arguments: list[str] = []  # the JSON so far of the call that is being written

        # A special token that the parser does not know stays in the text, so that nothing the model wrote is lost.
        hidden = {token for token in end_tokens if tokenizer.decode([token], [token]) not in params.stop_strings}
        decode = partial(tokenizer.decode, keep=tokenizer.special_tokens - hidden)
        after = tokenizer.encode("a", framed=False) if prompt.continued else ()
        self._detokenizer = Detokenizer(decode, params.stop_strings, after)
        self._parsed: list[_Parsed] = []

    @property
    def finished(self) -> bool:
        return bool(self.reply or self.error)

    @property
    def stop_string(self) -> str | None:
        """The one that ended the reply."""
        return self._detokenizer.stop_string

    def stops_at(self, token: int) -> bool:
        """The engine calls this for each token as it is sampled, so that nothing is generated past the end."""
        may_stop = len(self._parsed) >= self.params.min_tokens
        self._parsed.append(self._parse(self._detokenizer.push(token, may_stop=may_stop)))
        return self.stop_string is not None or (may_stop and self._parser.done)

    def fail(self, error: Exception) -> None:
        self.error = error

    def add(self, update: Update) -> None:
        self._step_times.append(now := time.perf_counter())
        scored = zip(islice(self.prompt.tokens, 1, None), update.prompt_logprobs, strict=False)
        self.prompt_logprobs += (TokenLogprob(token, *logprobs) for token, logprobs in scored)
        start = len(self._pieces)
        fragments = []
        for index, token in enumerate(update.tokens):
            finish_reason = update.finish_reason if index == len(update.tokens) - 1 else None
            parsed = self._parse_last(start + index, finish_reason) if finish_reason else self._parsed[start + index]
            self._reasoning_tokens += parsed.in_reasoning
            logprob = TokenLogprob(token, *update.logprobs[index]) if update.logprobs else None
            self._pieces.append(self._piece(parsed, token, index < update.accepted, logprob))
            fragments.append(parsed.fragments)
        pieces = self._pieces[start:]
        reply = self._reply(update.finish_reason, update.reported_cached) if update.finish_reason else None
        if reply:
            pieces[-1] = replace(pieces[-1], reply=reply)
            self._pieces.clear()
            self._parsed.clear()
        self.outputs.append(StepOutput(update, pieces, fragments, self._reasoning_tokens, now))
        self.reply = reply  # last, so that a thread which sees `finished` finds every output

    def take_outputs(self) -> list[StepOutput]:
        return [self.outputs.popleft() for _ in range(len(self.outputs))]

    def result(self) -> Reply:
        """The reply of a finished generation. If it failed, its error is raised."""
        if self.error:
            raise self.error
        assert self.reply
        return self.reply

    def _parse(self, text: str) -> _Parsed:
        was_reasoning = self._parser.in_reasoning
        fragments = self._parser.feed(text)
        return _Parsed(text, fragments, was_reasoning or self._parser.in_reasoning)

    def _parse_last(self, position: int, finish_reason: FinishReason) -> _Parsed:
        """The reply's last token releases all that was held back. An end token has not been through `stops_at`."""
        is_end_token = position >= len(self._parsed)
        own = self._parse("") if is_end_token else self._parsed[position]
        rest = self._parse(self._detokenizer.flush())
        fragments = [*own.fragments, *rest.fragments, *self._parser.finish(cut_off=finish_reason == "length")]
        if is_end_token and own.in_reasoning:
            # After a tool's result, SmolLM3 often answers inside a think tag that it never closes.
            written = [*(each for parsed in self._parsed for each in parsed.fragments), *fragments]
            if written and all(each.kind == "reasoning" for each in written):
                fragments.append(Fragment("text", "".join(each.text for each in written)))
        return _Parsed(own.text + rest.text, fragments, own.in_reasoning)

    def _piece(self, parsed: _Parsed, token: int, drafted: bool, logprob: TokenLogprob | None) -> Piece:
        texts = {"text": "", "reasoning": ""}
        calls = []
        for fragment in parsed.fragments:
            if fragment.kind in texts:
                texts[fragment.kind] += fragment.text
                continue
            self._arguments.append(fragment.text)
            if fragment.kind == "call":
                arguments = json.loads("".join(self._arguments))
                calls.append(ToolCall(f"call_{secrets.token_hex(12)}", fragment.name, arguments))
            if fragment.kind != "partial_call":
                self._arguments.clear()
        return Piece(parsed.text, token, drafted, None, texts["text"], texts["reasoning"], tuple(calls), logprob)

    def _reply(self, finish_reason: FinishReason, cached_tokens: int) -> Reply:
        pieces = self._pieces
        passes = len(self._step_times) - 1
        decoded = len(pieces) - 1
        seconds = self._step_times[-1] - self._step_times[0]
        stats = Stats(
            passes=passes,
            acceptance_length=decoded / passes if passes else 1.0,
            kernels=self._kernels,
            prompt_tokens=len(self.prompt.tokens),
            time_to_first_token=self._step_times[0] - self._started,
            decode_seconds=seconds,
            tokens_per_second=decoded / seconds if seconds else 0.0,
            cached_tokens=cached_tokens,
        )
        return Reply(
            text="".join(piece.text for piece in pieces),
            token_ids=[piece.token_id for piece in pieces],
            finish_reason=finish_reason,
            stats=stats,
            content="".join(piece.content for piece in pieces),
            reasoning="".join(piece.reasoning for piece in pieces),
            tool_calls=[call for piece in pieces for call in piece.tool_calls],
            logprobs=[piece.logprob for piece in pieces if piece.logprob] or None,
            prompt_logprobs=None if self.params.prompt_logprobs is None else self.prompt_logprobs,
        )
