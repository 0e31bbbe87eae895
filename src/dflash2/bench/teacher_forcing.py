"""Run a target over text that is already written."""

from collections.abc import Iterator, Sequence

import torch

from dflash2.core import Segment, Target, TargetOutput

_CHUNK = 48


@torch.inference_mode()
def read(
    target: Target, prompt: Sequence[int], scored: Sequence[int] = (), taps: tuple[int, ...] = ()
) -> Iterator[tuple[TargetOutput, bool]]:
    """Each chunk's output, and whether it is of the `scored` tokens, all of whose rows have logits."""
    slot = target.open(len(prompt) + len(scored))
    try:
        for tokens, whole, size in ((prompt, False, 4 * _CHUNK), (scored, True, _CHUNK)):
            for start in range(0, len(tokens), size):
                chunk = tokens[start : start + size]
                (output,) = target.forward(
                    [Segment.of(slot, chunk, range(-1, len(chunk) - 1) if whole else None)], taps
                )
                target.commit(slot, range(len(chunk)))
                yield output, whole
    finally:
        target.close(slot)
