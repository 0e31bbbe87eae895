"""A reply's text, released token by token as soon as it is certain."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Holds back half a character, and anything that may turn out to begin a stop string."""

    def __init__(self, decode: Callable[[Sequence[int]], str], stops: Sequence[str]) -> None:
        self._decode, self._stops = decode, stops
        self.stopped_by: str | None = None
        # How a token decodes can depend on those before it, so the last settled ones stay in the window.
        self._window: list[int] = []
        self._settled = 0
        self._held = ""  # settled, but perhaps the start of a stop string
        self._unsettled = ""

    @property
    def stopped(self) -> bool:
        return self.stopped_by is not None

    def push(self, token: int) -> str:
        """The text that this token releases."""
        self._window.append(token)
        new = self._decode(self._window)[len(self._decode(self._window[: self._settled])) :]
        if new and not new.endswith(_INCOMPLETE):
            del self._window[: self._settled]
            self._settled, self._held, self._unsettled = len(self._window), self._held + new, ""
        else:
            self._unsettled = new

        text = self._held + self._unsettled.rstrip(_INCOMPLETE)
        if found := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            (end, self.stopped_by), self._held, self._unsettled = min(found), "", ""
            return text[:end]
        held = self._held
        starts = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops))
        cut = next(starts, len(held))
        self._held = held[cut:]
        return held[:cut]

    def flush(self) -> str:
        """What is still held when the reply ends."""
        return self._held + self._unsettled
