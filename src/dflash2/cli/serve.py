"""Serve the OpenAI and Anthropic APIs, and a page to chat on."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import fields
from typing import Any

from dflash2.cli.arguments import add_model_arguments, add_sampling_arguments, count, model_options, sampling_params
from dflash2.config.serving import KEY_VARIABLE, ServeSettings
from dflash2.errors import DFlash2Error


def add_arguments(parser: ArgumentParser) -> None:
    add, usual = parser.add_argument, ServeSettings()
    add("--host", default=usual.host, help="the address to listen on (default: %(default)s, this machine only)")
    add("--port", type=int, default=usual.port, metavar="N", help="0 takes any free port (default: %(default)s)")
    add(
        "--api-key",
        type=_key,
        metavar="KEY",
        help=f"require this key of clients (default: the variable {KEY_VARIABLE})",
    )
    add(
        "--allow-host",
        dest="allowed_hosts",
        action="append",
        default=[],
        metavar="NAME",
        help="a name besides localhost by which clients may call the server; may be repeated",
    )
    add("--context", type=count, metavar="N", help="the most tokens in a request (default: all that the model takes)")
    add("--cache-gb", type=_gigabytes, metavar="X", help="the memory for caches (default: a share of what is free)")
    add("--max-requests", type=count, default=usual.max_requests, metavar="N", help="at once (default: %(default)s)")
    add("--max-queue", type=_amount, default=usual.max_queue, metavar="N", help="waiting (default: %(default)s)")
    add(
        "--max-idle",
        type=_amount,
        default=usual.max_idle,
        metavar="N",
        help="conversations cached for a next turn; 0 turns prefix reuse off (default: %(default)s)",
    )
    add(
        "--ignore",
        dest="ignored",
        action="append",
        default=[],
        metavar="OPTION",
        help="pass over this option of requests, such as text.verbosity, in place of refusing it; may be repeated",
    )
    add_model_arguments(parser)
    add_sampling_arguments(parser, usual.sampling.max_tokens, "sampling, where a request does not say")


def run(options: Namespace) -> int:
    given: dict[str, Any] = vars(options) | {"sampling": sampling_params(options)}
    given["api_key"] = options.api_key or _key_of_environment()
    settings = ServeSettings(**{field.name: given[field.name] for field in fields(ServeSettings)})

    from dflash2.server.run import serve

    serve(settings, model_options(options))
    return 0


def _key(text: str) -> str:
    """An unset shell variable must not open the server, and no header can carry the line end of a key's file."""
    if not text.strip():
        raise ArgumentTypeError("is empty. Give a key, or leave the flag out")
    return text.strip()


def _key_of_environment() -> str | None:
    key = os.environ.get(KEY_VARIABLE)
    if key and not key.strip():
        raise DFlash2Error(f"{KEY_VARIABLE} is blank. Give a key, or unset it.")
    return key.strip() if key else None


def _amount(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"must be a whole number, 0 or more, not {text!r}")
    return int(text)


def _gigabytes(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise ArgumentTypeError(f"must be a number above 0, not {text!r}")
    return float(text)
