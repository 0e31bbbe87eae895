"""One timed reply, and what can be wrong with it: it loops, or it differs from plain decoding."""

from dataclasses import dataclass
from typing import Literal

import torch

from dflash2.bench.teacher_forcing import read
from dflash2.config.options import SamplingParams
from dflash2.core import Target, common_length
from dflash2.sampling import Sampler

_PHRASE, _MOST_REPEATS = 8, 0.3


@dataclass(frozen=True)
class Difference:
    """Where a reply first leaves the plain one.

    "rounding" is a near tie that the order of a sum can flip, and "fault" is anything wider. "text" is
    another engine's reply, compared by character. "draw" is rejection sampling, whose draws are its own.
    """

    kind: Literal["rounding", "fault", "text", "draw"]
    position: int
    gap: float | None = None  # between the two tokens' logits


@dataclass
class Answer:
    text: str
    token_ids: list[int]
    tokens: int  # as counted by whoever generated them
    passes: int | None  # None where a server does not say
    time_to_first_token: float
    decode_seconds: float
    cached_tokens: int = 0
    difference: Difference | None = None

    @property
    def loops(self) -> bool:
        """Whether over 30% of its eight-token phrases are repeats. Such text flatters any drafter."""
        phrases = [tuple(self.token_ids[i : i + _PHRASE]) for i in range(len(self.token_ids) - _PHRASE + 1)]
        return len(phrases) - len(set(phrases)) > _MOST_REPEATS * len(phrases)


def explain(
    target: Target, prompt: list[int], params: SamplingParams, plain: list[int], other: list[int]
) -> Difference:
    """Replay the target up to the first token at which two replies differ, and see how close the race was."""
    position = common_length(plain, other)
    if position == min(len(plain), len(other)):
        return Difference("fault", position)
    tokens = prompt + plain[:position]
    *_, (output, _) = read(target, tokens)
    sampler, logits = Sampler(params, prompt, target.vocab_size), output.logits[0].float().cpu().numpy()
    for token in plain[:position]:
        sampler.count(token)
    gap = sampler.margin(logits, len(tokens), plain[position], other[position])
    # The native kernels promise equal bits, so no gap is small enough there.
    tolerance = max(4 * torch.finfo(target.dtype).eps, 1e-4) * float(abs(logits).max())
    return Difference(
        "rounding" if not target.capabilities.batch_invariant and gap <= tolerance else "fault", position, gap
    )
