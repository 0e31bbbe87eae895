"""Measure a drafter's acceptance on recorded replies, through the decoding path. The target is not run."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from dflash2.backends.segments import blocks_for
from dflash2.config.options import SamplingParams
from dflash2.engine.contracts import MAX_DRAFT_NODES, Request, common_length
from dflash2.engine.sampler import Sampler
from dflash2.speculation.heads.candidates import Candidates
from dflash2.speculation.proposers.network import NetworkProposer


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


class SimulatedPass(NamedTuple):
    transcript: int  # its index
    candidates: Candidates | None
    truth: list[int]  # the rest of the reply
    accepted: int  # of the draft tokens that strategy `chain` would propose


@torch.inference_mode()
def simulate_chain(
    proposer: NetworkProposer, transcripts: Sequence[Transcript], params: SamplingParams, *, every_anchor: bool = False
) -> Iterator[SimulatedPass]:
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
        for request, candidates in zip(running, proposer.candidates(running), strict=True):
            start = len(request.tokens)
            truth = texts[request.slot][start:]
            accepted = common_length(candidates.chain(request).tokens, truth) if candidates else 0
            yield SimulatedPass(request.slot, candidates, truth, accepted)
            request.tokens += truth[: 1 if every_anchor else 1 + accepted]
            proposer.observe(request, transcripts[request.slot].features[start - 1 : len(request.tokens) - 1])
    for request in requests:
        proposer.close(request)


def acceptance_length(replies: Iterable[tuple[int, int]]) -> float:
    """Tokens a pass, as DFlash's authors define it: a mean over replies, each given as its tokens and its passes.

    A reply's first token comes from prefill, and is not among those tokens.
    """
    return fmean(tokens / passes for tokens, passes in replies)


def chain_acceptance(proposer: NetworkProposer, replies: Sequence[Transcript], batch: int) -> Iterator[float]:
    """The acceptance length of strategy `chain` on greedy replies, which run `batch` at a time.

    That is its last value. Before, it yields a zero after each pass, so that a caller can stop for other work.
    """
    passes = Counter[int]()
    for start in range(0, len(replies), batch):
        for step in simulate_chain(proposer, replies[start : start + batch], SamplingParams()):
            passes[start + step.transcript] += 1
            yield 0
    yield acceptance_length((reply.anchors, passes[index]) for index, reply in enumerate(replies))
