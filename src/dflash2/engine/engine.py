"""The one decode loop. Plain decoding is an empty draft, and a lone request is a batch of one."""

import itertools
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from dflash2.backends.segments import KV_BLOCK_SIZE, Segment, TargetOutput
from dflash2.backends.transfer import upload
from dflash2.config.options import SamplingParams
from dflash2.engine.acceptance_monitor import AcceptanceMonitor
from dflash2.engine.contracts import MAX_DRAFT_NODES, Constraint, Draft, Observer, Proposer, Target
from dflash2.engine.kv_cache.manager import KVCacheManager
from dflash2.engine.kv_cache.prefix import BlockHashes
from dflash2.engine.kv_cache.prefix_cache import KVLimits
from dflash2.engine.sampler import Logprobs, Sampler, check_tokens
from dflash2.engine.scheduler import Batch, Job, Scheduler, affordable_rows
from dflash2.engine.verify import Verified, sample_on_device, score_prompt, verify
from dflash2.errors import ContextLengthError, DFlash2Error
from dflash2.replies import FinishReason
from dflash2.util.system import explained


@dataclass(frozen=True)
class Update:
    """The tokens that one step gave a request. The first `accepted` of them were draft tokens."""

    request_id: int
    tokens: list[int]
    accepted: int
    finish_reason: FinishReason | None
    drafted: int = 0  # the draft tokens that the pass verified
    cached: int = 0  # the prompt tokens that came from the prefix cache
    logprobs: Sequence[Logprobs] = ()  # for each token, if asked for
    prompt_logprobs: Sequence[Logprobs] = ()  # in the first update, if asked for: from the prompt's second token on
    earlier_prompt_tokens: int = 0  # of those, the ones that repeat the whole of an earlier prompt

    @property
    def reported_cached(self) -> int:
        """Whole blocks, or a whole earlier prompt. An exact count would leak a cached prompt's text, token by token."""
        return max(self.cached - self.cached % KV_BLOCK_SIZE, min(self.cached, self.earlier_prompt_tokens))


def _raise(error: Exception) -> NoReturn:
    raise error


