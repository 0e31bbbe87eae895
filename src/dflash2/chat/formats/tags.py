"""Calls whose arguments are bare text between tags. Nothing is escaped, so a value may itself hold any of the tags."""

import re
from dataclasses import dataclass

from dflash2.chat.call_writer import CallWriter, TextArgument
from dflash2.chat.grammar import Grammar
from dflash2.chat.literals import BRACKETS, LiteralReader
from dflash2.chat.scanner import MalformedError, Reading, Scanner
from dflash2.chat.schemas import ANNOTATIONS, Schema, listed, properties, self_contained
from dflash2.chat.tools import Tool, string_pattern

_NAME = re.compile(r"[\w.-]")
_NO_TAG_FIRST = r"/[ \t]*[^<\s](?s:.*)/"
_PYTHON_WORDS = {"boolean": ["True", "False"], "null": ["None"]}  # as Qwen3-Coder's template writes them
_END = ""  # in place of the next argument's key: the call ends


@dataclass(frozen=True)
class Tags:
    wrapper: str
    name: tuple[str, str]  # what stands before it and after it
    key_tag: str
    key: tuple[str, str]  # what stands between `key_tag` and it, and after it
    value: tuple[str, str]
    ends: tuple[str, ...]  # of the call, from the inside out
    separator: str = "\n"  # between tags
    padding: str = ""  # on both sides of a value

    def arguments_rule(self, grammar: Grammar, tool: Tool) -> str:
        """The declared arguments in order, and the call's closing tags."""
        shapes = []
        for shape in tool.alternatives(tool.parameters, grammar.steps_left):
            parts = []
            for name, schema in properties(shape).items():
                value_start = self.value[0] and self.separator + self.value[0]
                opening = grammar.literal(self.key_tag + name.join(self.key) + value_start + self.padding)
                choices = tool.alternatives(schema, grammar.steps_left)
                value = grammar.either(*(self._value_rule(grammar, tool, name, each) for each in choices))
                argument = grammar.rule(f"{opening} {value}")
                parts.append(argument if name in listed(shape, "required") else f"{argument}?")
            shapes.append(" ".join([*parts, grammar.literal(self.separator.join(self.ends))]))
        return grammar.either(*shapes)

    def _value_rule(self, grammar: Grammar, tool: Tool, name: str, schema: Schema) -> str:
        closing = self.padding + self.value[1] + self.separator
        if schema.keys() - ANNOTATIONS and schema.get("type") != "string":
            value = grammar.json(self_contained(schema, tool.parameters), strict=tool.strict)
            if "enum" not in schema and (words := _PYTHON_WORDS.get(schema.get("type", ""))):
                value = grammar.either(value, *map(grammar.literal, words))
            return f"{value} {grammar.literal(closing)}"
        if words := listed(schema, "enum"):
            return grammar.either(*(grammar.literal(word + closing) for word in words))
        text = grammar.through(closing, string_pattern(tool, name, schema))
        if "maxLength" in schema:
            return text
        # A closing tag that is followed by anything but a tag was part of the value.
        return f"{text} ({grammar.through(closing, _NO_TAG_FIRST)})*"


