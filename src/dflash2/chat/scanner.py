"""Reading text that is still being written.

A reader is an ordinary recursive descent parser, written as a generator that yields whenever it needs more text. It
never sees how the text was cut into pieces, so streaming cannot change its result.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s")


class MalformedError(Exception):
    """The text is not what a reader expects."""


class Scanner:
    def __init__(self) -> None:
        self.position = 0
        self.cut_off = False  # the text ended before the model was done
        self.starved = False  # a read has wanted more than the whole text since this was last cleared
        self._characters: list[str] = []
        self._ended = False

    def __len__(self) -> int:
        return len(self._characters)

    def append(self, text: str) -> None:
        self._characters += text

    def end(self, *, cut_off: bool) -> None:
        self._ended = True
        self.cut_off = cut_off

    def since(self, start: int) -> str:
        return "".join(self._characters[start : self.position])

    def skip(self, count: int) -> str:
        self.position += count
        return self.since(self.position - count)

    def more(self, count: int = 1) -> Reading[bool]:
        """Whether that many characters follow."""
        while self.position + count > len(self._characters) and not self._ended:
            yield
        enough = self.position + count <= len(self._characters)
        self.starved |= not enough
        return enough

    def peek(self, *literals: str) -> Reading[str]:
        """The longest of the literals that comes next, or ""."""
        ordered = _sorted(literals)
        text = found = ""
        while (index := bisect_right(ordered, text)) < len(ordered) and ordered[index].startswith(text):
            if not (yield from self.more(len(text) + 1)):
                break
            text += self._characters[self.position + len(text)]
            if text in literals:
                found = text
        return found

    def take(self, *literals: str) -> Reading[str]:
        return self.skip(len((yield from self.peek(*literals))))

    def expect(self, *literals: str) -> Reading[str]:
        if not (found := (yield from self.take(*literals))) and "" not in literals:
            raise MalformedError
        return found

    def take_after_space(self, *literals: str) -> Reading[str]:
        """White space is consumed only if one of the literals follows it."""
        start = self.position
        yield from self.space()
        if not (found := (yield from self.take(*literals))):
            self.position = start
        return found

    def span(self, character: re.Pattern[str], most: int | None = None) -> Reading[str]:
        """A run of matching characters."""
        start = self.position
        while self.position - start != most and (yield from self.more()):
            if not character.match(self._characters[self.position]):
                break
            self.position += 1
        return self.since(start)

    def space(self) -> Reading[str]:
        return self.span(_SPACE)

    def until(self, literals: tuple[str, ...], sink: Sink = len) -> Reading[str]:
        """Pass text to `sink` as it comes, up to one of the literals. Returns that literal, or "" at the end."""
        initials = _initials(literals)
        characters = self._characters
        while (yield from self.more()):
            if characters[self.position] in initials and (found := (yield from self.peek(*literals))):
                return found
            end = self.position + 1
            while end < len(characters) and characters[end] not in initials:
                end += 1
            sink(self.skip(end - self.position))
        return ""

    def attempt(self, reading: Reading[T]) -> Reading[T | None]:
        """If the text is malformed, nothing is consumed and the result is None."""
        start = self.position
        try:
            return (yield from reading)
        except MalformedError:
            self.position = start
            return None

    def ahead(self, reading: Reading[T]) -> Reading[T | None]:
        """Like `attempt`, but nothing is ever consumed."""
        start = self.position
        result = yield from self.attempt(reading)
        self.position = start
        return result


def read_whole(text: str, reader: Callable[[Scanner], Reading[object]]) -> None:
    """Run a reader on a complete text, of which it may leave only white space."""
    scanner = Scanner()
    scanner.append(text.rstrip())
    scanner.end(cut_off=False)
    next(reader(scanner), None)
    if scanner.position < len(scanner):
        raise MalformedError


@lru_cache(64)
def _sorted(literals: tuple[str, ...]) -> list[str]:
    return sorted(literals)


@lru_cache(64)
def _initials(literals: tuple[str, ...]) -> frozenset[str]:
    return frozenset(literal[:1] for literal in literals)
