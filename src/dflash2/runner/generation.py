"""One reply in the making: it turns the engine's updates into text, reasoning, tool calls and finally a `Reply`."""

import time
from collections import deque
from collections.abc import Collection, Sequence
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
from dflash2.replies import FinishReason, Piece, Reply, Stats, TokenLogprob
from dflash2.runner.parts import Part, PartDelta, Parts


class StepOutput(NamedTuple):
    """What one step of the engine added to a reply."""

    update: Update
    pieces: list[Piece]
    time: float


class Usage(NamedTuple):
    """Counts of tokens."""

    cached: int = 0  # of the prompt
    tokens: int = 0  # this and the rest are of the reply
    reasoning: int = 0
    drafted: int = 0
    accepted: int = 0


class Progress(NamedTuple):
    """A reply so far, and what it has gained since the last such report. Another thread may read it."""

    outputs: list[StepOutput]
    deltas: list[PartDelta]
    parts: Sequence[Part]
    usage: Usage
    stats: Stats
    reply: Reply | None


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
        self.benchmark = False  # as in `Request`
        self.request_id = -1  # the engine's, once it is submitted
        self.outputs: deque[StepOutput] = deque()
        self.prompt_logprobs: list[TokenLogprob] = []  # complete before the first output
        self.reply: Reply | None = None
        self.error: Exception | None = None
        self._usage = Usage()
        self._kernels = kernels
        self._parser = prompt.new_parser()
        self._started = started
        self._step_times: list[float] = []
        self._pieces: list[Piece] = []
        self._parts = Parts()

        # A special token that the parser does not know stays in the text, so that nothing the model wrote is lost.
        hidden = {token for token in end_tokens if tokenizer.decode([token], [token]) not in params.stop_strings}
        decode = partial(tokenizer.decode, keep=tokenizer.special_tokens - hidden)
        after = tokenizer.encode("a", add_special_tokens=False) if prompt.continued else ()
        self._detokenizer = Detokenizer(decode, params.stop_strings, after)
        self._parsed: list[_Parsed] = []

    @property
    def finished(self) -> bool:
        return bool(self.reply or self.error)

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the reply, if one did."""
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
        reasoning = 0
        for index, token in enumerate(update.tokens):
            finish_reason = update.finish_reason if index == len(update.tokens) - 1 else None
            parsed = self._parse_last(start + index, finish_reason) if finish_reason else self._parsed[start + index]
            reasoning += parsed.in_reasoning
            logprob = TokenLogprob(token, *update.logprobs[index]) if update.logprobs else None
            self._pieces.append(self._piece(parsed, token, index < update.accepted, logprob))
        pieces = self._pieces[start:]
        before = self._usage
        totals = before.reasoning + reasoning, before.drafted + update.drafted, before.accepted + update.accepted
        self._usage = Usage(update.reported_cached, len(self._pieces), *totals)
        reply = self._reply(update.finish_reason) if update.finish_reason else None
        if reply:
            pieces[-1] = replace(pieces[-1], reply=reply)
            self._pieces.clear()
            self._parsed.clear()
        self.outputs.append(StepOutput(update, pieces, now))
        self.reply = reply  # last, so that a thread which sees `finished` finds every output

    def take_outputs(self) -> list[StepOutput]:
        return [self.outputs.popleft() for _ in range(len(self.outputs))]

    def take_progress(self) -> Progress:
        """Call this on the thread that steps, once there is an output."""
        parts, deltas = self._parts.take()
        return Progress(self.take_outputs(), deltas, parts, self._usage, self._stats(), self.reply)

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
        for fragment in parsed.fragments:
            if fragment.kind in texts:
                texts[fragment.kind] += fragment.text
        calls = self._parts.add(parsed.fragments, logprob)
        return Piece(parsed.text, token, drafted, None, texts["text"], texts["reasoning"], calls, logprob)

    def _stats(self) -> Stats:
        passes = len(self._step_times) - 1
        decoded = self._usage.tokens - 1
        seconds = self._step_times[-1] - self._step_times[0]
        return Stats(
            passes=passes,
            acceptance_length=decoded / passes if passes else 1.0,
            kernels=self._kernels,
            prompt_tokens=len(self.prompt.tokens),
            time_to_first_token=self._step_times[0] - self._started,
            decode_seconds=seconds,
            tokens_per_second=decoded / seconds if seconds else 0.0,
            cached_tokens=self._usage.cached,
        )

    def _reply(self, finish_reason: FinishReason) -> Reply:
        pieces = self._pieces
        return Reply(
            text="".join(piece.text for piece in pieces),
            token_ids=[piece.token_id for piece in pieces],
            finish_reason=finish_reason,
            stats=self._stats(),
            content=self._parts.text("text"),
            reasoning=self._parts.text("reasoning"),
            tool_calls=[call for piece in pieces for call in piece.tool_calls],
            logprobs=[piece.logprob for piece in pieces if piece.logprob] or None,
            prompt_logprobs=None if self.params.prompt_logprobs is None else self.prompt_logprobs,
        )
