"""One step loop for everything: plain decoding is an empty draft, and a lone request is a batch of one."""

import itertools
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NoReturn

import numpy as np
import torch

from dflash2.config.options import SamplingParams
from dflash2.core import Constraint, Draft, Proposer, Request, Segment, Target, TargetOutput
from dflash2.engine.health import AcceptanceWatch
from dflash2.engine.verify import next_token
from dflash2.errors import ContextLengthError, DFlash2Error
from dflash2.kv_cache.prefix_cache import KVBudget, PrefixCache
from dflash2.sampling import Floats, Logprobs, Sampler, check_tokens

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Update:
    """The tokens that one step gave a request. The first `accepted` of them had been guessed."""

    request_id: int
    tokens: list[int]
    accepted: int
    finish_reason: FinishReason | None
    drafted: int = 0  # the guesses that the pass checked
    cached: int = 0  # the prompt's tokens that an earlier request had read
    logprobs: Sequence[Logprobs] = ()  # for each token, if asked for


@dataclass(eq=False, kw_only=True)
class _Job(Request):
    id: int
    stops_at: Callable[[int], bool] | None
    on_error: Callable[[Exception], object]
    constraint: Constraint | None
    logprobs: int | None
    unread: int  # prompt tokens that the target has yet to see
    cached: int = 0
    suspect: bool = False  # it shared a pass that failed


def _raise(error: Exception) -> NoReturn:
    raise error


