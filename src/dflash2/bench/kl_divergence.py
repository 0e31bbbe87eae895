"""How far quantised weights move a model's predictions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash2.bench.teacher_forcing import read
from dflash2.core import Target


@dataclass(frozen=True)
class KLDivergence:
    tokens: int
    kl_divergence: float  # the mean, in nats, from the stored weights' distribution
    top_token_agreement: float


@torch.inference_mode()
def distance(stored: Target, other: Target, texts: Iterable[tuple[list[int], list[int]]]) -> KLDivergence:
    """Over the predictions of every reply token in the (prompt, reply) pairs."""
    divergences, agreements = [], []
    for text in texts:
        for p, q in zip(_predictions(stored, *text), _predictions(other, *text), strict=True):
            divergences.append((p.exp() * (p - q)).sum(1))
            agreements.append(p.argmax(1) == q.argmax(1))
    agreed = torch.cat(agreements).float()
    return KLDivergence(len(agreed), float(torch.cat(divergences).mean()), float(agreed.mean()))


def _predictions(target: Target, prompt: list[int], reply: list[int]) -> Iterator[Tensor]:
    """Log probabilities, a few rows at a time."""
    chunks = read(target, prompt[:-1], [prompt[-1], *reply[:-1]])
    return (output.logits.float().log_softmax(-1) for output, scored in chunks if scored)
