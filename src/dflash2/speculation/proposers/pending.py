"""A queue of the target's hidden states that a drafter has not processed yet."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor


def concatenate(pieces: Sequence[Tensor]) -> Tensor:
    """Like `torch.cat`, but a lone piece is not copied."""
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))


class PendingStates:
    """One request's [rows, taps * hidden] states, oldest first."""

    def __init__(self) -> None:
        self.rows = 0
        self._pieces: deque[Tensor] = deque()

    def append(self, states: Tensor) -> None:
        """They are a view of a whole pass's states, so they are copied if they have to wait behind others."""
        self._pieces.append(states.clone() if self._pieces and states.stride(0) else states)
        self.rows += states.shape[0]

    def pop(self, rows: int) -> Tensor:
        """Remove and return the oldest `rows`."""
        self.rows -= rows
        taken = []
        while rows:
            piece = self._pieces.popleft()
            if piece.shape[0] > rows:
                self._pieces.appendleft(piece[rows:])
                piece = piece[:rows]
            taken.append(piece)
            rows -= piece.shape[0]
        return concatenate(taken)
