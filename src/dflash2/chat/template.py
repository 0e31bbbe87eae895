"""A model's chat template. It is a program from the model's files, so it runs in a process of its own, with limits."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import LifoQueue
from typing import Any

from dflash2.errors import ContextLengthError, DFlash2Error, first_line

Message = Mapping[str, Any]

_MAX_BYTES = 400_000_000
_MAX_REQUEST_CHARACTERS = 1 << 25
_SECONDS = 4
_SECONDS_A_MESSAGE = 0.01  # some real templates take quadratic time
_MAX_SECONDS = 30
_PROCESSES = 4  # at most; a second one starts only if the first is busy


class TemplateError(DFlash2Error):
    """The template refused these messages, or failed on them."""


class BrokenTemplateError(DFlash2Error):
    """The template has a syntax error, or ran past its limits."""


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], name: str = "The model's chat template") -> None:
        self.source = source
        self.name = name
        self._special_tokens = special_tokens
        self._fault: str | None = None

    def render(
        self, messages: Sequence[Message], tools: list[Any] | None = None, variables: Mapping[str, Any] | None = None
    ) -> str:
        """The conversation as text. Unless `add_generation_prompt` is a false variable, it opens the next reply."""
        given = {"add_generation_prompt": True, "documents": None, **(variables or {}), **self._special_tokens}
        seconds = min(_SECONDS + _SECONDS_A_MESSAGE * len(messages), _MAX_SECONDS)
        answer = _run(self.source, given | {"messages": messages, "tools": tools}, seconds)
        advice = "Give another with --chat-template."
        if answer is None:
            raise BrokenTemplateError(
                f"{self.name} was stopped, since it took over {seconds:.0f} seconds or {_MAX_BYTES // 10**6} MB, "
                f"or wrote far more than it was given. {advice}"
            )
        if "text" in answer:
            return answer["text"]
        cause = first_line(ValueError(answer["error"]))
        if answer.get("syntax"):
            raise BrokenTemplateError(f"{self.name} is not valid Jinja ({cause}). {advice}")
        raise TemplateError(f"{self.name} failed on these messages: {cause}. Check their roles, order and content.")

    def probe(
        self, messages: Sequence[Message], tools: list[Any] | None = None, variables: Mapping[str, Any] | None = None
    ) -> str:
        """Render a short conversation of our own. It is "" if the template refuses. A broken one is not run again."""
        if self._fault:
            raise BrokenTemplateError(self._fault)
        try:
            return self.render(messages, tools, variables)
        except TemplateError:
            return ""
        except BrokenTemplateError as error:
            self._fault = str(error)
            raise


def _run(source: str, variables: Mapping[str, Any], seconds: float) -> dict[str, Any] | None:
    """The sandbox's answer, or None if it ended at a limit."""
    try:
        values = json.dumps(variables, default=dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise DFlash2Error(f"The messages are not JSON ({first_line(error)}). Use dicts, lists and text.") from None
    if len(values) > _MAX_REQUEST_CHARACTERS:
        raise ContextLengthError(f"The messages take over {_MAX_REQUEST_CHARACTERS >> 20} MiB. Shorten the prompt.")
    limits = {"source": source, "seconds": seconds, "characters": 4 * len(values) + (1 << 20)}
    request = f'{json.dumps(limits)[:-1]}, "variables": {values}}}\n'
    idle = _idle_processes(os.getpid())
    process = idle.get()
    answer = b""
    try:
        if process is None or process.poll() is not None:
            process = _start()
        assert process.stdin
        assert process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(request.encode())
            process.stdin.flush()
            answer = process.stdout.readline()
    finally:
        if process and not answer.endswith(b"\n"):  # also after Ctrl-C, since its next answer would be this one's
            process.kill()
            process.wait()
        idle.put(process)
    return json.loads(answer) if answer.endswith(b"\n") else None


@cache
def _idle_processes(parent: int) -> "LifoQueue[subprocess.Popen[bytes] | None]":
    """None stands for one that has not been started. A forked child has its own."""
    idle: LifoQueue[subprocess.Popen[bytes] | None] = LifoQueue()
    for _ in range(_PROCESSES):
        idle.put(None)
    return idle


def _start() -> "subprocess.Popen[bytes]":
    """It ends when its input does. In a session of its own, it does not get the terminal's Ctrl-C."""
    process = subprocess.Popen(
        [sys.executable, "-S", "-P", Path(__file__).with_name("sandbox.py"), str(_MAX_BYTES)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        start_new_session=True,
    )
    if not (process.stdout and process.stdout.readline()):
        raise RuntimeError(f"{sys.executable} could not start the process that renders chat templates.")
    return process
