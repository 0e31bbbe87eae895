"""Measure a drafter's acceptance on recorded replies, through the decoding path. The target is not run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

import torch
from torch import Tensor

from dflash2.config.options import SamplingParams
from dflash2.engine.contracts import MAX_DRAFT_NODES, Request, blocks_for, common_length
from dflash2.engine.sampler import Sampler
from dflash2.speculation.heads.walk import HostLattice, walk
from dflash2.speculation.proposers.network import LatticeProposer


@dataclass(frozen=True)
class Transcript:
    """A prompt and the target's reply."""

    tokens: Tensor
    reply_start: int
    features: Tensor  # [tokens - 1, taps * hidden]

    @property
    def anchors(self) -> int:
        """The reply's tokens that have a token after them."""
        return len(self.tokens) - 1 - self.reply_start


class ReplayStep(NamedTuple):
    transcript: int  # its index
    paths: HostLattice | None
    truth: list[int]  # the rest of the reply
    accepted: int  # of the draft tokens that strategy `chain` would propose


@torch.inference_mode()
def replay(
    proposer: LatticeProposer, transcripts: Sequence[Transcript], params: SamplingParams, *, every_anchor: bool = False
) -> Iterator[ReplayStep]:
    """One step for each pass of `chain`, or for every anchor. `params` are those that generated the replies."""
    texts = [transcript.tokens.tolist() for transcript in transcripts]
    sampler = Sampler(SamplingParams(temperature=params.temperature, seed=params.seed), (), 0)
    block_ids = count()
    tables = [list(islice(block_ids, blocks_for(len(text) + MAX_DRAFT_NODES))) for text in texts]
    requests = [
        Request(text[: transcript.reply_start + 1], len(text), sampler, slot, tables[slot])
        for slot, (transcript, text) in enumerate(zip(transcripts, texts, strict=True))
    ]
    for request, transcript in zip(requests, transcripts, strict=True):
        proposer.open(request)
        proposer.observe(request, transcript.features[: transcript.reply_start])
    while running := [request for request in requests if len(request.tokens) < request.limit]:
        for request, lattice in zip(running, proposer.paths(running), strict=True):
            start = len(request.tokens)
            truth = texts[request.slot][start:]
            accepted = common_length(walk(request, lattice, rejection=False).tokens, truth) if lattice else 0
            yield ReplayStep(request.slot, lattice, truth, accepted)
            request.tokens += truth[: 1 if every_anchor else 1 + accepted]
            proposer.observe(request, transcripts[request.slot].features[start - 1 : len(request.tokens) - 1])
    for request in requests:
        proposer.close(request)
