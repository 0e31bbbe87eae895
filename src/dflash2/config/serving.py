"""What a user chooses for a server."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from dflash2.config.options import Effort, SamplingParams

KEY_VARIABLE = "DFLASH2_API_KEY"
# A request with this header is not recorded or learned from, and neither uses nor joins the earlier replies.
BENCHMARK_HEADER = "X-Dflash2-Benchmark"


@dataclass(frozen=True)
class ServeSettings:
    """
    Attributes:
        api_keys: If there are any, every request but those for /health and the page must bear one.
        allowed_hosts: The names, besides localhost and addresses, by which clients may call the server.
        context: The most tokens in one request. By default, as many as the model and the memory allow.
        cache_gb: The memory for the KV pool and a hybrid's recurrent states. By default, a share of what is free.
        cache_dir: Where the prefix cache is kept across restarts.
        cache_dir_gb: The most that it may take there.
        max_requests: How many replies run at once.
        max_queue: How many more may wait.
        max_idle: How many finished requests keep their KV cache for a next turn.
        lookup_history: How many tokens of earlier replies lookup drafts from.
        record: Where requests and replies are kept.
        record_gb: The most that they may take there.
        learn: Where the drafter that learns from the traffic is kept.
        learn_gb: The memory for the hidden states that it learns from.
        ignored: Options of requests to pass over, which would otherwise be refused.
        sampling: What applies where a request says nothing. The model's own settings fill its gaps.
        reasoning_effort: Likewise, for reasoning.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: Collection[str] = ()
    allowed_hosts: Collection[str] = ()
    context: int | None = None
    cache_gb: float | None = None
    cache_dir: Path | None = None
    cache_dir_gb: float = 20
    max_requests: int = 16
    max_queue: int = 64
    max_idle: int = 16
    lookup_history: int = 0
    record: Path | None = None
    record_gb: float = 1
    learn: Path | None = None
    learn_gb: float = 2
    ignored: Collection[str] = ()
    sampling: SamplingParams = field(default_factory=lambda: SamplingParams(max_tokens=16384))
    reasoning_effort: Effort | None = None