class TaggedCallReader:
    """Decides by what follows a tag whether it belongs to the call or to a value. If both may be, it gives up."""

    def __init__(self, tags: Tags, scanner: Scanner, call: CallWriter) -> None:
        self._tags = tags
        self._scanner = scanner
        self._call = call
        self._call_start = tags.name[0] or tags.wrapper
        self._key_character = re.compile(f"[^\n{tags.key[1][0]}]")
        self._quoted_keys: set[str] = set()  # arguments whose opening tag was read as part of another's value
        self._doubtful = False  # a closing tag was read as part of a value, or the call's own were missing

    def read(self) -> Reading[None]:
        self._call.begin((yield from self._name()))
        key = yield from self._next_key()
        while key != _END:
            key = yield from self._argument(key)
        if self._quoted_keys - self._call.given or (self._doubtful and not self._call.has_required()):
            raise MalformedError

    def _name(self) -> Reading[str]:
        """The start of a call, up to its first argument or its end."""
        scanner = self._scanner
        yield from scanner.take_after_space(self._tags.wrapper)
        yield from scanner.space()
        yield from scanner.expect(self._tags.name[0])
        name = yield from scanner.span(_NAME, 300)
        yield from scanner.expect(self._tags.name[1])
        yield from scanner.space()
        if not name or not (yield from scanner.peek(self._tags.key_tag, *self._tags.ends)):
            raise MalformedError
        return name

    def _key(self) -> Reading[str]:
        """The tags before a value."""
        scanner = self._scanner
        yield from scanner.space()
        yield from scanner.expect(self._tags.key_tag + self._tags.key[0])
        if not (key := (yield from scanner.span(self._key_character, 300))):
            raise MalformedError
        yield from scanner.expect(self._tags.key[1])
        if self._tags.value[0] and not (yield from scanner.take_after_space(self._tags.value[0])):
            yield from scanner.take(self._tags.separator)
        return key

    def _first_key(self) -> Reading[str]:
        yield from self._name()
        return (yield from self._key())

    def _following(self) -> Reading[str | None]:
        """What follows an argument: the next one's key, `_END`, or None if it is neither."""
        scanner = self._scanner
        yield from scanner.space()
        if (yield from scanner.peek(self._tags.key_tag)):
            return (yield from self._key())
        closed = False
        for end in self._tags.ends:
            closed |= bool((yield from scanner.take_after_space(end)))
        if closed or ((yield from scanner.peek(self._tags.wrapper)) and (yield from scanner.ahead(self._name()))):
            return _END
        if (yield from scanner.more()) or scanner.cut_off or self._doubtful:
            return None
        self._doubtful = True
        return _END

    def _next_key(self) -> Reading[str]:
        if (key := (yield from self._following())) is None:
            raise MalformedError
        return key

    def _argument(self, key: str) -> Reading[str]:
        """One value. Returns the next argument's key, or `_END`."""
        scanner = self._scanner
        parameter = self._call.claim(key)
        if "string" not in parameter.types and (yield from scanner.ahead(scanner.take_after_space(*BRACKETS))):
            self._call.open(key)
            yield from LiteralReader(scanner).value(self._call.write)
            yield from scanner.take_after_space(self._tags.value[1])
            return (yield from self._next_key())
        padded = bool((yield from scanner.take(self._tags.padding)))
        # A template gives even an empty string a line of its own.
        absent = padded and not parameter.required and (yield from scanner.peek(self._tags.value[1]))
        text = TextArgument(self._call, key, parameter, quoted=False)
        following = yield from self._text(text, padded=padded)
        if following != _END and "string" in parameter.types and not self._call.expects(following):
            raise MalformedError  # the model made up an argument, or else this value quotes both tags
        if text.length or not absent:
            text.close()
        return following

    def _text(self, text: TextArgument, *, padded: bool) -> Reading[str]:
        scanner = self._scanner
        tags = self._tags
        closing = tags.value[1]
        stops = (
            *(closing, tags.padding + closing),
            *(tags.key_tag, tags.separator + tags.key_tag),
            *(tags.ends[0], tags.separator + tags.ends[0]),
            self._call_start,
        )
        start = scanner.position
        quoted_calls = quoted_arguments = 0  # how many the value has opened and not closed
        while found := (yield from scanner.until(stops, text.write)):
            at = scanner.position
            tag = found.lstrip()
            in_line = padded and tag == found and at > start
            if tag == self._call_start:
                quoted_calls += bool((yield from scanner.ahead(self._first_key())))
            elif quoted_calls:
                quoted_calls -= tag == tags.ends[0]
            elif tag == closing:
                scanner.skip(len(found))
                if (key := (yield from self._after_closing(usual=not (in_line or quoted_arguments)))) is not None:
                    return key
                self._doubtful = True
                quoted_arguments = max(quoted_arguments - 1, 0)
            elif tag == tags.key_tag:
                if key := (yield from scanner.attempt(self._key())):
                    needed = self._call.parameter(key).required
                    if (yield from self._only_here(key)) and needed and not in_line:
                        self._check_repair(start, at)
                        return key
                    quoted_arguments += 1
            elif (yield from self._ends_reply()):
                self._check_repair(start, at)
                return _END
            scanner.position = at
            text.write(scanner.skip(len(found)))
        raise MalformedError

    def _after_closing(self, *, usual: bool) -> Reading[str | None]:
        """As `_following`, but None if the closing tag belongs to the value."""
        key = yield from self._following() if usual else self._scanner.attempt(self._following())
        if key == _END:
            return None if (yield from self._value_goes_on()) else _END
        if key and not usual and key not in self._quoted_keys - self._call.given:
            return key if (yield from self._only_here(key)) else None
        return key

    def _value_goes_on(self) -> Reading[bool]:
        """Whether the text after what looks like the call's end has a closing tag left over."""
        scanner = self._scanner
        tags = self._tags
        start = scanner.position
        opened = False
        while found := (yield from scanner.until((tags.value[1], tags.key_tag, self._call_start))):
            if found == self._call_start and (yield from scanner.ahead(self._name())):
                break
            scanner.skip(len(found))
            opened |= found == tags.key_tag
            if found == tags.value[1] and (
                yield from scanner.ahead(scanner.take_after_space(tags.key_tag, *tags.ends))
            ):
                if opened:  # it may as well close an argument of a malformed second call
                    raise MalformedError
                return True
        scanner.position = start
        return False

    def _only_here(self, key: str) -> Reading[bool]:
        """Whether an opening tag in an unusual place is the call's only one for an argument that may still come."""
        if key in self._quoted_keys or not self._call.expects(key):
            return False
        self._quoted_keys.add(key)
        return not (yield from self._scanner.ahead(self._finds(key)))

    def _finds(self, key: str) -> Reading[bool]:
        """Whether the argument follows some later closing tag, before the next call starts."""
        scanner = self._scanner
        closing = self._tags.value[1]
        while (yield from scanner.until((closing, self._call_start))) == closing:
            scanner.skip(len(closing))
            if (yield from scanner.ahead(self._key())) == key:
                return True
        return False

    def _ends_reply(self) -> Reading[bool]:
        """Whether all of the call's closing tags follow, and then nothing."""
        for end in self._tags.ends:
            if not (yield from self._scanner.take_after_space(end)):
                return False
        yield from self._scanner.space()
        return not (yield from self._scanner.more()) and not self._scanner.cut_off

    def _check_repair(self, start: int, end: int) -> None:
        """A value without its closing tag is taken, unless that tag may be misplaced, misspelt, or an empty line."""
        value = self._scanner.since(start)[: end - start]
        tags = (self._tags.value[1], self._tags.ends[0], self._call_start)
        if any(tag in value for tag in tags) or value.endswith("\n") or "</" in value.rpartition("\n")[2]:
            raise MalformedError