class Engine:
    """Synchronous: nothing happens between calls to `step`.

    Up to `max_requests` run together, as far as the KV `limits` allow, and the rest wait. A pass holds every
    running request's draft, and up to `prefill_rows` tokens of prompts. The proposer is the first of the observers.
    """

    def __init__(
        self,
        target: Target,
        proposer: Proposer | None,
        end_tokens: Collection[int] = (),
        *,
        max_requests: int = 16,
        prefill_rows: int | None = None,
        limits: KVLimits | None = None,
        observers: Sequence[Observer] = (),
    ) -> None:
        self._target = target
        self._proposer = proposer
        self._end_tokens = end_tokens
        self._observers = [proposer, *observers] if proposer else observers
        self._cache = KVCacheManager(target, proposer, self._observers, limits or KVLimits(), end_tokens)
        self._pass_rows = (limits and limits.pass_rows) or affordable_rows(target, max_requests)
        prefill_rows = prefill_rows or target.capabilities.prefill_chunk
        self._scheduler = Scheduler(self._cache, max_requests, prefill_rows, self._pass_rows, self._report_failure)
        self._monitor = AcceptanceMonitor()
        self._ids = itertools.count()
        # About the latest pass:
        self.drafting_seconds = self.target_seconds = 0.0
        self._taps: dict[Observer, tuple[int, ...]] = {}  # of the observers that asked for hidden states
        self._tapped: tuple[int, ...] = ()  # all those layers, in the order of the target's output
        # Cancellations and error callbacks wait until no step is under way.
        self._stepping = False
        self._cancelled: list[int] = []
        self._failures: list[tuple[Job, Exception]] = []

    def __contains__(self, request_id: int) -> bool:
        """Whether the request is waiting or running."""
        return request_id in self._scheduler.jobs

    @property
    def running(self) -> int:
        return len(self._cache.prefix_cache.running)

    @property
    def context_length(self) -> int:
        """The most tokens in one request, prompt and reply together."""
        return self._cache.context_length

    @property
    def speculates(self) -> bool:
        return self._proposer is not None

    @property
    def preemptions(self) -> int:
        return self._scheduler.preemptions

    @property
    def used_blocks(self) -> int:
        """By running requests and by the prefix cache."""
        return len(self._cache.pool.ref_counts)

    @property
    def kv_cache_usage(self) -> float:
        return self.used_blocks / self._cache.pool.capacity

    def computed(self, request_id: int) -> int:
        """How many of a request's tokens are in the KV cache."""
        job = self._scheduler.jobs.get(request_id)
        return job.computed if job else 0

    def check(self, prompt: Sequence[int], params: SamplingParams) -> None:
        """Refuse what `submit` would. Any thread may call this."""
        if not prompt:
            raise DFlash2Error("The prompt is empty. Give at least one token.")
        if len(prompt) >= self.context_length:
            raise ContextLengthError(
                f"The prompt has {len(prompt):,} tokens, and the context holds {self.context_length:,} with the reply. "
                f"Shorten the prompt{', or raise --context' * (self.context_length < self._target.context_length)}."
            )
        check_tokens(prompt, self._target.vocab_size, "The prompt")
        check_tokens(params.logit_bias or (), self._target.vocab_size, "logit_bias")
        check_tokens(params.stop_token_ids, self._target.vocab_size, "stop_token_ids")

    def submit(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        stops_at: Callable[[int], bool] | None = None,
        on_error: Callable[[Exception], object] = _raise,
        *,
        constraint: Constraint | None = None,
        speculate: bool = True,
        cache_salt: str = "",
        benchmark: bool = False,
    ) -> int:
        """Queue a request, and return its id.

        Args:
            stops_at: Called with each generated token but a final end token. It says whether the reply stops there.
            on_error: Called with an error that ended this request alone. By default, `step` raises it.
            speculate, cache_salt, benchmark: As in `Request`.
        """
        self.check(prompt, params)
        tokens = list(prompt)
        job = Job(
            tokens,
            limit=min(len(prompt) + (params.max_tokens or self.context_length), self.context_length),
            sampler=Sampler(params, prompt, self._target.vocab_size),
            speculate=speculate,
            cache_salt=cache_salt,
            benchmark=benchmark,
            id=next(self._ids),
            prompt_length=len(prompt),
            hashes=BlockHashes(tokens, cache_salt, self._cache.token_shift),
            prefill_end=len(prompt),
            # The last token must be computed for its logits, and every token for prompt logprobs.
            max_hit=len(prompt) - 1 if params.prompt_logprobs is None else 0,
            cached=len(prompt),
            stops_at=stops_at,
            on_error=on_error,
            constraint=constraint,
        )
        self._scheduler.add(job)
        return job.id

    def cancel(self, request_id: int) -> None:
        """Remove a request and free its blocks. A request that has ended is ignored.

        The garbage collector may call this in the middle of a step. It then takes effect after the step.
        """
        self._cancelled.append(request_id)
        if not self._stepping:
            self._run_deferred()

    @torch.inference_mode()
    def step(self) -> list[Update]:
        """Run one pass of the target. If it is interrupted, the running requests are dropped, never left half done."""
        self._stepping = True
        try:
            with torch.accelerator.device_index(self._target.device.index):  # each thread has its own current device
                return self._run(self._scheduler.schedule())
        except BaseException:
            for job in self._scheduler.running:
                self._scheduler.drop(job)
            raise
        finally:
            self._run_deferred()

    def _run(self, batch: Batch) -> list[Update]:
        if not batch.decodes and not batch.prefills:
            return []
        try:
            started = time.perf_counter()
            drafts = self._propose(batch)
            self.drafting_seconds = time.perf_counter() - started
            outputs, sampled = self._forward(drafts, batch.prefills)
        except Exception as error:
            self._scheduler.recover(batch, error)
            return []
        updates = []
        for job, output in outputs.items():
            try:
                if job in drafts:
                    updates.append(self._finish_decode(job, drafts[job], output, sampled.get(job)))
                elif first_token := self._finish_prefill(job, batch.prefills[job], output, sampled.get(job)):
                    updates.append(first_token)
            except Exception as error:
                self._scheduler.drop(job)
                self._report_failure(job, error)
        return updates

    def _propose(self, batch: Batch) -> dict[Job, Draft]:
        jobs = batch.decodes
        drafts = dict.fromkeys(jobs, Draft())
        if self._proposer:
            drafting = [job for job in jobs if job.speculate]
            proposed = self._proposer.propose(drafting)
            room = self._pass_rows - sum(batch.prefills.values()) - len(jobs)
            fits = sum(len(draft.tokens) for draft in proposed) <= room
            nodes = MAX_DRAFT_NODES if fits else min(MAX_DRAFT_NODES, room // len(drafting))
            for job, draft in zip(drafting, proposed, strict=True):
                # A pass yields one token more than it accepts, so deeper nodes would lie past the limit.
                drafts[job] = draft.pruned(job.limit - len(job.tokens) - 1, nodes, branches=self._target.supports_trees)
        return drafts

    def _forward(
        self, drafts: dict[Job, Draft], prefills: dict[Job, int]
    ) -> tuple[dict[Job, TargetOutput], dict[Job, list[int]]]:
        """Each request's output, and on a GPU the tokens that were sampled there."""
        segments = [_tree_segment(job, draft) for job, draft in drafts.items()]
        segments += [_prefill_segment(job, rows) for job, rows in prefills.items()]
        speculating = [job.speculate for job in (*drafts, *prefills)]
        self._taps = {each: taps for each in self._observers if any(speculating) and (taps := each.taps)}
        self._tapped = _union(list(self._taps.values()))
        started = time.perf_counter()
        outputs = dict(zip((*drafts, *prefills), self._target.forward(segments, self._tapped), strict=True))
        sampled = {}
        if self._target.capabilities.asynchronous:
            trees = {job: (draft, outputs[job].logits) for job, draft in drafts.items()}
            ending = [job for job, rows in prefills.items() if rows == job.uncomputed and not job.generated]
            sampled = sample_on_device(
                self._target.ops, trees | {job: (Draft(), outputs[job].logits[-1:]) for job in ending}
            )
        if self._target.device.type != "cpu" and not (sampled or prefills):
            torch.accelerator.synchronize(self._target.device)
        self.target_seconds = time.perf_counter() - started
        if self._proposer and all(speculating) and not prefills:
            self._proposer.timed(self.target_seconds)
        return outputs, sampled

    def _finish_prefill(self, job: Job, rows: int, output: TargetOutput, sampled: list[int] | None) -> Update | None:
        """Commit a chunk of the prompt. The last chunk yields the reply's first token."""
        if job.scores_prompt:
            score_prompt(job, output.logits)
        self._commit(job, range(rows), output)
        self._cache.publish(job)
        if job.uncomputed or job.generated:
            return None
        result = verify(job, Draft(), output.logits[-1:], self._end_tokens, sampled)
        if result.finish_reason:
            self._scheduler.finish(job)
        return _update(job, result, drafted=0, prompt_logprobs=job.prompt_logprobs)

    def _finish_decode(self, job: Job, draft: Draft, output: TargetOutput, sampled: list[int] | None) -> Update:
        """Verify the draft, and commit the accepted path."""
        result = verify(job, draft, output.logits, self._end_tokens, sampled)
        self._commit(job, result.rows, output)
        job.isolated = False
        if self._proposer and draft.tokens and output.logits.is_cpu and not self._target.capabilities.asynchronous:
            self._proposer.verified(job, draft, result.rows, output.logits)
        if draft.top_path:
            self._monitor.record(draft.top_path, result.tokens)
        if result.finish_reason:
            self._scheduler.finish(job)
        return _update(job, result, drafted=len(draft.tokens))

    def _commit(self, job: Job, rows: Sequence[int], output: TargetOutput) -> None:
        self._target.commit(job.slot, rows)
        job.computed += len(rows)
        if job.speculate and output.features is not None:
            features = output.features
            if len(rows) < features.shape[0]:
                contiguous = rows[-1] == len(rows) - 1
                features = features[: len(rows)] if contiguous else features[upload(rows, features.device)]
            for observer, taps in self._taps.items():
                observer.observe(job, _columns(features, self._tapped, taps))

    def _report_failure(self, job: Job, error: Exception) -> None:
        self._failures.append((job, explained(error)))

    def _run_deferred(self) -> None:
        self._stepping = True
        try:
            while self._cancelled:
                if job := self._scheduler.jobs.get(self._cancelled.pop()):
                    self._scheduler.finish(job)
        finally:
            self._stepping = False
        while self._failures:
            job, error = self._failures.pop(0)
            job.on_error(error)


def _union(taps: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """The longest comes first, so that the others are usually its start and need no copy."""
    longest = max(taps, key=len, default=())
    return (*longest, *dict.fromkeys(tap for each in taps for tap in each if tap not in longest))


def _columns(features: Tensor, tapped: tuple[int, ...], wanted: tuple[int, ...]) -> Tensor:
    """From the hidden states of the `tapped` layers, those of the `wanted` ones."""
    if wanted == tapped:
        return features
    if wanted == tapped[: len(wanted)]:
        return features[:, : features.shape[1] // len(tapped) * len(wanted)]
    layers = features.chunk(len(tapped), 1)
    return torch.cat([layers[tapped.index(tap)] for tap in wanted], 1)


def _update(job: Job, result: Verified, *, drafted: int, prompt_logprobs: Sequence[Logprobs] = ()) -> Update:
    outcome = result.tokens, result.accepted, result.finish_reason
    return Update(job.id, *outcome, drafted, job.cached, result.logprobs, prompt_logprobs, job.earlier_prompt_tokens)


def _prefill_segment(job: Job, rows: int) -> Segment:
    """Prompt logprobs need logits for every row, which the target gives if the chunk is passed as a chain of drafts."""
    parents = range(-1, rows - 1) if job.scores_prompt else None
    return Segment.of(job.slot, job.tokens[job.computed : job.computed + rows], parents)


def _tree_segment(job: Job, draft: Draft) -> Segment:
    """The newest token, which is not in the KV cache yet, as the root, and the draft below it."""
    return Segment.of(job.slot, [job.tokens[-1], *draft.tokens], [-1, *(parent + 1 for parent in draft.parents)])
