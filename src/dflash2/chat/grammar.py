"""Grammars in llguidance's Lark dialect, and the tokens that they allow."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dflash2.chat.schemas import Schema, listed, properties, rewritten, step_allowance
from dflash2.chat.tokenizer import Tokenizer
from dflash2.errors import DFlash2Error, first_line

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_SCHEMA_DEPTH = 32
MAX_SCHEMA_LENGTH = 1 << 17
_MAX_GRAMMAR_LENGTH = 1 << 21
_MAX_SCHEMA_STEPS = 1 << 15
_MAX_GRAMMAR_SYMBOLS = 100_000  # llguidance's default lets it fill 400 MB and then panic
# llguidance's time for a schema of n properties grows as n * (n + 1000). This allows 2,000 in one, or 5,000 in many.
_MAX_PROPERTY_COST = 6_010_000
_PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}
_ANYTHING = "/(?s:.*)/"
# Where any amount of white space is legal, small models write nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Vocabulary:
    """A tokenizer as llguidance needs it, which takes about a second to build."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: Collection[int]) -> None:
        import llguidance  # only a request with a grammar needs it

        self.size = size
        try:
            self.tokens = llguidance.LLTokenizer(
                tokenizer.to_json(), max(size, tokenizer.size), sorted(end_tokens) or None
            )
        except ValueError as error:
            raise DFlash2Error(
                f"Schemas, forced tools and logprobs need a byte-level tokenizer, and this model's is not one "
                f"({first_line(error)}). Leave them out."
            ) from None
        added = tokenizer.added_tokens.items()
        self.markers = {text: token for text, token in added if self.tokens.is_special_token(token)}

    def token_bytes(self, token: int) -> bytes:
        return self.tokens.decode_bytes([token])


class Matcher:
    """Where one reply stands in a grammar."""

    def __init__(self, matcher: "LLMatcher", size: int) -> None:
        self._matcher = matcher
        self._size = size
        self._check()

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._size)

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = first_line(ValueError(re.sub(r"^at \d+\(\d+\): ", "", self._matcher.get_error())))
            raise DFlash2Error(f"The JSON schema cannot be enforced: {cause}. Correct or simplify it.")


