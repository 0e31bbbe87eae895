"""Split a reply into reasoning, text and tool calls as it is written, alike however it is cut into pieces.

docs/tools.md states the rules. `ResponseParser` in transformers cannot keep them: it ends a call at the first closing
tag, even inside an argument, and gives the arguments only once the call is over.
"""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from dflash2.chat.call_writer import CallWriter
from dflash2.chat.formats.base import ToolFormat
from dflash2.chat.scanner import MalformedError, Reading, Scanner
from dflash2.chat.tools import Tool

_FENCE = "```"


class Fragment(NamedTuple):
    """A short call is one `call`. A long one is a run of `partial_call`s, and then a `call` or a `withdrawn_call`.

    Their texts join to the arguments as JSON. The closing brace comes only with `call`.
    """

    kind: Literal["reasoning", "text", "partial_call", "call", "withdrawn_call"]
    text: str
    name: str = ""


class OutputParser:
    """White space beside a marker is dropped. A call that is malformed or ambiguous is text."""

    def __init__(
        self,
        form: ToolFormat | None = None,
        tools: Sequence[Tool] = (),
        reply_start: str = "",
        *,
        parallel_calls: bool = True,
    ) -> None:
        """`reply_start` is the end of the prompt, if that already belongs to the reply."""
        self.done = False  # the reply has made the one call that it may, and nothing more is read
        self._parallel_calls = parallel_calls
        self._scanner = Scanner()
        self._output = _Output(self._scanner)
        self._reading = None
        if form and (form.has_think_tags or tools):
            self._reading = _ReplyReader(form, tools, self._output).read(self._scanner)
            self.feed(reply_start)
            self._output.end_prompt()

    @property
    def in_reasoning(self) -> bool:
        return self._output.in_reasoning

    def feed(self, text: str) -> list[Fragment]:
        if self.done:
            return []
        if not self._reading:
            return [Fragment("text", text)] if text else []
        self._scanner.append(text)
        next(self._reading, None)
        fragments = self._output.take()
        if not self._parallel_calls and "call" in (kinds := [each.kind for each in fragments]):
            self.done = True
            return fragments[: kinds.index("call") + 1]
        return fragments

    def finish(self, *, cut_off: bool) -> list[Fragment]:
        """What was held back. A call that the token limit has `cut_off` is dropped."""
        self._scanner.end(cut_off=cut_off)
        return self.feed("")


class _Output:
    """Collects fragments. White space is held until it is known whether a marker follows."""

    def __init__(self, scanner: Scanner) -> None:
        self.in_reasoning = False
        self.has_text = False
        self._scanner = scanner
        self._prompt_end = 0
        self._fragments: list[Fragment] = []
        self._space: list[str] = []
        self._after_marker = False

    def prose(self, text: str) -> None:
        """Text that was just read. Any of it that the prompt holds is not repeated."""
        text = text[max(len(text) - (self._scanner.position - self._prompt_end), 0) :]
        text = text.lstrip() if self._after_marker else text
        if certain := text.rstrip():
            self._fragments.append(Fragment("reasoning" if self.in_reasoning else "text", self._take_space() + certain))
            self._after_marker = False
            self.has_text |= not self.in_reasoning
        self._space.append(text[len(certain) :])

    def marker(self) -> None:
        self._space.clear()
        self._after_marker = True

    def add(self, fragment: Fragment) -> None:
        self._fragments.append(fragment)

    def end_prompt(self) -> None:
        self._prompt_end = len(self._scanner)
        self._space.clear()

    def end(self) -> None:
        if space := self._take_space():
            self.add(Fragment("text", space))

    def take(self) -> list[Fragment]:
        """The new fragments, with neighbours of one kind joined."""
        joined = []
        for (kind, name), run in itertools.groupby(self._fragments, lambda each: (each.kind, each.name)):
            texts = [each.text for each in run]
            joined += [Fragment(kind, text, name) for text in (texts if kind == "call" else ["".join(texts)])]
        self._fragments = []
        return joined

    def _take_space(self) -> str:
        space = "".join(self._space)
        self._space.clear()
        return space


