"""Which requests run in the next forward pass."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from dflash2.engine.contracts import Constraint, Target
from dflash2.engine.kv_cache.manager import CachedRequest, KVCacheManager
from dflash2.engine.sampler import Logprobs
from dflash2.errors import first_line, notices
from dflash2.util.system import memory_limit

ROWS_PER_REQUEST = 4  # in a decode step of a full batch
_FEWEST_PASS_ROWS = 64
_PASS_SHARE = 1 / 8  # of a card's free memory
_PASSES_BEFORE_REGROWTH = 4096  # a batch size that was halved doubles again after this many passes
# After this many passes with prefill, one pass only decodes. Strategy `auto` can time only such a pass, and it is
# much shorter than the others.
_PREFILL_PASSES_IN_A_ROW = 3
_SCORED_CHUNK = 48  # the rows of a prefill chunk that needs logits for all of them


def pass_sizes(prefill_chunk: int, max_requests: int) -> list[int]:
    """Limits on the tokens in a pass, from the usual one down to the least that serves a full batch."""
    least = max(_FEWEST_PASS_ROWS, ROWS_PER_REQUEST * max_requests)
    return [*(least + prefill_chunk // part for part in (1, 2, 4, 8)), least]


def affordable_rows(target: Target, max_requests: int) -> int:
    """The most tokens in a pass. A hybrid's journal takes megabytes for each, which a nearly full card cannot spare."""
    if target.device.type == "cuda":
        budget = _PASS_SHARE * memory_limit(target.device)
        usual, *smaller = pass_sizes(target.capabilities.prefill_chunk, max_requests)
        if target.pass_bytes(usual, 0) > budget:
            return next((rows for rows in smaller if target.pass_bytes(rows, 0) <= budget), smaller[-1])
    return sys.maxsize


@dataclass(eq=False, kw_only=True)
class Job(CachedRequest):
    """A request with the engine's own state."""

    id: int
    stops_at: Callable[[int], bool] | None
    on_error: Callable[[Exception], object]
    constraint: Constraint | None
    cached: int  # prompt tokens that came from the prefix cache
    earlier_prompt_tokens: int = 0  # of those, the ones that repeat the whole of an earlier prompt
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    isolated: bool = False  # it was in a pass that failed, so it runs alone until it has decoded once

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def uncomputed(self) -> int:
        """The tokens that still need prefill."""
        return max(0, self.prefill_end - self.computed)

    @property
    def scores_prompt(self) -> bool:
        return self.sampler.params.prompt_logprobs is not None and not self.generated

    @property
    def next_chunk(self) -> int:
        """The most tokens that the request can prefill in one pass."""
        rows = self.chunk_end - self.computed
        return min(rows, _SCORED_CHUNK) if self.scores_prompt else rows


class Batch(NamedTuple):
    decodes: list[Job]
    prefills: dict[Job, int]  # each with the tokens of its chunk

    @property
    def jobs(self) -> list[Job]:
        return [*self.decodes, *self.prefills]


