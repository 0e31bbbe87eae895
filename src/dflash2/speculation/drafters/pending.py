"""A queue of the target's hidden states that a drafter has not processed yet."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor


def concatenate(pieces: Sequence[Tensor]) -> Tensor:
    """Like `torch.cat`, but a lone piece is not copied."""
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))


class PendingStates:
    """One request's [rows, taps * hidden] states, oldest first. Appending copies nothing."""

    def __init__(self) -> None:
        self.rows = 0
        self._pieces: deque[Tensor] = deque()

    def append(self, states: Tensor) -> None:
        self._pieces.append(states)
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

    def truncate(self, rows: int) -> None:
        """Keep at most the oldest `rows`."""
        while self.rows > rows:
            piece = self._pieces.pop()
            self.rows -= piece.shape[0]
            if self.rows < rows:
                self.append(piece[: rows - self.rows])
