"""One timed reply, and what can be wrong with it: it loops, or it differs from plain decoding."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from dflash2.config.options import SamplingParams
from dflash2.engine.contracts import Target, common_length
from dflash2.engine.sampler import Sampler
from dflash2.measure.bench.teacher_forcing import reply_logits

_LOOP_NGRAM = 8
_LOOP_SHARE = 0.3


@dataclass(frozen=True)
class Difference:
    """Where a reply first differs from plain decoding's, and why. The fields are stored keys.

    "rounding" is a near tie that the order of a sum can flip, and "fault" is any wider gap. "text" is a server's
    reply, which is compared by character. "draw" is rejection sampling, which uses other random numbers.
    """

    kind: Literal["rounding", "fault", "text", "draw"]
    position: int
    gap: float | None = None  # between the two tokens' logits


@dataclass
class Answer:
    """The fields are stored keys, except for `message`."""

    text: str
    token_ids: list[int]
    tokens: int  # as counted by whoever generated them
    passes: int | None  # None if a server does not report it
    time_to_first_token: float
    decode_seconds: float
    cached_tokens: int = 0
    difference: Difference | None = None
    message: dict[str, Any] = field(default_factory=dict)  # for the history, with reasoning and tool calls parsed

    @property
    def loops(self) -> bool:
        return is_looping(self.token_ids)


def is_looping(tokens: Sequence[int]) -> bool:
    """Whether over 30% of a reply's 8-grams are repeats. Such text inflates any drafter's acceptance."""
    ngrams = [tuple(tokens[i : i + _LOOP_NGRAM]) for i in range(len(tokens) - _LOOP_NGRAM + 1)]
    return len(ngrams) - len(set(ngrams)) > _LOOP_SHARE * len(ngrams)


def explain_difference(
    target: Target, prompt: list[int], params: SamplingParams, plain: list[int], other: list[int]
) -> Difference:
    """Run the target up to the first token at which two replies differ, and measure how near a tie it was."""
    position = common_length(plain, other)
    if position == min(len(plain), len(other)):
        return Difference("fault", position)
    context = prompt + plain[:position]
    (last_row,) = [chunk[0].clone() for chunk in reply_logits(target, context, [plain[position]])]
    logits = last_row.cpu().numpy()
    sampler = Sampler(params, prompt, target.vocab_size)
    for token in plain[:position]:
        sampler.count(token)
    gap = sampler.margin(logits, len(context), plain[position], other[position])
    tolerance = max(4 * torch.finfo(target.dtype).eps, 1e-4) * float(last_row[last_row.isfinite()].abs().max())
    # Batch-invariant kernels promise equal bits, so with them even the smallest gap is a fault.
    is_rounding = gap <= tolerance and not target.capabilities.batch_invariant
    return Difference("rounding" if is_rounding else "fault", position, gap)
