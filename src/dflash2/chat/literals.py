"""Values written as JSON or as Python literals, turned into JSON text as they are read."""

import itertools
import json
import math
import re
from collections.abc import Callable
from typing import Any

from dflash2.chat.scanner import MalformedError, Reading, Scanner, Sink, read_whole
from dflash2.chat.tools import dump_json

BRACKETS = {"{": "}", "[": "]", "(": ")"}
WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}

_MAX_DEPTH = 64
_WORD = re.compile(r"[\w.+-]")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_HEX = re.compile(r"[0-9a-fA-F]")
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class LiteralReader:
    """It also takes trailing commas, unquoted keys and line breaks in strings, each of which has one meaning."""

    quotes: tuple[str, ...] = ('"', "'")
    key_character = _WORD

    def __init__(self, scanner: Scanner) -> None:
        self.scanner = scanner

    def value(self, write: Sink, depth: int = 0) -> Reading[None]:
        """Write any value as `dump_json` would."""
        yield from self.scanner.space()
        opening = yield from self.scanner.peek(*self.quotes, *BRACKETS)

        def member(index: int) -> Reading[None]:
            if index:
                write(", ")
            if opening == "{":
                write(f"{dump_json((yield from self.key()))}: ")
            yield from self.value(write, depth + 1)

        if opening in self.quotes:
            write('"')
            yield from self.string(lambda text: write(escaped(text)))
            write('"')
        elif not opening:
            write(dump_json(scalar((yield from self.word()))))
        elif depth < _MAX_DEPTH:
            write("{" if opening == "{" else "[")
            yield from self.members(opening, member)
            write("}" if opening == "{" else "]")
        else:
            raise MalformedError

    def members(self, opening: str, read: Callable[[int], Reading[None]]) -> Reading[None]:
        """Call `read` for each member of an object or array."""
        yield from self.scanner.space()
        yield from self.scanner.expect(opening)
        for index in itertools.count():
            yield from self.scanner.space()
            if (yield from self.scanner.peek(BRACKETS[opening])):
                break
            yield from read(index)
            if not (yield from self.scanner.take_after_space(",")):
                break
        yield from self.scanner.space()
        yield from self.scanner.expect(BRACKETS[opening])

    def key(self) -> Reading[str]:
        """A key, through the colon and up to its value."""
        yield from self.scanner.space()
        if (yield from self.scanner.peek(*self.quotes)):
            key = yield from self.whole_string()
        else:
            key = yield from self.scanner.span(self.key_character, 1024)
        yield from self.scanner.space()
        yield from self.scanner.expect(":")
        yield from self.scanner.space()
        return key

    def word(self) -> Reading[str]:
        return self.scanner.span(_WORD, 1024)

    def string(self, write: Sink) -> Reading[None]:
        """Write the string's characters, unescaped."""
        quote = yield from self.scanner.expect('"', "'")
        while (yield from self.scanner.until((quote, "\\"), write)) == "\\":
            self.scanner.skip(1)
            write((yield from self._escape()))
        yield from self.scanner.expect(quote)

    def whole_string(self) -> Reading[str]:
        parts: list[str] = []
        yield from self.string(parts.append)
        return "".join(parts)

    def _escape(self) -> Reading[str]:
        letter = yield from self.scanner.expect(*_ESCAPES, *_HEX_DIGITS)
        if letter in _ESCAPES:
            return _ESCAPES[letter]
        code = yield from self._hex(_HEX_DIGITS[letter])
        if 0xD800 <= code < 0xDC00:
            yield from self.scanner.expect("\\u")
            if 0xDC00 <= (low := (yield from self._hex(4))) < 0xE000:
                code = 0x10000 + (code - 0xD800) * 0x400 + low - 0xDC00
        if 0xD800 <= code < 0xE000 or code > 0x10FFFF:
            raise MalformedError
        return chr(code)

    def _hex(self, count: int) -> Reading[int]:
        if len(digits := (yield from self.scanner.span(_HEX, count))) < count:
            raise MalformedError
        return int(digits, 16)


def scalar(word: str) -> bool | float | None:
    if word in WORDS:
        return WORDS[word]
    if not _NUMBER.fullmatch(word) or not math.isfinite(float(word)):
        raise MalformedError
    return json.loads(word)


def parse_literal(text: str, otherwise: object) -> Any:
    parts: list[str] = []
    try:
        read_whole(text, lambda scanner: LiteralReader(scanner).value(parts.append))
    except MalformedError:
        return otherwise
    return json.loads("".join(parts))


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return dump_json(text)[1:-1]
