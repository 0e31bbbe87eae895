"""The JSONL file of `dflash2 batch`. Lines are only appended, in order, so a kill tears the last one at most."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import filelock

from dflash2.api.prompt_files.prompts import Conversation
from dflash2.config.options import SamplingParams
from dflash2.errors import DFlash2Error
from dflash2.runner.generation import Generation
from dflash2.runner.runner import Runner
from dflash2.util.terminal import progress

_VERSION = 1
_OPENING = b'{"format_version": '
_SUBMITTED = 64  # prompts at once. A kill loses the replies among them that wait for an earlier one


class ReplyFile:
    def __init__(self, path: Path, conversations: Sequence[Conversation], model: str) -> None:
        self._path = path
        self._conversations = conversations
        self._model = model
        self.written = 0
        self.failed = 0

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            try:
                self._file = cleanup.enter_context(self._path.open("ab+"))
                lock = self._path.with_name(f".{self._path.name}.lock")
                cleanup.enter_context(filelock.FileLock(lock, timeout=0))
                cleanup.callback(lock.unlink, missing_ok=True)
            except filelock.Timeout:
                raise DFlash2Error(f"Another run is writing {self._path}. Wait for it, or name another.") from None
            except OSError as error:
                raise DFlash2Error(f"{self._path} cannot be written ({error.strerror}). Name another.") from None
            self._resume()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def fill(self, runner: Runner, params: SamplingParams) -> None:
        total = len(self._conversations)
        with progress(log=True) as show:
            show("Replies", self.written, total)
            while chunk := self._conversations[self.written : self.written + _SUBMITTED]:
                for result in _results(runner, chunk, params):
                    line = json.dumps(self._heading() | result, ensure_ascii=False) + "\n"
                    self._file.write(line.encode(errors="backslashreplace"))
                    self._file.flush()
                    self.written += 1
                    self.failed += "error" in result
                    show("Replies", self.written, total)

    def _heading(self) -> dict[str, Any]:
        """The part of the next line that says what it answers."""
        messages = self._conversations[self.written].messages
        prompt = messages[0]["content"] if len(messages) == 1 else messages
        return {"format_version": _VERSION, "index": self.written, "model": self._model, "prompt": prompt}

    def _resume(self) -> None:
        self._file.seek(0)
        for line in self._file:
            if not line.endswith(b"\n") and line[: len(_OPENING)] == _OPENING[: len(line)]:
                self._file.truncate(self._file.tell() - len(line))
                return
            try:
                row = json.loads(line)
                matches = row | self._heading() == row
            except (ValueError, TypeError, IndexError):
                matches = False
            if not matches:
                raise DFlash2Error(
                    f"Line {self.written + 1} of {self._path} is not this model's reply to that prompt. "
                    "To resume, repeat the command that wrote it. Otherwise name a new file."
                )
            self.written += 1
            self.failed += "error" in row


def _results(runner: Runner, chunk: Sequence[Conversation], params: SamplingParams) -> Iterator[dict[str, Any]]:
    """In order, each as soon as it and those before it have ended."""
    prepared: list[Generation | DFlash2Error] = []
    for conversation in chunk:
        try:
            prepared.append(runner.prepare(conversation.as_input(runner.tokenizer), params))
        except DFlash2Error as error:
            prepared.append(error)
    with closing(runner.complete([each for each in prepared if isinstance(each, Generation)])) as finished:
        for each in prepared:
            if isinstance(each, DFlash2Error):
                yield {"error": str(each)}
                continue
            while not each.finished:
                next(finished)
            reply = each.result()
            calls = list(map(asdict, reply.tool_calls))
            yield {
                "reply": reply.content,
                "reasoning": reply.reasoning,
                "tool_calls": calls,
                "finish_reason": reply.finish_reason,
            }
