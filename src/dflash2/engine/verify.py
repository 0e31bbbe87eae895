"""Verify a draft: sample tokens one by one, as plain decoding does, for as long as the draft holds them."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dflash2.backends.base import UNDECIDED, Draw, Ops
from dflash2.engine.contracts import Draft
from dflash2.engine.sampler import Distribution, Floats, Logprobs, NoiseStream, Sampler
from dflash2.engine.scheduler import Job
from dflash2.errors import NumericalError
from dflash2.replies import FinishReason


class Verified(NamedTuple):
    rows: list[int]  # the accepted path through the pass's rows, from the root
    tokens: list[int]
    accepted: int  # how many of `tokens` were draft tokens
    logprobs: list[Logprobs]
    finish_reason: FinishReason | None


def sample_on_device(ops: Ops, trees: Mapping[Job, tuple[Draft, Tensor]]) -> dict[Job, list[int]]:
    """The token that would follow each row of each draft, given their logits, in one read from the device.

    Noise depends only on the seed, the position and the token, so a row can be sampled before its path is accepted.
    Requests that need the logits on the host anyway are left out.
    """
    draws: dict[Job, list[Draw]] = {}
    for job, (draft, _) in trees.items():
        if job.sampler.runs_on_device and job.sampler.params.logprobs is None and not draft.drawn_from:
            positions = [len(job.tokens)]
            for parent in draft.parents:
                positions.append(positions[parent + 1] + 1)
            draws[job] = list(map(job.sampler.draw, positions))
    if not draws:
        return {}
    logits = torch.cat([trees[job][1] for job in draws])
    tokens = iter(ops.sample(logits, [draw for own in draws.values() for draw in own]).tolist())
    return {job: [next(tokens) for _ in own] for job, own in draws.items()}


def verify(
    job: Job, draft: Draft, logits: Tensor, end_tokens: Collection[int], sampled: Sequence[int] | None = None
) -> Verified:
    """Append the new tokens to `job`. `logits` is [1 + draft tokens, vocab], and its first row is the root's.

    The logits are read only if a token is needed that `sampled`, from `sample_on_device`, does not give.
    """
    host_logits = None
    top_logprobs = job.sampler.params.logprobs
    start = len(job.tokens)
    rows = []
    logprobs = []
    node: int | None = -1
    finish_reason = None
    while node is not None and not finish_reason:
        rows.append(node + 1)
        allowed = _allowed(job, logits.shape[1], end_tokens)
        token = sampled[node + 1] if sampled and allowed is None else UNDECIDED
        if token == UNDECIDED:
            if host_logits is None:
                host_logits = logits.float().cpu().numpy()
            row = host_logits[node + 1]
            _check_finite(row, job.generated)
            masked = row if allowed is None else np.where(allowed, row, np.float32(-np.inf))
            token = next_token(job.sampler, masked, len(job.tokens), draft, node)
            if top_logprobs is not None:
                logprobs.append(Logprobs.of(row, token, top_logprobs))
        finish_reason = _append(job, token, end_tokens)
        node = draft.child(node, token)
    return Verified(rows, job.tokens[start:], len(rows) - (node is None), logprobs, finish_reason)


def score_prompt(job: Job, logits: Tensor) -> None:
    """Extend the job's prompt logprobs. `logits` is [rows, vocab], for the chunk after its computed tokens."""
    count = job.sampler.params.prompt_logprobs or 0
    del job.prompt_logprobs[job.computed :]  # after preemption, some are computed again
    for row, token in zip(logits.float().cpu().numpy(), job.tokens[job.computed + 1 :], strict=False):
        _check_finite(row, 0)
        job.prompt_logprobs.append(Logprobs.of(row, token, count))


def next_token(sampler: Sampler, logits: Floats, position: int, draft: Draft, node: int) -> int:
    """The reply's token at `position`, given the target's logits at `node` of the draft (-1: the root).

    With shared Gumbel noise it is simply the token that plain decoding would sample. The draft only
    decides whether the logits for the next position have been computed already.
    """
    child = node + 1
    if draft.drawn_from and child < len(draft.tokens):
        return _rejection_sample(sampler, logits, position, draft.tokens[child], draft.drawn_from[child])
    return sampler.choose(logits, position)


def _rejection_sample(sampler: Sampler, logits: Floats, position: int, drafted: int, proposal: Distribution) -> int:
    """Accept the `drafted` token with probability min(1, p / q); otherwise sample from max(p - q, 0), renormalised."""
    target = sampler.distribution(logits)
    p, q = np.zeros((2, len(logits)))
    p[target.tokens] = target.probabilities
    q[proposal.tokens] = proposal.probabilities
    residual = p - q
    tokens = (residual > 0).nonzero()[0]
    uniform = sampler.uniform(NoiseStream.ACCEPTANCE, position, np.zeros(1, np.int64))[0]
    if uniform * q[drafted] < p[drafted] or not len(tokens):
        return drafted
    return int(tokens[(np.log(residual[tokens]) + sampler.gumbel(NoiseStream.CORRECTION, position, tokens)).argmax()])


def _check_finite(logits: Floats, generated: int) -> None:
    """The maximum is NaN if any logit is. Some logits of -inf are fine: that is how models ban tokens."""
    if not math.isfinite(logits.max()):
        raise NumericalError(
            f"The model's logits are NaN or infinite at token {generated + 1} of the reply. Its weights are damaged "
            "or overflow their type: fetch them again, or use a bfloat16 or float32 copy."
        )


def _allowed(job: Job, vocab_size: int, end_tokens: Collection[int]) -> NDArray[np.bool_] | None:
    """Ban what the grammar forbids, and the end tokens before `min_tokens`, unless the grammar allows nothing else."""
    allowed = job.constraint.allowed() if job.constraint else None
    if job.generated < job.sampler.params.min_tokens:
        ending = *end_tokens, *job.sampler.params.stop_token_ids
        continuing = np.ones(vocab_size, bool) if allowed is None else allowed.copy()
        continuing[[token for token in ending if token < vocab_size]] = False
        allowed = continuing if continuing.any() else allowed
    return allowed


def _append(job: Job, token: int, end_tokens: Collection[int]) -> FinishReason | None:
    job.tokens.append(token)
    job.sampler.count(token)
    # An end token completes a grammar, so nothing could follow it even with `ignore_eos`.
    if token in end_tokens and (job.constraint or not job.sampler.params.ignore_eos):
        return "stop"
    if token in job.sampler.params.stop_token_ids or (job.stops_at and job.stops_at(token)):
        return "stop"
    if job.constraint:
        job.constraint.advance(token)
    return "length" if len(job.tokens) == job.limit else None