class Engine:
    """Synchronous: nothing happens between calls to `step`.

    Up to `max_requests` run together, as far as there is `room`, and the rest wait. A pass holds every
    running request's draft, and up to `prefill_rows` tokens of prompts.
    """

    def __init__(
        self,
        target: Target,
        proposer: Proposer | None,
        end_tokens: Collection[int] = (),
        *,
        max_requests: int = 16,
        prefill_rows: int | None = None,
        budget: KVBudget | None = None,
    ) -> None:
        self._target, self._proposer, self._end_tokens = target, proposer, end_tokens
        self._max_requests = max_requests
        self._prefill_rows = prefill_rows or target.capabilities.prefill_chunk
        self._slots = PrefixCache(target, proposer, budget or KVBudget())
        self._jobs: dict[int, _Job] = {}
        self._ids = itertools.count()
        self._watch = AcceptanceWatch()
        self._failures: list[tuple[_Job, Exception]] = []
        self._cancelled: list[int] = []
        self._busy = False

    def __contains__(self, request_id: int) -> bool:
        """Whether the request is waiting or running."""
        return request_id in self._jobs

    @property
    def running(self) -> int:
        return sum(job.slot >= 0 for job in self._jobs.values())

    def check(self, prompt: Sequence[int], params: SamplingParams) -> None:
        """Refuse what `submit` would. Any thread may call this."""
        if not prompt:
            raise DFlash2Error("The prompt is empty. Give at least one token.")
        if len(prompt) >= (context := self._slots.context):
            raise ContextLengthError(
                f"The prompt has {len(prompt):,} tokens, and the model's context holds {context:,} "
                "with the reply. Shorten the prompt."
            )
        check_tokens(prompt, self._target.vocab_size, "The prompt")
        check_tokens(params.logit_bias or (), self._target.vocab_size, "logit_bias")

    def submit(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        stops_at: Callable[[int], bool] | None = None,
        on_error: Callable[[Exception], object] = _raise,
        *,
        constraint: Constraint | None = None,
        logprobs: int | None = None,
        speculate: bool = True,
    ) -> int:
        """Queue a request.

        Args:
            stops_at: Hears each reply token but an end token, and says if the reply stops there.
            on_error: Hears the error that ended this request alone. By default, `step` raises it.
            logprobs: Report each token's log probability, and that of this many of the likeliest.
        """
        self.check(prompt, params)
        job = _Job(
            list(prompt),
            limit=min(len(prompt) + params.max_tokens, self._slots.context),
            sampler=Sampler(params, prompt, self._target.vocab_size),
            speculate=speculate,
            id=next(self._ids),
            stops_at=stops_at,
            on_error=on_error,
            constraint=constraint,
            logprobs=logprobs,
            unread=len(prompt),
        )
        self._jobs[job.id] = job
        return job.id

    def cancel(self, request_id: int) -> None:
        """Drop a request and free its slot. A request that has ended is ignored.

        The garbage collector may call this in the middle of a step. It then takes effect after the step.
        """
        self._cancelled.append(request_id)
        if not self._busy:
            self._settle()

    @torch.inference_mode()
    def step(self) -> list[Update]:
        """Run one pass of the target. If it is interrupted, the requests in it are dropped, never left half done."""
        self._busy = True
        try:
            return self._step(self._admit())
        except BaseException:
            for job in [job for job in self._jobs.values() if job.slot >= 0]:
                self._end(job, reusable=False)
            raise
        finally:
            self._settle()

    def _step(self, running: list[_Job]) -> list[Update]:
        try:
            drafts = self._propose([job for job in running if not job.unread])
            segments = {job: _tree_segment(job, draft) for job, draft in drafts.items()} | self._prefill_segments(
                running
            )
            taps = self._proposer.taps if self._proposer and any(job.speculate for job in segments) else ()
            started = time.perf_counter()
            outputs = self._target.forward(list(segments.values()), taps) if segments else []
            if self._proposer and all(job.speculate and job in drafts for job in segments):
                if self._target.device.type != "cpu":
                    torch.accelerator.synchronize()
                self._proposer.timed(time.perf_counter() - started)
        except Exception as error:
            self._recover(running, error)
            return []
        updates = []
        for (job, segment), output in zip(segments.items(), outputs, strict=True):
            with self._isolating(job):
                updates.append(
                    self._verify(job, drafts[job], output)
                    if job in drafts
                    else self._read(job, len(segment.tokens), output)
                )
        return [update for update in updates if update]

    def _admit(self) -> list[_Job]:
        """The requests that run now, in order of arrival. Suspects go first, and alone."""
        suspect = next((job for job in self._jobs.values() if job.suspect), None)
        alone = [suspect] if suspect and self._slots.has_room(suspect) else []
        running = []
        for job in alone or list(itertools.islice(self._jobs.values(), self._max_requests)):
            if not self._slots.has_room(job):
                break
            with self._isolating(job):
                if job.slot < 0:
                    job.unread -= (cached := self._slots.take(job))
                    job.cached = job.cached if job.suspect else cached
                running.append(job)
        return running

    def _propose(self, jobs: list[_Job]) -> dict[_Job, Draft]:
        drafts = dict.fromkeys(jobs, Draft())
        if self._proposer:
            drafting = [job for job in jobs if job.speculate]
            for job, draft in zip(drafting, self._proposer.propose(drafting), strict=True):
                # A pass yields one token more than it accepts, so deeper nodes would lie past the limit.
                drafts[job] = draft.pruned(job.limit - len(job.tokens) - 1, branches=self._target.supports_trees)
        return drafts

    def _prefill_segments(self, running: list[_Job]) -> dict[_Job, Segment]:
        segments, room = {}, self._prefill_rows
        for job in sorted(running, key=lambda job: job.unread):  # a short prompt need not wait for a long one
            if job.unread and room:
                segments[job] = Segment.of(job.slot, job.tokens[-job.unread :][:room])
                room -= len(segments[job].tokens)
        return segments

    def _read(self, job: _Job, rows: int, output: TargetOutput) -> Update | None:
        """Commit a piece of prompt. The last piece yields the reply's first token."""
        self._commit(job, range(rows), output)
        job.unread -= rows
        return None if job.unread else self._report(job, self._walk(job, Draft(), output)[1])

    def _verify(self, job: _Job, draft: Draft, output: TargetOutput) -> Update:
        path, update = self._walk(job, draft, output)
        job.suspect = False
        if draft.top_path:
            self._watch.record(draft.top_path, update.tokens)
        self._commit(job, path, output)
        return self._report(job, update)

    def _walk(self, job: _Job, draft: Draft, output: TargetOutput) -> tuple[list[int], Update]:
        """Choose tokens one by one, as plain decoding does, for as long as the draft has guessed them."""
        logits = output.logits.float().cpu().numpy()
        path, logprobs, node, start = [], [], -1, len(job.tokens)
        while True:
            path.append(node + 1)
            token = next_token(job.sampler, _allowed(job, logits[node + 1]), len(job.tokens), draft, node)
            if job.logprobs is not None:
                logprobs.append(Logprobs.of(logits[node + 1], token, job.logprobs))
            finish_reason, child = self._append(job, token), draft.child(node, token)
            if finish_reason or child is None:
                tokens, accepted = job.tokens[start:], len(path) - (child is None)
                return path, Update(job.id, tokens, accepted, finish_reason, len(draft.tokens), job.cached, logprobs)
            node = child

    def _append(self, job: _Job, token: int) -> FinishReason | None:
        job.tokens.append(token)
        job.sampler.count(token)
        if token in self._end_tokens or (job.stops_at and job.stops_at(token)):
            return "stop"
        if job.constraint:
            job.constraint.advance(token)
        return "length" if len(job.tokens) == job.limit else None

    def _commit(self, job: _Job, rows: Sequence[int], output: TargetOutput) -> None:
        self._target.commit(job.slot, rows)
        if self._proposer and job.speculate and output.features is not None:
            features = output.features
            if len(rows) < features.shape[0]:
                features = features[: len(rows)] if rows[-1] == len(rows) - 1 else features[list(rows)]
            self._proposer.observe(job, features)

    def _report(self, job: _Job, update: Update) -> Update:
        if update.finish_reason:
            self._end(job, reusable=True)
        return update

    def _end(self, job: _Job, *, reusable: bool) -> None:
        if self._jobs.pop(job.id, None):
            self._slots.release(job, len(job.tokens) - (job.unread or 1) if reusable else 0)

    def _fail(self, job: _Job, error: Exception) -> None:
        self._end(job, reusable=False)
        self._failures.append((job, error))

    @contextmanager
    def _isolating(self, job: _Job) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(job, error)

    def _recover(self, running: list[_Job], error: Exception) -> None:
        """Nobody knows whose fault a shared pass is, so each request reads its text again and tries one alone."""
        if len(running) == 1:
            self._fail(running[0], error)
            return
        for job in running:
            self._slots.release(job, 0)
            job.unread, job.suspect = len(job.tokens), True

    def _settle(self) -> None:
        """Do what had to wait until no pass was under way."""
        self._busy = True
        try:
            while self._cancelled:
                if job := self._jobs.get(self._cancelled.pop()):
                    self._end(job, reusable=True)
        finally:
            self._busy = False
        failures, self._failures = self._failures, []
        for job, error in failures:
            job.on_error(error)


def _allowed(job: _Job, logits: Floats) -> Floats:
    allowed = job.constraint.allowed() if job.constraint else None
    return logits if allowed is None else np.where(allowed, logits, np.float32(-np.inf))


def _tree_segment(job: _Job, draft: Draft) -> Segment:
    """The newest token, which the target has not seen yet, and the draft below it."""
    return Segment.of(job.slot, [job.tokens[-1], *draft.tokens], [-1, *(parent + 1 for parent in draft.parents)])
