"""Which requests run in the next forward pass."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from dflash2.core import Constraint, Request
from dflash2.errors import first_line, notices
from dflash2.kv_cache.prefix_cache import PrefixCache

_PASSES_BEFORE_REGROWTH = 4096  # a batch size that was halved doubles again after this many passes


@dataclass(eq=False, kw_only=True)
class Job(Request):
    """A request with the engine's own state."""

    id: int
    prompt_length: int
    uncomputed: int  # tokens that still need prefill
    stops_at: Callable[[int], bool] | None
    on_error: Callable[[Exception], object]
    constraint: Constraint | None
    cached: int = 0  # prompt tokens that came from the prefix cache
    isolated: bool = False  # it was in a pass that failed, so it runs alone until it has decoded once

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length


class Batch(NamedTuple):
    decodes: list[Job]
    prefills: dict[Job, int]  # each with the tokens of its chunk

    @property
    def jobs(self) -> list[Job]:
        return [*self.decodes, *self.prefills]


class Scheduler:
    """Continuous batching with chunked prefill. Requests are admitted in order of arrival, as the KV budget allows."""

    def __init__(
        self, cache: PrefixCache, max_requests: int, prefill_chunk: int, fail: Callable[[Job, Exception], None]
    ) -> None:
        """`fail` is told of a request that has been dropped because of an error."""
        self.jobs: dict[int, Job] = {}  # waiting and running, by id, oldest first
        self._cache = cache
        self._max_requests = max_requests
        self._prefill_chunk = prefill_chunk
        self._fail = fail
        self._batch_size = max_requests  # smaller after a batch has failed
        self._size_before_failure = max_requests
        self._passes_since_resize = 0

    @property
    def running(self) -> list[Job]:
        return [job for job in self.jobs.values() if job.slot >= 0]

    def add(self, job: Job) -> None:
        self.jobs[job.id] = job

    def schedule(self) -> Batch:
        """Every admitted request that is decoding, and one chunk of prefill, which the shortest prompts get first."""
        self._regrow()
        admitted = self._admit()
        prefills = {}
        remaining = self._prefill_chunk
        for job in sorted(admitted, key=lambda job: job.uncomputed):
            if job.uncomputed and remaining:
                prefills[job] = min(job.uncomputed, remaining)
                remaining -= prefills[job]
        return Batch([job for job in admitted if not job.uncomputed], prefills)

    def finish(self, job: Job) -> None:
        """Remove a request, and leave its KV cache to the prefix cache. Its last token has not been computed."""
        if self.jobs.pop(job.id, None):
            self._cache.release(job, len(job.tokens) - (job.uncomputed or 1))

    def drop(self, job: Job) -> None:
        """Remove a request whose KV cache cannot be trusted."""
        if self.jobs.pop(job.id, None):
            self._cache.release(job, 0)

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
            self._cache.release(job, 0)
            job.uncomputed = len(job.tokens)
            job.isolated |= job in jobs

    def _admit(self) -> list[Job]:
        isolated = next((job for job in self.jobs.values() if job.isolated), None)
        if isolated and self._cache.can_admit(isolated):
            candidates = [isolated]
        else:
            candidates = list(itertools.islice(self.jobs.values(), self._batch_size))
        admitted = []
        for job in candidates:
            if not self._cache.can_admit(job):
                break
            try:
                self._allocate(job)
            except Exception as error:
                self.drop(job)
                self._fail(job, error)
            else:
                admitted.append(job)
        return admitted

    def _allocate(self, job: Job) -> None:
        if job.slot < 0:
            cached = self._cache.allocate(job)
            job.uncomputed -= cached
            if not job.generated:
                job.cached = cached

    def _regrow(self) -> None:
        self._passes_since_resize += 1
        if self._passes_since_resize >= _PASSES_BEFORE_REGROWTH:
            self._batch_size = min(2 * self._batch_size, self._max_requests)
            self._passes_since_resize = 0
