"""One step loop for everything: plain decoding is an empty draft, and a lone request is a batch of one."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from dflash2.config.options import SamplingParams
from dflash2.core import MAX_DRAFT_NODES, Draft, Output, Proposer, Request, Span, Target
from dflash2.engine.health import AcceptanceWatch
from dflash2.engine.verify import next_token
from dflash2.errors import ContextLengthError, DFlash2Error
from dflash2.sampling import Sampler

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Update:
    """The tokens that one step gave a request. The first `accepted` of them had been guessed."""

    request_id: int
    tokens: list[int]
    accepted: int
    finish_reason: FinishReason | None


@dataclass(eq=False, kw_only=True)
class _Job(Request):
    id: int
    stops_at: Callable[[int], bool] | None
    unread: int  # prompt tokens that the target has yet to see


class Engine:
    """Synchronous: nothing happens between calls to `step`.

    Up to `max_requests` run together, and the rest wait. A pass holds every running request's draft,
    and up to `prefill_rows` tokens of prompts.
    """

    def __init__(
        self,
        target: Target,
        proposer: Proposer | None,
        end_tokens: Collection[int] = (),
        *,
        max_requests: int = 16,
        prefill_rows: int | None = None,
    ) -> None:
        self._target, self._proposer, self._end_tokens = target, proposer, end_tokens
        self._max_requests = max_requests
        # The native kernels are at full speed on few rows, whose activations then stay in the cache.
        self._prefill_rows = prefill_rows or (512 if target.kernels == "torch" else 96)
        self._jobs: dict[int, _Job] = {}
        self._ids = itertools.count()
        self._watch = AcceptanceWatch()

    def __contains__(self, request_id: int) -> bool:
        """Whether the request is waiting or running."""
        return request_id in self._jobs

    def submit(
        self, prompt: Sequence[int], params: SamplingParams, stops_at: Callable[[int], bool] | None = None
    ) -> int:
        """Queue a request. `stops_at` hears each reply token but an end token, and says if the reply stops there."""
        context, vocab_size = self._target.context_length, self._target.vocab_size
        if not prompt:
            raise DFlash2Error("The prompt is empty. Give at least one token.")
        if len(prompt) >= context:
            raise ContextLengthError(
                f"The prompt has {len(prompt):,} tokens, and the model's context holds {context:,} "
                "with the reply. Shorten the prompt."
            )
        if outside := [token for token in prompt if not 0 <= token < vocab_size]:
            raise DFlash2Error(f"The prompt holds token {outside[0]}. This model's ids run from 0 to {vocab_size - 1}.")
        job = _Job(
            list(prompt),
            limit=min(len(prompt) + params.max_tokens, context),
            sampler=Sampler(params, prompt, vocab_size),
            id=next(self._ids),
            stops_at=stops_at,
            unread=len(prompt),
        )
        self._jobs[job.id] = job
        return job.id

    def cancel(self, request_id: int) -> None:
        """Drop a request and free its slot. A request that has ended is ignored."""
        job = self._jobs.pop(request_id, None)
        if job and job.slot >= 0:
            self._target.close(job.slot)
            if self._proposer:
                self._proposer.close(job)

    @torch.inference_mode()
    def step(self) -> list[Update]:
        """Run one pass of the target. If it fails, the requests in it are dropped, never left half done."""
        running = list(itertools.islice(self._jobs.values(), self._max_requests))
        try:
            for job in running:
                self._admit(job)
            drafts = self._propose([job for job in running if not job.unread])
            spans = {job: _tree_span(job, draft) for job, draft in drafts.items()} | self._prompt_spans(running)
            taps = self._proposer.taps if self._proposer else ()
            outputs = self._target.forward(list(spans.values()), taps) if spans else []
            updates = [
                self._verify(job, drafts[job], output) if job in drafts else self._read(job, len(span.tokens), output)
                for (job, span), output in zip(spans.items(), outputs, strict=True)
            ]
        except BaseException:
            for job in running:
                self.cancel(job.id)
            raise
        return [update for update in updates if update]

    def _admit(self, job: _Job) -> None:
        if job.slot < 0:
            job.slot = self._target.open(job.limit + MAX_DRAFT_NODES)
            if self._proposer:
                self._proposer.open(job)

    def _propose(self, jobs: list[_Job]) -> dict[_Job, Draft]:
        if not self._proposer:
            return dict.fromkeys(jobs, Draft())
        # A pass yields one token more than it accepts, so deeper nodes would lie past the limit.
        return {
            job: draft.pruned(job.limit - len(job.tokens) - 1, branches=self._target.supports_trees)
            for job, draft in zip(jobs, self._proposer.propose(jobs), strict=True)
        }

    def _prompt_spans(self, running: list[_Job]) -> dict[_Job, Span]:
        spans, room = {}, self._prefill_rows
        for job in running:
            if job.unread and room:
                spans[job] = Span(job.slot, job.tokens[-job.unread :][:room])
                room -= len(spans[job].tokens)
        return spans

    def _read(self, job: _Job, rows: int, output: Output) -> Update | None:
        """Commit a piece of prompt. The last piece yields the reply's first token."""
        self._commit(job, range(rows), output)
        job.unread -= rows
        return None if job.unread else self._report(job, self._walk(job, Draft(), output)[1])

    def _verify(self, job: _Job, draft: Draft, output: Output) -> Update:
        path, update = self._walk(job, draft, output)
        if draft.chances:
            self._watch.record(update.accepted)
        self._commit(job, path, output)
        return self._report(job, update)

    def _walk(self, job: _Job, draft: Draft, output: Output) -> tuple[list[int], Update]:
        """Choose tokens one by one, as plain decoding does, for as long as the draft has guessed them."""
        logits = output.logits.float().cpu().numpy()
        path, node, start = [], -1, len(job.tokens)
        while True:
            path.append(node + 1)
            token = next_token(job.sampler, logits[node + 1], len(job.tokens), draft, node)
            finish_reason, child = self._append(job, token), draft.child(node, token)
            if finish_reason or child is None:
                accepted = len(path) - (child is None)
                return path, Update(job.id, job.tokens[start:], accepted, finish_reason)
            node = child

    def _append(self, job: _Job, token: int) -> FinishReason | None:
        job.tokens.append(token)
        job.sampler.count(token)
        if token in self._end_tokens or (job.stops_at and job.stops_at(token)):
            return "stop"
        return "length" if len(job.tokens) == job.limit else None

    def _commit(self, job: _Job, rows: Sequence[int], output: Output) -> None:
        self._target.commit(job.slot, rows)
        if self._proposer and output.features is not None:
            gapless = rows[-1] == len(rows) - 1
            self._proposer.observe(job, output.features[: len(rows)] if gapless else output.features[list(rows)])

    def _report(self, job: _Job, update: Update) -> Update:
        if update.finish_reason:
            self.cancel(job.id)
        return update


def _tree_span(job: _Job, draft: Draft) -> Span:
    """The newest token, which the target has not seen yet, and the draft below it."""
    return Span(job.slot, [job.tokens[-1], *draft.tokens], [-1, *(parent + 1 for parent in draft.parents)])
