"""Run a target over a given text, in chunks, for its hidden states or its logits."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dflash2.backends.segments import Segment, TargetOutput
from dflash2.engine.contracts import Target
from dflash2.errors import NumericalError

_PREFILL_CHUNK = 192
_SCORED_CHUNK = 48  # smaller, since each of its rows gets logits


def hidden_states(target: Target, tokens: Sequence[int], taps: tuple[int, ...]) -> Tensor:
    """[tokens, taps * hidden]"""
    return torch.cat(
        [output.features for output, _ in _prefill(target, tokens, taps=taps) if output.features is not None]
    )


def reply_logits(target: Target, prompt: Sequence[int], reply: Sequence[int]) -> Iterator[Tensor]:
    """[rows, vocab] in float32, a chunk at a time: the logits from which each token of the reply is predicted.

    A chunk is valid until the next is taken.
    """
    for output, is_scored in _prefill(target, prompt[:-1], [prompt[-1], *reply[:-1]]):
        if is_scored:
            if not output.logits.amax(-1).isfinite().all():  # a logit of -inf only bans its token
                raise NumericalError(
                    "The model's logits are NaN or infinite. Its weights are damaged or overflow their type: "
                    "fetch them again, or use a bfloat16 or float32 copy."
                )
            yield output.logits.float()


@torch.inference_mode()
def _prefill(
    target: Target, prompt: Sequence[int], scored: Sequence[int] = (), taps: tuple[int, ...] = ()
) -> Iterator[tuple[TargetOutput, bool]]:
    """Prefill `prompt` and then `scored`. Yields each chunk's output, and whether it has logits for every row."""
    slot = target.open(len(prompt) + len(scored))
    try:
        for tokens, is_scored, chunk_size in ((prompt, False, _PREFILL_CHUNK), (scored, True, _SCORED_CHUNK)):
            for start in range(0, len(tokens), chunk_size):
                chunk = tokens[start : start + chunk_size]
                parents = range(-1, len(chunk) - 1) if is_scored else None  # a chain of draft tokens gets all logits
                (output,) = target.forward([Segment.of(slot, chunk, parents)], taps)
                target.commit(slot, range(len(chunk)))
                yield output, is_scored
    finally:
        target.close(slot)
