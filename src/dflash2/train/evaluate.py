"""Held-out acceptance: the saved drafter, through the decoding path, against replies already written."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch

from dflash2.checkpoint.drafter import DrafterFiles
from dflash2.config.options import SamplingParams
from dflash2.core import Request, Target
from dflash2.proposers.loading import LoadedDrafter
from dflash2.sampling import Sampler
from dflash2.train.writer import Sample


@torch.inference_mode()
def acceptance_length(folder: Path, target: Target, samples: Sequence[Sample], *, selector: bool = True) -> float:
    """What strategy `chain` would reach on these greedy replies, as a mean over them. The target is not run."""
    drafter = LoadedDrafter(DrafterFiles(folder), target)
    if not selector:
        drafter.model.candidate_selector = None
    proposer, passes = drafter.proposer(whole_head=True), [0] * len(samples)
    texts = [sample.tokens.tolist() for sample in samples]
    requests = [
        Request(text[: sample.reply_start + 1], len(text), Sampler(SamplingParams(), (), target.vocab_size), slot)
        for slot, (sample, text) in enumerate(zip(samples, texts, strict=True))
    ]
    for request, sample in zip(requests, samples, strict=True):
        proposer.open(request)
        proposer.observe(request, sample.features[: sample.reply_start])
    while requests := [request for request in requests if len(request.tokens) < request.limit]:
        for request, draft in zip(requests, proposer.propose(requests), strict=True):
            start = len(request.tokens)
            for token, guess in zip(texts[request.slot][start:], [*draft.tokens, None], strict=False):
                request.tokens.append(token)
                if token != guess:
                    break
            proposer.observe(request, samples[request.slot].features[start - 1 : len(request.tokens) - 1])
            passes[request.slot] += 1
    return fmean(sample.anchors / count for sample, count in zip(samples, passes, strict=True))
