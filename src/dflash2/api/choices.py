"""One of a response's replies, as far as it has reached the HTTP thread, which may lag behind the engine."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from dflash2.replies import Reply, Stats, TokenLogprob
from dflash2.runner.generation import Generation, Progress, StepOutput, Usage
from dflash2.runner.parts import Part, PartDelta

Finish = Literal["stop", "length", "tool_calls"]


class Delta(NamedTuple):
    choice: "Choice"
    parts: Sequence[PartDelta]
    logprobs: list[TokenLogprob]  # of every token, a marker or an end token too
    outputs: Sequence[StepOutput]


class Choice:
    def __init__(self, index: int, generation: Generation) -> None:
        self.index = index
        self.generation = generation
        self.prompt_tokens = len(generation.prompt.tokens)
        self.prompt_only = False  # no tokens are wanted, so the one that prefill yields is dropped
        self.parts: Sequence[Part] = ()
        self.logprobs: list[TokenLogprob] = []
        self.usage = Usage()
        self.stats: Stats | None = None
        self.reply: Reply | None = None

    @property
    def finish(self) -> Finish | None:
        if self.reply and self.prompt_only:
            return "length"
        if self.reply and self.reply.finish_reason == "stop" and self.calls:
            return "tool_calls"
        return self.reply.finish_reason if self.reply else None

    @property
    def kept_parts(self) -> list[Part]:
        return [part for part in self.parts if not part.withdrawn]

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.kept_parts if part.kind == "call"]

    def text(self, kind: str = "text") -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def add(self, progress: Progress) -> Delta:
        self.stats, self.reply = progress.stats, progress.reply
        if self.prompt_only:
            self.usage = Usage(progress.usage.cached)
            return Delta(self, [], [], progress.outputs)
        self.parts, self.usage = progress.parts, progress.usage
        logprobs = [piece.logprob for output in progress.outputs for piece in output.pieces if piece.logprob]
        self.logprobs += logprobs
        return Delta(self, progress.deltas, logprobs, progress.outputs)
