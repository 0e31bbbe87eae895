"""Hold a conversation in the terminal."""

import contextlib
import io
import json
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import asdict, replace
from difflib import get_close_matches
from typing import Any

from dflash2.cli import stdin
from dflash2.cli.arguments import add_model_arguments, add_sampling_arguments, sampling_params
from dflash2.cli.printing import ReplyPrinter, add_color_argument, load_llm, print_reply, stream_with_progress
from dflash2.cli.terminal import print_error
from dflash2.config.options import EFFORTS, Effort, SamplingParams
from dflash2.errors import ContextLengthError, DFlash2Error
from dflash2.util.chat_client import KEY_VARIABLE, ChatClient
from dflash2.util.files import expanded, open_private
from dflash2.util.terminal import printable

_Message = dict[str, Any]
_Answer = Callable[[list[_Message], SamplingParams, Effort | None], _Message]  # it prints the reply too

_COMMANDS = {
    "/clear": "starts a new conversation",
    "/system TEXT": "changes the system message",
    "/temperature X": "changes the temperature",
    "/think on|off|LEVEL": "changes the reasoning",
    "/retry": "answers the last message again",
    "/trim": "forgets the older half of the conversation, and answers a message that did not fit",
    "/save FILE": "writes the conversation to a new JSON file",
    "/exit": "or Ctrl-D leaves, and Ctrl-C stops a reply",
    "//": "begins a message with a slash",
}
_COMMAND = re.compile(r"(/[\w?-]*)(?:\s+(.*))?", re.DOTALL)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--url", help=f"talk to this OpenAI-compatible server; its key is read from {KEY_VARIABLE}")
    add_color_argument(parser)
    add_model_arguments(parser, positional=True)
    add_sampling_arguments(parser)


def run(options: Namespace) -> int:
    params = sampling_params(options)
    answer = _from_server(options) if options.url else _from_model(options)
    chat = _Chat(answer, params, options.system, options.reasoning_effort)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # so that bad bytes cost one message, not the conversation
    print("/help lists the commands, Ctrl-C stops a reply, and /exit or Ctrl-D leaves.", file=sys.stderr)
    while (line := _read_line()) not in ("/exit", "/quit"):
        try:
            if command := _COMMAND.fullmatch(line):
                chat.command(command[1], command[2] or "")
            elif line:
                chat.send(line[1:] if line.startswith("//") else line)
        except KeyboardInterrupt:
            print("\n[stopped; this turn is forgotten, and /retry asks again]", file=sys.stderr)
        except DFlash2Error as error:
            hint = " Or type /trim or /clear." if isinstance(error, ContextLengthError) else ""
            print_error(f"{error}{hint}")
    return 0


class _Chat:
    def __init__(self, answer: _Answer, params: SamplingParams, system: str | None, effort: Effort | None) -> None:
        self._answer = answer
        self._params = params
        self._system = system
        self._effort = effort
        self._turns: list[_Message] = []  # the user's and the model's, in pairs
        self._unanswered: str | None = None

    def send(self, text: str) -> None:
        self._unanswered = text
        self._answer_after(self._turns, text)

    def command(self, name: str, argument: str) -> None:
        match name, argument:
            case "/clear", "":
                self._turns, self._unanswered = [], None
                _say("a new conversation")
            case "/system", _:
                self._system = argument
                _say("the system message is changed" if argument else "there is no system message now")
            case "/temperature", _ if re.fullmatch(r"\d*\.?\d+", argument):
                self._params = replace(self._params, temperature=float(argument))
                _say(f"temperature {argument}")
            case "/think", _ if (level := {"on": "high", "off": "none"}.get(argument, argument)) in EFFORTS:
                self._effort = level
                _say(f"reasoning effort {level}")
            case "/retry", "" if self._unanswered:
                self.send(self._unanswered)
            case "/retry", "" if self._turns:
                self._answer_after(self._turns[:-2], self._turns[-2]["content"])
            case "/trim", "" if self._turns:
                self._turns = self._turns[(len(self._turns) + 2) // 4 * 2 :]
                _say(f"{len(self._turns)} messages are left")
                if self._unanswered:
                    self.send(self._unanswered)
            case "/retry" | "/trim", "":
                _say("the conversation is empty")
            case "/save", _ if argument:
                self._save(argument)
            case "/help" | "/?" | "/", _:
                print("\n".join(f"{usage} {effect}." for usage, effect in _COMMANDS.items()), file=sys.stderr)
            case _:
                usages = {usage.split()[0]: usage for usage in _COMMANDS}
                meant = get_close_matches(name, usages, 1)
                advice = f"Write {usages[meant[0]]}" if meant else "/help lists the commands"
                raise DFlash2Error(f"That was not sent. {advice}, or begin with // to send it as it is.")

    def _messages(self, turns: list[_Message]) -> list[_Message]:
        return [{"role": "system", "content": self._system}, *turns] if self._system else turns

    def _answer_after(self, turns: list[_Message], text: str) -> None:
        asked = [*turns, {"role": "user", "content": text}]
        self._turns = [*asked, self._answer(self._messages(asked), self._params, self._effort)]
        self._unanswered = None

    def _save(self, name: str) -> None:
        if (path := expanded(name)).exists():
            raise DFlash2Error(f"{path} exists. Name a new file.")
        try:
            with open_private(path, "wb") as file:
                file.write(json.dumps({"messages": self._messages(self._turns)}, indent=2).encode())
        except OSError as error:
            raise DFlash2Error(f"{path} cannot be written ({error.strerror}). Name another file.") from None
        _say(f"saved to {path}")


def _from_model(options: Namespace) -> _Answer:
    llm = load_llm(options)
    # A model that cannot chat should fail now, before the user has typed anything.
    llm.tokenizer.template_for(None).probe([{"role": "user", "content": "Hi"}])

    def answer(messages: list[_Message], params: SamplingParams, effort: Effort | None) -> _Message:
        with contextlib.closing(stream_with_progress(llm, messages, params, effort)) as pieces:
            return print_reply(llm, pieces, color=options.color).message

    return answer


def _from_server(options: Namespace) -> _Answer:
    client = ChatClient(options.url)
    with client.explaining_errors(f"Check --url, and the key in {KEY_VARIABLE}."):
        served = client.first_model()["id"]
    model = served if options.model == options.command.get_default("model") else options.model
    _say(f"{model} at {client.host}")

    def answer(messages: list[_Message], params: SamplingParams, effort: Effort | None) -> _Message:
        usual = asdict(SamplingParams())
        body = {name: value for name, value in asdict(params).items() if value != usual[name]}
        body |= {"model": model, "messages": messages, "stream": True} | (
            {"reasoning_effort": effort} if effort else {}
        )
        printer = ReplyPrinter()
        content = ""
        with client.explaining_errors("If the conversation is too long, type /trim."):
            for delta in (choice["delta"] for event in client.events(body) for choice in event["choices"]):
                printer.add(delta.get("content") or "", delta.get("reasoning_content") or delta.get("reasoning") or "")
                content += delta.get("content") or ""
        print(flush=True)
        return {"role": "assistant", "content": content}

    return answer


def _say(text: str) -> None:
    print(f"[{printable(text)}]", file=sys.stderr)


def _read_line() -> str:
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # importing it gives `input` editing and history

            readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines make one message
    try:
        return (input("\n> ") if interactive else stdin.read_line()).strip()
    except EOFError:
        return "/exit"
    except KeyboardInterrupt:
        if not interactive:
            raise
        print(file=sys.stderr)
        return "/help"
