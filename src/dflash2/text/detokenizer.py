"""Incremental detokenization: a reply's text, released token by token as soon as it is certain."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Holds back half a character, and anything that may turn out to begin a stop string."""

    def __init__(self, decode: Callable[[Sequence[int]], str], stops: Sequence[str]) -> None:
        self.stop_string: str | None = None  # the one that was found
        self._decode = decode
        self._stops = stops
        # How a token decodes can depend on those before it, so the window starts with tokens that are decoded already.
        self._window: list[int] = []
        self._decoded_tokens = 0
        self._held = ""  # whole characters that may be the start of a stop string
        self._incomplete = ""  # text that ends in half a character

    def push(self, token: int, *, may_stop: bool = True) -> str:
        """The text that this token releases. Without `may_stop`, a stop string that it completes is ordinary text."""
        self._window.append(token)
        new = self._decode(self._window)[len(self._decode(self._window[: self._decoded_tokens])) :]
        if new and not new.endswith(_INCOMPLETE):
            del self._window[: self._decoded_tokens]
            self._decoded_tokens = len(self._window)
            self._held += new
            self._incomplete = ""
        else:
            self._incomplete = new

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

    def _begins_stop(self, text: str) -> bool:
        return any(len(text) < len(stop) and stop.startswith(text) for stop in self._stops)
