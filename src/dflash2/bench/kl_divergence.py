"""How far quantisation moves a model's predictions."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash2.bench.teacher_forcing import reply_logits
from dflash2.core import Target


@dataclass(frozen=True)
class KLDivergence:
    """The fields are stored keys."""

    tokens: int
    kl_divergence: float  # the mean of KL(reference || target), in nats
    top_token_agreement: float


@torch.inference_mode()
def kl_divergence(reference: Target, target: Target, texts: Iterable[tuple[list[int], list[int]]]) -> KLDivergence:
    """Over the predictions of every reply token in the (prompt, reply) pairs."""
    return compare_logits(
        chunks
        for text in texts
        for chunks in zip(reply_logits(reference, *text), reply_logits(target, *text), strict=True)
    )


def compare_logits(chunks: Iterable[tuple[Tensor, Tensor]]) -> KLDivergence:
    """From pairs of [rows, vocab]: the reference's logits, and those that are judged."""
    divergences = []
    agreements = []
    for reference_logits, logits in chunks:
        log_p = reference_logits.cpu().double().log_softmax(-1)
        log_q = logits.cpu().double().log_softmax(-1)
        terms = torch.where(log_p.isneginf(), 0, log_p.exp() * (log_p - log_q))  # 0 log 0 is 0
        divergences.append(terms.sum(-1))
        agreements.append(log_p.argmax(-1) == log_q.argmax(-1))
    agreed = torch.cat(agreements).float()
    return KLDivergence(len(agreed), float(torch.cat(divergences).mean()), float(agreed.mean()))