class Scheduler:
    """Continuous batching with chunked prefill.

    Requests are admitted in order of arrival, and take blocks as they grow. When the pool is full, the newest is
    preempted. So the oldest request always advances, and none waits without bound.
    """

    def __init__(
        self,
        cache: KVCacheManager,
        max_requests: int,
        prefill_chunk: int,
        pass_rows: int,
        fail: Callable[[Job, Exception], None],
    ) -> None:
        """`fail` is told of a request that has been dropped because of an error."""
        self.jobs: dict[int, Job] = {}  # waiting and running, by id, oldest first
        self.preemptions = 0
        self._cache = cache
        self._max_requests = max_requests
        self._prefill_chunk = prefill_chunk
        self._pass_rows = pass_rows
        self._fail = fail
        self._batch_size = max_requests  # smaller after a batch has failed
        self._size_before_failure = max_requests
        self._passes_since_resize = 0
        self._prefill_passes = 0  # in a row

    @property
    def running(self) -> list[Job]:
        return [job for job in self.jobs.values() if job.slot >= 0]

    def add(self, job: Job) -> None:
        self.jobs[job.id] = job

    def schedule(self) -> Batch:
        """Every running request that is decoding, and one chunk of prefill."""
        self._regrow()
        isolated = [job for job in self.jobs.values() if job.isolated][:1]
        jobs = (isolated and self._admit(isolated)) or self._admit(list(self.jobs.values()))
        decodes = [job for job in jobs if job.computed >= job.prefill_end]
        if len(decodes) == len(jobs) or (decodes and self._prefill_passes >= _PREFILL_PASSES_IN_A_ROW):
            self._prefill_passes = 0
            return Batch(decodes, {})
        self._prefill_passes += 1
        chunk = min(self._prefill_chunk, self._pass_rows - len(decodes))
        return Batch(decodes, self._share_chunk([job for job in jobs if job.uncomputed], chunk))

    def finish(self, job: Job) -> None:
        """Remove a request, and leave its KV cache to the prefix cache."""
        if self.jobs.pop(job.id, None):
            self._cache.release(job, keep=True)

    def drop(self, job: Job) -> None:
        """Remove a request whose KV cache cannot be trusted."""
        if self.jobs.pop(job.id, None):
            self._cache.release(job, keep=False)

    def recover(self, batch: Batch, error: Exception) -> None:
        """Go on after a pass has failed. The cause may be one request, or the size of the batch (out of memory).

        So the batch size is halved, and each request recomputes its KV cache and tries one pass alone.
        If one of them fails alone, it was the cause, and the batch size is restored.
        """
        jobs = batch.jobs
        if len(jobs) == 1:
            if jobs[0].isolated:
                self._batch_size = self._size_before_failure
            self.drop(jobs[0])
            self._fail(jobs[0], error)
            return
        self._size_before_failure = self._batch_size
        self._batch_size = len(jobs) // 2
        self._passes_since_resize = 0
        notices.warning(
            "A pass over %d requests failed (%s: %s). Each is recomputed, and the batch shrinks to %d.",
            len(jobs),
            type(error).__name__,
            first_line(error),
            self._batch_size,
        )
        for job in self.running:
            self._requeue(job, keep=False)
            job.isolated |= job in jobs

    def _admit(self, jobs: list[Job]) -> list[Job]:
        """The jobs that have the blocks for a pass. Nothing starts before an older request that waits for blocks."""
        admitted = []
        places = self._batch_size
        pool_is_full = False
        for job in jobs:
            if not places:
                break
            try:
                if job.slot >= 0:
                    pool_is_full |= not self._grow(job)
                elif not pool_is_full:
                    hit = self._cache.lookup(job)
                    if not job.isolated and self._cache.waits_for_shared_prefill(job, hit):
                        places -= 1
                    elif self._cache.can_allocate(job, hit):
                        self._cache.allocate(job, hit)
                        # Report the smallest cache hit: after preemption a request hits its own blocks.
                        if not job.generated and job.computed < job.cached:
                            job.cached, job.earlier_prompt_tokens = job.computed, hit.earlier_prompt_tokens
                    else:
                        pool_is_full = True
            except Exception as error:
                self.drop(job)
                self._fail(job, error)
            if job.slot >= 0:
                admitted.append(job)
                places -= 1
        return admitted

    def _grow(self, job: Job) -> bool:
        """Preempt the newest requests until the job has its blocks. False if the job itself was preempted."""
        while not self._cache.grow(job):
            newest = self.running[-1]
            self._requeue(newest, keep=True)
            self.preemptions += 1
            if newest is job:
                return False
        return True

    def _requeue(self, job: Job, *, keep: bool) -> None:
        """A reply's newest token is left to a decode step, as it would have been, so that its draws stay the same."""
        job.prefill_end = len(job.tokens) - (job.generated > 0)
        job.max_hit = len(job.prompt_logprobs) if job.scores_prompt else job.prefill_end - 1
        self._cache.release(job, keep=keep)

    def _share_chunk(self, jobs: list[Job], chunk: int) -> dict[Job, int]:
        """The oldest prompt gets half of the chunk, so that it cannot starve. The shortest prompts get the rest."""
        reserved = {jobs[0]: min(jobs[0].next_chunk, -(-chunk // 2))}
        remaining = chunk - reserved[jobs[0]]
        prefills = {}
        for job in sorted(jobs, key=lambda job: job.uncomputed):
            own = reserved.get(job, 0)
            if rows := min(job.next_chunk, own + remaining):
                prefills[job] = rows
                remaining -= rows - own
        return prefills

    def _regrow(self) -> None:
        self._passes_since_resize += 1
        if self._passes_since_resize >= _PASSES_BEFORE_REGROWTH:
            self._batch_size = min(2 * self._batch_size, self._max_requests)
            self._passes_since_resize = 0