class Grammar:
    """Collects rules. Each method gives an expression for use in others."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.steps_left = step_allowance(_MAX_SCHEMA_STEPS)  # for listing the alternatives of all its schemas
        self._vocabulary = vocabulary
        self._rules: list[str] = []
        self._length = 0
        self._property_cost = 0
        self._named: dict[str, str] = {}

    def matcher(self, start: str) -> Matcher:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(max_grammar_size=_MAX_GRAMMAR_SYMBOLS)
        source = LLMatcher.grammar_from_lark("\n".join([f"start: {start}", *self._rules]))
        return Matcher(LLMatcher(self._vocabulary.tokens, source, log_level=0, limits=limits), self._vocabulary.size)

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._length = self._length + len(body)
        if self._length > _MAX_GRAMMAR_LENGTH:
            raise DFlash2Error("The schemas are too large to enforce together. Give fewer or smaller ones.")
        self._rules.append(f"{name}{options}: {body}")
        return name

    def named(self, key: str, body: Callable[[], str]) -> str:
        """One rule for each key, which its own body may use."""
        if key not in self._named:
            self._named[key] = name = f"named_{len(self._named)}"
            rule = self.rule(body())
            self._rules.append(f"{name}: {rule}")
        return self._named[key]

    def either(self, *choices: str) -> str:
        return self.rule(" | ".join(choices))

    def literal(self, text: str) -> str:
        """Exactly this text, in which a marker that has a token of its own is that token."""
        markers = self._vocabulary.markers
        pieces = [""]
        for piece in re.split(r"(<[^<>]*>|\[/?[A-Z_]+\])", text):
            if piece in markers:
                pieces += [piece, ""]
            else:
                pieces[-1] += piece
        return " ".join(f"<[{markers[p]}]>" if p in markers else _quoted(p) for p in pieces if p)

    def without(self, marker: str, text: str = _ANYTHING, *, max_tokens: int | None = None) -> str:
        """Text that does not spell `marker`, in at most `max_tokens` tokens."""
        name = f"TEXT_{len(self._rules)}"
        self._rules.append(f"{name}: {text} & ~({_ANYTHING} {_quoted(marker)} {_ANYTHING})")
        return self.rule(name, f"[max_tokens={max_tokens}]" if max_tokens else "")

    def through(self, closing: str, text: str = _ANYTHING, *, max_tokens: int | None = None) -> str:
        """Text up to the first `closing`, and the closing."""
        if (marker := closing.rstrip("\n")) in self._vocabulary.markers:
            return f"{self.without(marker, text, max_tokens=max_tokens)} {self.literal(closing)}"
        return self.rule(f"{text} {_quoted(closing)}", "[lazy]")

    def json(self, schema: Schema, *, strict: bool) -> str:
        """Without `strict`, what cannot be enforced is left free: a keyword, a pattern, or else all but the type."""
        count = 1 + _count_properties(schema)
        self._property_cost += count * (count + 1000)
        if self._property_cost > _MAX_PROPERTY_COST:
            raise DFlash2Error(
                "The schemas have too many properties to enforce. Give at most 2,000 in one, and 5,000 in all."
            )
        schema = _closed(schema)
        if not strict and not _compiles(schema):
            relaxed = rewritten(schema, _without_unenforceable_patterns)
            schema = relaxed if _compiles(relaxed) else {"type": schema["type"]} if "type" in schema else {}
        return self.rule(_json_expression(schema, strict=strict))


def check_schema(schema: Schema, name: str) -> None:
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, Mapping) else node))
        level = [child for child in children if isinstance(child, Mapping | list)]
    if level:
        raise DFlash2Error(f"The schema of {name} nests deeper than {MAX_SCHEMA_DEPTH} levels. Flatten it with $defs.")
    try:
        length = len(json.dumps(schema))
    except TypeError as error:
        raise DFlash2Error(f"The schema of {name} is not JSON ({first_line(error)}). Use dicts and lists.") from None
    if length > MAX_SCHEMA_LENGTH:
        raise DFlash2Error(f"The schema of {name} is longer than {MAX_SCHEMA_LENGTH:,} characters. Shorten it.")


def _count_properties(schema: Schema) -> int:
    counts = []

    def count(part: Schema) -> Schema:
        counts.append(len({*properties(part), *map(str, listed(part, "required"))}))
        return part

    rewritten(schema, count)
    return sum(counts)


def _json_expression(schema: Schema, *, strict: bool) -> str:
    options = _SPACING | {"lenient": not strict, "coerce_one_of": not strict}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def _compiles(schema: Schema) -> bool:
    from llguidance import LLMatcher

    source = LLMatcher.grammar_from_lark(f"start: {_json_expression(schema, strict=False)}")
    return not LLMatcher.validate_grammar_with_warnings(source)[0]


def _without_unenforceable_patterns(schema: dict[str, Any]) -> Schema:
    """llguidance's regular expressions have no lookaround and no backreferences."""
    if "pattern" in schema and not _compiles({"type": "string", "pattern": schema["pattern"]}):
        del schema["pattern"]
    if "patternProperties" in schema:
        patterns = schema["patternProperties"]
        if not isinstance(patterns, dict) or not _compiles({"patternProperties": dict.fromkeys(patterns, True)}):
            del schema["patternProperties"]
            schema["additionalProperties"] = True
    return schema


def _closed(schema: Schema) -> Schema:
    """A plain list of properties allows others too, and a small model then invents them."""
    declared = schema.get("properties")
    required = schema.get("required", [])
    if schema.keys() <= _PLAIN_OBJECT and isinstance(declared, dict) and isinstance(required, list):
        return {**schema, "additionalProperties": any(str(name) not in declared for name in required)}
    return schema


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
