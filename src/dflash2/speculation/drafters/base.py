"""What every drafting network shares: it offers a lattice, and a walk through that is its draft."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from dflash2.core import Draft, Request
from dflash2.errors import notices
from dflash2.models.drafter import Lattice
from dflash2.speculation.drafters.select_path import HostLattice, walk


class LatticeProposer(ABC):
    def __init__(self, taps: tuple[int, ...], *, rejection: bool) -> None:
        self.taps, self._rejection = taps, rejection
        self._warned = False

    @abstractmethod
    def open(self, request: Request) -> None: ...

    @abstractmethod
    def rewind(self, request: Request, length: int) -> None: ...

    @abstractmethod
    def observe(self, request: Request, features: Tensor) -> None: ...

    @abstractmethod
    def lattice(self, requests: Sequence[Request]) -> Lattice:
        """What may follow each request's newest token. It leaves nothing behind."""

    @abstractmethod
    def close(self, request: Request) -> None: ...

    def propose(self, requests: Sequence[Request]) -> list[Draft]:
        pairs = zip(requests, self.paths(requests) if requests else (), strict=True)
        return [walk(request, paths, rejection=self._rejection) if paths else Draft() for request, paths in pairs]

    def timed(self, seconds: float) -> None:  # noqa: B027 (not abstract)
        """Its drafts do not depend on what they cost."""

    def paths(self, requests: Sequence[Request]) -> list[HostLattice | None]:
        """Each request's lattice, unless its scores are not finite."""
        candidates, scores = (each.cpu().numpy() for each in self.lattice(requests))
        found = [
            HostLattice(*own) if np.isfinite(own[1]).all() else None for own in zip(candidates, scores, strict=True)
        ]
        if not all(found) and not self._warned:
            notices.warning("The drafter gave scores that are not finite, so those drafts are skipped.")
            self._warned = True
        return found
