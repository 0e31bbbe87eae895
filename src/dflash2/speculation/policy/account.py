"""The exploration rule: each optional piece of work has an account of time, and runs while that is not overdrawn."""

from dflash2.speculation import tuning


class TimeAccount:
    """Work that saves more time than it takes stays in credit, and runs in every pass.

    Other work is soon overdrawn. It is tried again once a small allowance has repaid its loss, so the less it lost,
    the sooner that is. `trust`, from 0 to 1, scales the balance that it starts with.
    """

    def __init__(self, trust: float = 1) -> None:
        self._trust = trust
        self._seconds: float | None = None  # unknown until the work has run once
        self._cost = 0.0

    def allows(self, pass_seconds: float) -> bool:
        """Whether to do the work in this pass. Ask once in each pass."""
        if self._seconds is None or self._seconds >= 0:
            return True
        self._seconds += tuning.RETRY_SHARE * pass_seconds
        return False

    def settle(self, saved: float, cost: float) -> None:
        """Book one run, which took `cost` seconds and is expected to save `saved`."""
        self._cost = cost
        balance = self._trust * tuning.INITIAL_BALANCE * cost if self._seconds is None else self._seconds
        self._seconds = min(balance + saved - cost, tuning.MAX_BALANCE * cost)

    def correct(self, saved: float) -> None:
        """Book the difference between a run's outcome and what was expected. Misses overdraw by one run at most."""
        if self._seconds is not None:
            self._seconds = max(self._seconds + tuning.OUTCOME_WEIGHT * saved, min(self._seconds, -self._cost))


class Credibility:
    """Compares how often the drafter's first token is accepted with how often it was expected to be.

    The acceptance model takes several requests to learn that a drafter is useless. This takes a few passes.
    """

    def __init__(self) -> None:
        self._accepted = self._expected = 0.0

    @property
    def value(self) -> float:
        """The share of the drafter's expected tokens to count on."""
        return min(1.0, (tuning.CREDIBLE_SHORTFALL * self._accepted + 1) / (self._expected + 1))

    def learn(self, error: float) -> None:
        """`error` is one outcome, 0 or 1, minus its predicted probability."""
        accepted = error > 0
        self._accepted = tuning.CREDIBILITY_DECAY * self._accepted + accepted
        self._expected = tuning.CREDIBILITY_DECAY * self._expected + accepted - error
