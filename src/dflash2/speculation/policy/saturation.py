"""When a batch leaves no arithmetic to spare, even looking for guesses costs more than most of them bring."""

from collections.abc import Sequence

from dflash2.core import Request
from dflash2.speculation.policy.cost_model import CostModel

COPYING_MATCH = 8  # in a crowd, only a request with a match this long is planned
LEAST_GAIN = 1.06  # and a smaller promise is not kept: the few that run ahead only leave the rest a thinner batch

_LEAST_REQUESTS = 4
# The chance that a guess must need to pay for its row: for a crowd to form, and to last while any of its requests do.
# It lasts longer because the drafter has missed their text.
_FORMING, _LASTING = 0.6, 0.3
_GLANCE_EVERY = 12  # passes; in between, only the requests that were copying are looked at
_WIDE_EVERY, _WIDE_AT = 1024, 3  # passes that could be timed


class Crowd:
    def __init__(self) -> None:
        self._members: set[int] = set()  # slots
        self._expected: set[int] = set()  # the slots that still read their prompts
        self._reading = False  # if none of them did in a pass, they have all ended early
        self._size = self._passes = self._timed = 0

    @property
    def glancing(self) -> bool:
        """Whether this pass looks at every request."""
        return not self._passes % _GLANCE_EVERY

    @property
    def wants_wide_pass(self) -> bool:
        """Whether to double the rows with any guesses at all. Nothing else would show that rows are cheap."""
        return self._timed % _WIDE_EVERY == _WIDE_AT

    @property
    def proven(self) -> bool:
        """Whether a wide pass has been timed, so that the verdict rests on more than the usual curve."""
        return self._timed > _WIDE_AT

    @property
    def expecting(self) -> bool:
        return bool(self._expected)

    def expect(self, request: Request) -> None:
        self._expected.add(request.slot)
        self._reading = True

    def notice(self, request: Request) -> None:
        """A pass held rows of this request."""
        self._reading |= request.slot in self._expected

    def forget(self, slot: int) -> None:
        self._members.discard(slot)
        self._expected.discard(slot)

    def judge(self, requests: Sequence[Request], costs: CostModel) -> bool:
        """Whether the requests of the next pass are a crowd, counting those that are about to join them."""
        slots = {request.slot for request in requests}
        self._expected, self._reading = self._expected - slots if self._reading else set(), False
        self._size, self._passes = len(slots), self._passes + 1
        if (size := len(slots) + len(self._expected)) < _LEAST_REQUESTS:
            return False
        if (break_even := costs.break_even(size)) > _FORMING:
            self._members |= slots
        elif break_even <= _LASTING:
            self._members, self._timed = set(), 0  # a later crowd must prove itself with a wide pass
        return not self._members.isdisjoint(slots)

    def worth_timing(self, rows: int) -> bool:
        """Most of a crowd's passes are alike, and learning from one takes time too."""
        self._timed += 1
        return rows > self._size or self.glancing or self._timed % _WIDE_EVERY <= _WIDE_AT
