"""A proposer that drafts nothing: the base for code that only observes a target or times it."""

from collections.abc import Sequence

from torch import Tensor

from dflash2.core import Draft, Request


class NullProposer:
    taps: tuple[int, ...] = ()

    def propose(self, requests: Sequence[Request]) -> list[Draft]:
        return [Draft()] * len(requests)

    def open(self, request: Request) -> None: ...
    def rewind(self, request: Request, length: int) -> None: ...
    def observe(self, request: Request, features: Tensor) -> None: ...
    def timed(self, seconds: float) -> None: ...
    def close(self, request: Request) -> None: ...
