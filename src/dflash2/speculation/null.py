"""A proposer that drafts nothing: the base for code that only observes a target or times it."""

from collections.abc import Sequence

from torch import Tensor

from dflash2.engine.contracts import BlockStorage, Draft, Request


class NullProposer:
    taps: tuple[int, ...] = ()
    storage: BlockStorage | None = None
    lookahead = 0

    def request_bytes(self, length: int) -> int:
        return 0

    def flush(self, request: Request, length: int) -> int:
        return length

    def propose(self, requests: Sequence[Request]) -> list[Draft]:
        return [Draft()] * len(requests)

    def open(self, request: Request) -> None: ...
    def observe(self, request: Request, features: Tensor) -> None: ...
    def timed(self, seconds: float) -> None: ...
    def close(self, request: Request) -> None: ...
