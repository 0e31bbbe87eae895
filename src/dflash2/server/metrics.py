"""What /metrics reports. docs/serving.md lists it."""

from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from dflash2.engine.engine import Update
from dflash2.replies import Stats

_LATENCY_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"dflash2_{name}", text, labels, registry=registry)

        self.errors = counter("errors", "Requests that were refused or failed", "status")
        self.replies = counter("replies", "Replies by how they ended", "finish")
        self.running = Gauge("dflash2_running", "Replies that hold KV blocks", registry=registry)
        self.waiting = Gauge("dflash2_waiting", "Replies that wait to start, or were preempted", registry=registry)
        self.kv_cache_usage = Gauge("dflash2_kv_cache_usage", "The share of KV blocks in use", registry=registry)
        self.preemptions = counter("preemptions", "Replies that gave up their blocks, to be recomputed later")
        self._prompt = counter("prompt_tokens", "Tokens in the prompts of finished replies")
        self._cached = counter("cached_tokens", "Prompt tokens that came from the prefix cache")
        self._generated = counter("generated_tokens", "Tokens of replies")
        self._passes = counter("passes", "Passes after prefill, counted once for each reply in them")
        self._drafted = counter("drafted_tokens", "Draft tokens that were verified")
        self._accepted = cache(counter("accepted_tokens", "Draft tokens accepted, by their depth", "position").labels)
        self._first_token = Histogram(
            "dflash2_first_token_seconds", "Time to first token", buckets=_LATENCY_BUCKETS, registry=registry
        )

    def record_pass(self, update: Update, *, prefill: bool) -> None:
        self._generated.inc(len(update.tokens))
        self._passes.inc(not prefill)
        self._drafted.inc(update.drafted)
        for position in range(1, update.accepted + 1):
            self._accepted(position).inc()

    def record_reply(self, finish: str, stats: Stats) -> None:
        self.replies.labels(finish).inc()
        self._prompt.inc(stats.prompt_tokens)
        self._cached.inc(stats.cached_tokens)
        self._first_token.observe(stats.time_to_first_token)
