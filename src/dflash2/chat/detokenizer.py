"""Incremental detokenization: a reply's text, released token by token as soon as it is certain."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MAX_CHARACTER_TOKENS = 4  # UTF-8 takes at most four bytes


class Detokenizer:
    """Holds back half a character, and anything that may turn out to begin a stop string."""

    def __init__(self, decode: Callable[[Sequence[int]], str], stops: Sequence[str], after: Sequence[int] = ()) -> None:
        """If the text continues `after` some tokens, it keeps the leading space that SentencePiece would strip."""
        self.stop_string: str | None = None  # the one that was found
        self._decode = decode
        self._stops = stops
        # How a token decodes can depend on those before it, so the window starts with tokens that are decoded already.
        self._window: list[int] = list(after)
        self._decoded_tokens = len(after)
        self._held = ""  # whole characters that may be the start of a stop string
        self._incomplete = ""  # text that ends in half a character

    def push(self, token: int, *, may_stop: bool = True) -> str:
        """The text that this token releases. Without `may_stop`, a stop string that it completes is ordinary text."""
        self._add(token)
        text = self._held + self._incomplete.rstrip(_INCOMPLETE)
        if may_stop and (found := [(text.index(stop), stop) for stop in self._stops if stop in text]):
            end, self.stop_string = min(found)
            self._held = self._incomplete = ""
            return text[:end]
        cut = next((at for at in range(len(self._held)) if self._begins_stop(self._held[at:])), len(self._held))
        released = self._held[:cut]
        self._held = self._held[cut:]
        return released

    def flush(self) -> str:
        """What is still held when the reply ends."""
        return self._held + self._incomplete

    def _add(self, token: int) -> None:
        """The window stays short whatever the tokens are, so each takes constant time."""
        window = self._window
        window.append(token)
        start = len(self._decode(window[: self._decoded_tokens]))
        new = self._decode(window)[start:]
        if new and not new.endswith(_INCOMPLETE):
            self._advance(len(window), new, len(new))
        elif new == self._incomplete and not self._decode([token, token]):  # alone, a space may be stripped
            window.pop()  # a special token that is not shown
        elif len(window) - self._decoded_tokens < 3 * _MAX_CHARACTER_TOKENS:
            self._incomplete = new
        else:
            # U+FFFD that is followed by this many tokens is no half of a character. SentencePiece turns a whole run
            # of bytes into U+FFFD if it ends inside a character, so cut where the text is shortest.
            last = len(window) - _MAX_CHARACTER_TOKENS
            lengths = {end: len(self._decode(window[:end])) for end in range(last, last - _MAX_CHARACTER_TOKENS, -1)}
            end = min(lengths, key=lengths.__getitem__)
            self._advance(end, new, lengths[end] - start)

    def _advance(self, end: int, new: str, certain: int) -> None:
        """The window's tokens up to `end` are decoded, and gave the first `certain` characters of `new`."""
        del self._window[: self._decoded_tokens]
        self._decoded_tokens = end - self._decoded_tokens
        self._held += new[:certain]
        self._incomplete = new[certain:]

    def _begins_stop(self, text: str) -> bool:
        return any(len(text) < len(stop) and stop.startswith(text) for stop in self._stops)
