"""A run's progress through its budget of time or tokens, and whether a signal has asked it to stop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dflash2.config.training import TrainSettings

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Budget:
    def __init__(self, settings: TrainSettings, started: float) -> None:
        self._tokens = settings.tokens
        self._started = started
        self.seconds = settings.minutes * 60 if settings.minutes else float("inf")
        self.reserve = 0.0  # the seconds kept back for the measurements after the last step
        self.interrupted = False
        self.phase = "Loading the model"
        self.trained_tokens = 0.0

    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def resume(self, elapsed: float) -> None:
        """Set the clock to a checkpoint's time, so that reloading and refilling the buffer cost no budget."""
        self._started = time.monotonic() - elapsed

    def progress(self, seconds: float) -> float:
        """Of training at that time: from 0 to 1, and beyond once the budget is spent."""
        if self._tokens is not None:
            return self.trained_tokens / self._tokens if self._tokens else 1
        return seconds / max(self.seconds - self.reserve, self.seconds / 2)

    def status(self) -> tuple[str, float]:
        """The phase and the time left, and the share of the run that is done."""
        elapsed = self.elapsed()
        done = min(1, elapsed / self.seconds if self._tokens is None else self.progress(elapsed))
        if not done and self._tokens:
            return f"{self.phase}, {self._tokens:,} tokens left", 0
        if self._tokens == 0:
            return self.phase, done
        left = max(0, self.seconds - elapsed) if self._tokens is None else elapsed * (1 / done - 1)
        return f"{self.phase}, {left / 60:.1f} minutes left", done

    def deadline(self, share: float) -> Callable[[], bool]:
        """A function that is true once this share of the time budget has passed from now, or the run is to stop."""
        end = self.elapsed() + share * self.seconds
        return lambda: self.interrupted or self.elapsed() > end

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM only set `interrupted`, so that the run stops where it can save. A second Ctrl-C raises.

        A `KeyboardInterrupt` may also land in a finalizer, where Python prints its traceback and carries on.
        """

        def interrupt(number: int, frame: object) -> None:
            if self.interrupted and number == signal.SIGINT:
                raise KeyboardInterrupt
            self.interrupted = True

        on_main_thread = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, interrupt) for number in _SIGNALS if on_main_thread}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
