"""Serve the OpenAI and Anthropic APIs, and a page to chat on."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from dflash2.cli.arguments import (
    add_model_arguments,
    add_reasoning_argument,
    add_sampling_arguments,
    count,
    sampling_params,
)
from dflash2.config.options import Speculation
from dflash2.config.serving import KEY_VARIABLE, ServeSettings
from dflash2.errors import DFlash2Error

_MAX_HISTORY = 100_000_000


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    defaults = ServeSettings()
    add("--host", default=defaults.host, help="the address to listen on (default: %(default)s, this machine only)")
    add("--port", type=int, default=defaults.port, metavar="N", help="0 takes any free port (default: %(default)s)")
    add(
        "--api-key",
        type=_key,
        nargs="+",
        action="extend",
        metavar="KEY",
        help=f"require one of these keys of clients; each has caches of its own (default: the variable {KEY_VARIABLE})",
    )
    add(
        "--allow-host",
        dest="allowed_hosts",
        action="append",
        default=[],
        metavar="NAME",
        help="a name besides localhost by which clients may call the server; may be repeated",
    )
    add("--context", type=count, metavar="N", help="the most tokens of prompt and reply (default: all that fit)")
    add(
        "--cache-gb",
        type=_gigabytes,
        metavar="X",
        help="the memory for the KV cache (default: a share of what is free)",
    )
    add("--cache-dir", type=_folder, metavar="DIR", help="keep the prefix cache in this folder across restarts")
    add(
        "--cache-dir-gb",
        type=_gigabytes,
        default=defaults.cache_dir_gb,
        metavar="X",
        help="the disk space for --cache-dir (default: %(default)s)",
    )
    add(
        "--max-requests",
        type=count,
        default=defaults.max_requests,
        metavar="N",
        help="the most requests in a batch (default: %(default)s)",
    )
    add(
        "--max-queue",
        type=_amount,
        default=defaults.max_queue,
        metavar="N",
        help="the most requests that wait (default: %(default)s)",
    )
    add(
        "--max-idle",
        type=_amount,
        default=defaults.max_idle,
        metavar="N",
        help="the finished conversations that the prefix cache keeps; 0 turns it off (default: %(default)s)",
    )
    add(
        "--lookup-history",
        type=_history,
        default=defaults.lookup_history,
        metavar="N",
        help="let lookup draft from this many tokens of earlier replies, such as 500000; a client can then test "
        "guesses about the replies to others with its key (default: %(default)s)",
    )
    add("--record", type=_folder, metavar="DIR", help="keep requests and replies here, for `train` and `bench`")
    add(
        "--record-gb",
        type=_gigabytes,
        default=defaults.record_gb,
        metavar="X",
        help="the disk space for --record (default: %(default)s)",
    )
    add("--learn", type=_folder, metavar="DIR", help="train the drafter on the traffic while idle, and keep it here")
    add(
        "--learn-gb",
        type=_gigabytes,
        default=defaults.learn_gb,
        metavar="X",
        help="the memory for the hidden states that --learn trains on (default: %(default)s)",
    )
    add(
        "--ignore",
        dest="ignored",
        action="append",
        default=[],
        metavar="OPTION",
        help="ignore this option of requests; dots reach inside one, as in output_config.effort; may be repeated",
    )
    add_reasoning_argument(parser)
    add_model_arguments(parser)
    add_sampling_arguments(parser, defaults.sampling.max_tokens, title="sampling, where a request does not say")


def run(options: Namespace) -> int:
    given: dict[str, Any] = vars(options) | {"sampling": sampling_params(options)}
    given["api_keys"] = options.api_key or _keys_of_environment()
    settings = ServeSettings(**{field.name: given[field.name] for field in fields(ServeSettings)})
    if settings.cache_dir and not settings.max_idle:
        raise DFlash2Error("--cache-dir keeps the prefix cache, which --max-idle 0 turns off. Leave one out.")
    if settings.learn and settings.record and settings.learn.resolve().is_relative_to(settings.record.resolve()):
        raise DFlash2Error("`train` reads all that is in the folder of --record. Give --learn a folder outside it.")
    if settings.learn and len(set(settings.api_keys)) > 1:
        raise DFlash2Error("--learn trains one drafter on all traffic, so the keys would not be kept apart. Give one.")
    speculation = Speculation(options.strategy, options.verification, options.width)
    names = ("model", "draft", "revision", "backend", "device", "weights", "kv_cache_dtype", "chat_template")
    loading = {name: given[name] for name in names}

    from dflash2.server.run import serve

    serve(settings, speculation, loading)
    return 0


def _key(text: str) -> str:
    """An unset shell variable must not open the server, and no header can carry the line end of a key's file."""
    if not text.strip():
        raise ArgumentTypeError("is empty. Give a key, or leave the flag out")
    return text.strip()


def _keys_of_environment() -> list[str]:
    key = os.environ.get(KEY_VARIABLE)
    if key and not key.strip():
        raise DFlash2Error(f"{KEY_VARIABLE} is blank. Give a key, or unset it.")
    return [key.strip()] if key else []


def _folder(text: str) -> Path:
    """An unset shell variable must not mean the working directory."""
    if not text.strip():
        raise ArgumentTypeError("is empty. Name a folder, or leave the flag out")
    return Path(text).expanduser()


def _amount(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"must be a whole number, 0 or more, not {text!r}")
    return int(text)


def _history(text: str) -> int:
    if (tokens := _amount(text)) > _MAX_HISTORY:
        raise ArgumentTypeError(f"must be at most {_MAX_HISTORY}, not {text}")
    return tokens


def _gigabytes(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise ArgumentTypeError(f"must be a number above 0, not {text!r}")
    return float(text)
