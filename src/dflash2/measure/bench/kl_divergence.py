"""How far the kernels' rounding, and that of int8 weights, moves a model's predictions from those in float32."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash2.backends.select import torch_ops
from dflash2.engine.contracts import Target
from dflash2.errors import DFlash2Error
from dflash2.loader.checkpoint import Checkpoint
from dflash2.loader.model import LoadedModel
from dflash2.measure.bench.teacher_forcing import reply_logits
from dflash2.models.targets.builtin import BuiltinTarget
from dflash2.util.system import memory_limit
from dflash2.weights.base import OTHER_PARTS


@dataclass(frozen=True)
class KLDivergence:
    """The fields are stored keys."""

    tokens: int
    kl_divergence: float  # the mean of KL(reference || target), in nats
    top_token_agreement: float


def check_reference(loaded: LoadedModel) -> None:
    """Refuse, before anything is measured, a model that has no reference, or whose reference does not fit."""
    if not loaded.plan.builtin:
        raise DFlash2Error("--distance is for the builtin backend, and this model runs on transformers. Leave it out.")
    weights = loaded.files.checkpoint.weights
    parameters = sum(math.prod(weights.shape(name)) for name in weights.names if not OTHER_PARTS.match(name))
    needed = weights.text_size() + parameters * torch.float32.itemsize
    if needed > (limit := memory_limit(loaded.target.device)):
        raise DFlash2Error(
            f"The KL divergence needs a float32 copy beside the model, {needed / 1e9:.3g} GB in all, "
            f"and the device has {limit / 1e9:.3g} GB. Measure it on a smaller model."
        )


def load_reference(checkpoint: Checkpoint, device: torch.device) -> Target:
    """The stored weights, dequantised if need be, on torch in float32."""
    return BuiltinTarget(checkpoint.config, checkpoint.weights, torch_ops(device), dequantise=True)


@torch.inference_mode()
def kl_divergence(reference: Target, target: Target, texts: Iterable[tuple[list[int], list[int]]]) -> KLDivergence:
    """The divergence over the predictions of every reply token in the (prompt, reply) pairs."""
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
