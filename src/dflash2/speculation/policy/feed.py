"""A drafter's context may have gaps, where nobody paid for the target's states. Zeros keep the rest in its place."""

from torch import Tensor

from dflash2.core import Request
from dflash2.speculation.drafters.base import LatticeProposer

_BLANK_ROWS = 96


class Feed:
    """Passes the target's states on to a drafter."""

    def __init__(self, drafter: LatticeProposer) -> None:
        self._drafter = drafter
        self._rows: dict[int, int] = {}  # that the drafter has, by slot
        self._paused: set[int] = set()
        self._blank: Tensor | None = None

    def open(self, request: Request) -> None:
        self._drafter.open(request)
        self._rows[request.slot] = 0

    def rewind(self, request: Request, length: int) -> None:
        kept = min(length, self._rows[request.slot])
        self._drafter.rewind(request, kept)
        self._rows[request.slot] = kept
        self._fill(request, length)

    def observe(self, request: Request, features: Tensor) -> None:
        if self._blank is None:
            self._blank = features.new_zeros(_BLANK_ROWS, features.shape[1])
        if request.slot not in self._paused:
            self._drafter.observe(request, features)
            self._rows[request.slot] += features.shape[0]

    def pause(self, request: Request) -> None:
        """Its prompt must have been read."""
        self._paused.add(request.slot)

    def resume(self, request: Request) -> None:
        self._fill(request, len(request.tokens) - 1)

    def close(self, request: Request) -> None:
        self._drafter.close(request)
        self._rows.pop(request.slot, None)
        self._paused.discard(request.slot)

    def _fill(self, request: Request, length: int) -> None:
        self._paused.discard(request.slot)
        while self._blank is not None and (missing := length - self._rows[request.slot]) > 0:
            self.observe(request, self._blank[:missing])