class _ReplyReader:
    """A call is `marked` if it has its format's opening marker. Any other might be a quotation, and needs more."""

    def __init__(self, form: ToolFormat, tools: Sequence[Tool], output: _Output) -> None:
        self._format = form
        self._output = output
        self._tools = {
            alias: tool for tool in tools for alias in (f"functions.{tool.name}", f"{tool.name}.{tool.name}")
        }
        self._tools |= {tool.name: tool for tool in tools}
        # The grammar of a strict tool takes effect at the marker, so a call without it has not been held to the schema.
        self._unmarked_tools = {
            name: tool for name, tool in self._tools.items() if not (tool.strict and form.marks_calls)
        }
        self._openers = form.call_openers(list(self._tools)) if tools else ()
        self._reasoning_ends = form.reasoning_ends(list(self._tools))

    def read(self, scanner: Scanner) -> Reading[None]:
        while (yield from scanner.more()):
            start = scanner.position
            part = yield from scanner.attempt(self._format.read_header(scanner))
            if part == "call":
                scanner.position = start
                yield from self._read_call(scanner, marked=True)
            elif part:
                self._output.marker()
            yield from self._read_reasoning(scanner) if part == "reasoning" else self._read_prose(scanner)
        self._output.end()

    def _read_reasoning(self, scanner: Scanner) -> Reading[None]:
        """It has a scanner of its own, so that no unfinished call in it can run past its end."""
        inner = Scanner()
        reading = self._read_prose(inner)

        def feed(text: str) -> None:
            inner.append(text)
            next(reading, None)

        self._output.in_reasoning = True
        closed = yield from scanner.until(self._reasoning_ends, feed)
        inner.end(cut_off=bool(closed) or scanner.cut_off)
        feed("")
        yield from scanner.take(self._format.reasoning_end)
        self._output.in_reasoning = False
        self._output.marker()

    def _read_prose(self, scanner: Scanner) -> Reading[None]:
        """Text and the calls in it, up to the next header."""
        output = self._output
        header_starts = () if output.in_reasoning else self._format.header_starts
        stops = (*header_starts, *self._openers, *([_FENCE] if self._openers else []))
        in_code = False
        while found := (yield from scanner.until(stops, output.prose)):
            if found in header_starts and (yield from scanner.ahead(self._format.read_header(scanner))):
                return
            if found not in self._openers:
                in_code ^= found == _FENCE
                output.prose(scanner.skip(len(found)))
            elif found == self._format.call_marker and not (output.in_reasoning or in_code):
                yield from self._read_call(scanner, marked=True)
            elif not (self._format.marks_calls or output.in_reasoning or output.has_text):
                yield from self._read_call(scanner, marked=False)  # Llama's calls need no marker if they open the reply
            else:
                yield from self._read_last_calls(scanner)

    def _read_call(self, scanner: Scanner, *, marked: bool) -> Reading[None]:
        start = scanner.position
        call = CallWriter(self._tools, self._stream)
        if (yield from self._is_call(scanner, call, marked=marked)):
            self._accept(call)
        else:
            self._reject(scanner, start, call, marked=marked)

    def _read_last_calls(self, scanner: Scanner) -> Reading[None]:
        """Calls that are unmarked, in reasoning or in a code block count only if the reply ends with them."""
        start = scanner.position
        calls = []
        while opener := (yield from scanner.peek(*self._openers)):
            marked = opener == self._format.call_marker
            calls.append(call := CallWriter(self._tools if marked else self._unmarked_tools, None))
            if not (yield from self._is_call(scanner, call, marked=marked)):
                self._reject(scanner, start, call, marked=marked)
                return
            yield from scanner.space()
            if not (yield from scanner.more()) and not scanner.cut_off:
                for call in calls:
                    self._accept(call)
                return
        self._output.prose(scanner.since(start))

    def _is_call(self, scanner: Scanner, call: CallWriter, *, marked: bool) -> Reading[bool]:
        """Read a call. The rest of a malformed one is passed over, since its arguments may quote other calls."""
        start = scanner.position
        scanner.starved = False
        try:
            yield from self._format.read_call(scanner, call)
        except MalformedError:
            scanner.position = max(scanner.position, start + 1)
            if call.given or (marked and call.written_name):
                yield from scanner.until(self._format.call_ends)
            return False
        return True

    def _reject(self, scanner: Scanner, start: int, call: CallWriter, *, marked: bool) -> None:
        if call.streaming and call.tool:
            self._output.add(Fragment("withdrawn_call", "", call.tool.name))
        if scanner.cut_off and scanner.starved and (marked or call.tool) and not self._output.in_reasoning:
            scanner.position = len(scanner)
            self._output.marker()
        else:
            self._output.prose(scanner.since(start))

    def _stream(self, name: str, text: str) -> None:
        self._output.add(Fragment("partial_call", text, name))

    def _accept(self, call: CallWriter) -> None:
        assert call.tool
        self._output.add(Fragment("call", call.close(), call.tool.name))
        self._output.marker()
