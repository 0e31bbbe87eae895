"""The engine's thread. Other threads hand it generations, and are called back with their outputs."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue

from dflash2.runner.generation import Generation, Progress
from dflash2.runner.runner import Runner
from dflash2.server.metrics import Metrics

# Waking another thread takes a core from the kernels, so the outputs of quick steps are delivered several at a time.
_DELIVERY_SECONDS = 0.04
_IDLE_SECONDS = 1.0  # an agent's next request often comes sooner

Deliver = Callable[[Progress | Exception], object]
IdleWork = Callable[[Callable[[], bool]], None]  # it returns as soon as its argument says that a task waits


@dataclass
class _Subscriber:
    deliver: Deliver
    delivered_at: float | None = None


class Worker:
    def __init__(self, runner: Runner, metrics: Metrics, idle_work: IdleWork | None = None) -> None:
        self._idle_work = idle_work
        self._runner = runner
        self._metrics = metrics
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._subscribers: dict[Generation, _Subscriber] = {}
        # These are read when /metrics is, on the HTTP thread, so that they cost a step nothing.
        metrics.running.set_function(lambda: runner.engine.running)
        metrics.waiting.set_function(lambda: max(0, len(self._subscribers) - runner.engine.running))
        metrics.kv_cache_usage.set_function(lambda: runner.engine.kv_cache_usage)

    def submit(self, generation: Generation, deliver: Deliver) -> None:
        """`deliver` is called on the engine's thread."""
        self._inbox.put(partial(self._submit, generation, deliver))

    def cancel(self, generation: Generation) -> None:
        """Stop the generation, unless it has ended."""
        self._inbox.put(partial(self._cancel, generation))

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        """Call this on the thread that loaded the model: every thread that computes gets an OpenMP team."""
        while True:
            if self._subscribers and self._inbox.empty():
                preemptions = self._runner.engine.preemptions
                for generation in self._runner.step():
                    self._publish(generation)
                self._metrics.preemptions.inc(self._runner.engine.preemptions - preemptions)
            elif task := self._next_task():
                task()
            else:
                return

    def _next_task(self) -> Callable[[], None] | None:
        while self._idle_work:
            try:
                return self._inbox.get(timeout=_IDLE_SECONDS)
            except Empty:
                self._idle_work(lambda: not self._inbox.empty())
        return self._inbox.get()

    def _submit(self, generation: Generation, deliver: Deliver) -> None:
        self._subscribers[generation] = _Subscriber(deliver)
        try:
            self._runner.submit(generation)
        except Exception as error:
            generation.fail(error)
            self._publish(generation)

    def _cancel(self, generation: Generation) -> None:
        if self._subscribers.pop(generation, None):
            self._runner.cancel(generation)
            self._metrics.replies.labels("abandoned").inc()

    def _publish(self, generation: Generation) -> None:
        subscriber = self._subscribers.pop(generation) if generation.finished else self._subscribers[generation]
        if generation.error:
            self._metrics.replies.labels("error").inc()
            subscriber.deliver(generation.error)
            return
        now = time.perf_counter()
        if generation.reply or subscriber.delivered_at is None or now - subscriber.delivered_at >= _DELIVERY_SECONDS:
            progress = generation.take_progress()
            for output in progress.outputs:
                self._metrics.record_pass(output.update, prefill=subscriber.delivered_at is None)
            if generation.reply:
                self._metrics.record_reply(generation.reply.finish_reason, generation.reply.stats)
            subscriber.deliver(progress)
            subscriber.delivered_at = now
