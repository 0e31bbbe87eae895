"""Print the commands that point coding agents at `dflash2 serve`."""

import json
import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from dflash2.config.flags import count
from dflash2.config.serving import KEY_VARIABLE, ServeSettings
from dflash2.errors import DFlash2Error, notices
from dflash2.util.chat_client import ChatClient

_KEY = f'"${{{KEY_VARIABLE}:-none}}"'  # the shell fills it in, so it is never printed
# The server answers to any name. Agents send plain tools to a model that they do not know, which suits ours.
_MODEL = "dflash2"


def _claude(url: str, context: int | None) -> list[str]:
    return [
        f"ANTHROPIC_BASE_URL={shlex.quote(url)} ANTHROPIC_AUTH_TOKEN={_KEY} ANTHROPIC_MODEL={_MODEL}",
        *([f"CLAUDE_CODE_MAX_CONTEXT_TOKENS={context}"] if context else []),
        "claude",
    ]


def _codex(url: str, context: int | None) -> list[str]:
    provider = (
        f'model_providers.dflash2={{name="dflash2", base_url={json.dumps(url + "/v1")}, env_key="{KEY_VARIABLE}"}}'
    )
    return [
        f"{KEY_VARIABLE}={_KEY} codex -c model={_MODEL} -c model_provider=dflash2",
        *([f"-c model_context_window={context}"] if context else []),
        f"-c {shlex.quote(provider)}",
    ]


def _opencode(url: str, context: int | None) -> list[str]:
    model: dict[str, Any] = {"interleaved": {"field": "reasoning_content"}}  # send the model's reasoning back
    if context:
        model["limit"] = {"context": context, "output": context // 4}
    options = {"baseURL": f"{url}/v1", "apiKey": f"{{env:{KEY_VARIABLE}}}"}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {_MODEL: model}}
    config = {"model": f"dflash2/{_MODEL}", "provider": {"dflash2": provider}}
    return [f"OPENCODE_CONFIG_CONTENT={shlex.quote(json.dumps(config))}", "opencode"]


def _aider(url: str, context: int | None) -> list[str]:
    return [f"OPENAI_API_BASE={shlex.quote(url + '/v1')} OPENAI_API_KEY={_KEY}", f"aider --model openai/{_MODEL}"]


def _agents_sdk(url: str, context: int | None) -> list[str]:
    """Tracing would upload each conversation to OpenAI."""
    return [
        f"OPENAI_BASE_URL={shlex.quote(url + '/v1')} OPENAI_API_KEY={_KEY} OPENAI_AGENTS_DISABLE_TRACING=1",
        "python",
    ]


_AGENTS: dict[str, tuple[str, Callable[[str, int | None], list[str]]]] = {
    "claude": ("Claude Code", _claude),
    "codex": ("Codex", _codex),
    "opencode": ("opencode", _opencode),
    "aider": ("aider", _aider),
    "agents-sdk": ("The OpenAI Agents SDK: add your script's name", _agents_sdk),
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    defaults = ServeSettings()
    add("agent", nargs="?", choices=_AGENTS, help="print only this agent's command (default: all)")
    add(
        "--url",
        type=_server_url,
        default=f"http://{defaults.host}:{defaults.port}",
        help="the server's address (default: %(default)s)",
    )
    add(
        "--context",
        type=count,
        metavar="N",
        help="the server's context, so that agents compact their history in time (default: the server is asked)",
    )


def run(options: Namespace) -> int:
    chosen = [_AGENTS[options.agent]] if options.agent else _AGENTS.values()
    context = options.context or _served_context(options.url)
    print("\n\n".join(f"# {title}\n" + " \\\n  ".join(lines(options.url, context)) for title, lines in chosen))
    return 0


def _served_context(url: str) -> int | None:
    client = ChatClient(f"{url}/v1", key_variable=KEY_VARIABLE)
    try:
        with client.explaining_errors(f"Set {KEY_VARIABLE}."):
            return int(client.first_model()["max_model_len"])
    except DFlash2Error as error:
        notices.warning("%s Or add --context, since without it agents compact their history too late.", error)
        return None


def _server_url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.netloc or not text.isprintable():
        raise ArgumentTypeError(f"must be a URL such as http://127.0.0.1:8000, not {text!r}")
    return text.rstrip("/").removesuffix("/v1")
