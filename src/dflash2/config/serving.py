"""What a user chooses for a server."""

import re
from argparse import ArgumentTypeError
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from dflash2.config.flags import amount, api_key, count, flag, folder, gigabytes
from dflash2.config.options import SamplingParams
from dflash2.errors import DFlash2Error

KEY_VARIABLE = "DFLASH2_API_KEY"
# A request with this header is not recorded or learned from, and neither uses nor joins the earlier replies.
BENCHMARK_HEADER = "X-Dflash2-Benchmark"


_MAX_HISTORY = 100_000_000


def _history(text: str) -> int:
    if (tokens := amount(text)) > _MAX_HISTORY:
        raise ArgumentTypeError(f"must be at most {_MAX_HISTORY}, not {text}")
    return tokens


def _origin(text: str) -> str:
    """As a browser sends it: in lower case, without a path or a default port."""
    if not (match := re.fullmatch(r"([a-z][a-z0-9+.-]*://[\w.:\[\]-]+)(/.*)?", text.lower())):
        raise ArgumentTypeError(f"must name one site, as in http://localhost:3000, not {text!r}")
    return match[1].removesuffix(":443" if match[1].startswith("https:") else ":80")


@dataclass(frozen=True)
class ServeSettings:
    host: str = flag("127.0.0.1", "the address to listen on (default: %(default)s, this machine only)")
    port: int = flag(8000, "0 takes any free port", "N", type=int)
    api_keys: Collection[str] = flag(
        (),
        f"require one of these keys of clients; each has caches of its own (default: the variable {KEY_VARIABLE})",
        "KEY",
        name="api-key",
        type=api_key,
        nargs="+",
        action="extend",
    )
    allowed_hosts: Collection[str] = flag(
        (),
        "a name besides localhost by which clients may call the server; may be repeated",
        "NAME",
        name="allow-host",
        action="append",
    )
    allowed_origins: Collection[str] = flag(
        (),
        "let pages from this origin, such as http://localhost:3000, call the server; may be repeated",
        "URL",
        name="allow-origin",
        type=_origin,
        action="append",
    )
    cache_gb: float | None = flag(
        None, "the memory for the KV cache (default: a share of what is free)", "X", type=gigabytes
    )
    cache_dir: Path | None = flag(None, "keep the prefix cache in this folder across restarts", "DIR", type=folder)
    cache_dir_gb: float = flag(20, "the disk space for --cache-dir", "X", type=gigabytes)
    max_requests: int = flag(16, "the most requests in a batch", "N", type=count)
    max_queue: int = flag(64, "the most requests that wait", "N", type=amount)
    max_idle: int = flag(16, "the finished conversations that the prefix cache keeps; 0 turns it off", "N", type=amount)
    lookup_history: int = flag(
        0,
        "let lookup draft from this many tokens of earlier replies, such as 500000; a client can then test guesses "
        "about the replies to others with its key",
        "N",
        type=_history,
    )
    record: Path | None = flag(None, "keep requests and replies here, for `train` and `bench`", "DIR", type=folder)
    record_gb: float = flag(1, "the disk space for --record", "X", type=gigabytes)
    learn: Path | None = flag(None, "train the drafter on the traffic while idle, and keep it here", "DIR", type=folder)
    learn_gb: float = flag(2, "the memory for the hidden states that --learn trains on", "X", type=gigabytes)
    ignored: Collection[str] = flag(
        (),
        "ignore this option of requests; dots reach inside one, as in output_config.effort; may be repeated",
        "OPTION",
        name="ignore",
        action="append",
    )
    # For a request that does not say. The model's own settings fill the gaps.
    sampling: SamplingParams = field(default_factory=lambda: SamplingParams(max_tokens=16384))

    def __post_init__(self) -> None:
        if self.cache_dir and not self.max_idle:
            raise DFlash2Error("--cache-dir keeps the prefix cache, which --max-idle 0 turns off. Leave one out.")
        if self.learn and self.record and self.learn.resolve().is_relative_to(self.record.resolve()):
            raise DFlash2Error("`train` reads all that is in the folder of --record. Give --learn a folder outside it.")
        if self.learn and len(set(self.api_keys)) > 1:
            raise DFlash2Error(
                "--learn trains one drafter on all traffic, so the keys would not be kept apart. Give one."
            )
