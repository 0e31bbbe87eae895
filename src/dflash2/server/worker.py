"""The engine's thread. Other threads hand it tickets, and hear of their passes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from dflash2.config.options import SamplingParams
from dflash2.core import Constraint
from dflash2.engine.engine import Engine, Update
from dflash2.replies import Piece, ReplyBuilder
from dflash2.sampling import Logprobs
from dflash2.server.metrics import Metrics

# Waking another thread takes a core from the kernels, so quick passes are reported several at a time.
_REPORT_SECONDS = 0.04


class Pass(NamedTuple):
    pieces: Sequence[Piece]
    logprobs: Sequence[Logprobs]
    drafted: int
    cached: int
    time: float


@dataclass(eq=False)
class Ticket:
    """One reply to be written. `report` is called on the engine's thread."""

    prompt: Sequence[int]
    params: SamplingParams
    builder: ReplyBuilder
    report: Callable[[list[Pass] | Exception], object]
    constraint: Constraint | None = None
    logprobs: int | None = None
    speculate: bool = True
    request_id: int = field(default=-1, init=False)
    unreported: list[Pass] = field(default_factory=list, init=False)
    reported_at: float | None = field(default=None, init=False)


class Worker:
    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self._engine, self._metrics = engine, metrics
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._tickets: dict[int, Ticket] = {}

    def submit(self, ticket: Ticket) -> None:
        self._inbox.put(partial(self._submit, ticket))

    def cancel(self, ticket: Ticket) -> None:
        """A ticket that has ended is ignored."""
        self._inbox.put(partial(self._cancel, ticket))

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        """Call this on the thread that loaded the model: every thread that computes gets an OpenMP team."""
        while True:
            self._metrics.running.set(running := self._engine.running)
            self._metrics.waiting.set(len(self._tickets) - running)
            if self._tickets and self._inbox.empty():
                for update in self._engine.step():
                    self._record(self._tickets[update.request_id], update)
            elif task := self._inbox.get():
                task()
            else:
                return

    def _submit(self, ticket: Ticket) -> None:
        try:
            ticket.request_id = self._engine.submit(
                ticket.prompt,
                ticket.params,
                ticket.builder.stops_at,
                partial(self._fail, ticket),
                constraint=ticket.constraint,
                logprobs=ticket.logprobs,
                speculate=ticket.speculate,
            )
        except Exception as error:
            self._fail(ticket, error)
        else:
            self._tickets[ticket.request_id] = ticket

    def _cancel(self, ticket: Ticket) -> None:
        if self._tickets.pop(ticket.request_id, None):
            self._engine.cancel(ticket.request_id)
            self._metrics.replies.labels("abandoned").inc()

    def _fail(self, ticket: Ticket, error: Exception) -> None:
        self._tickets.pop(ticket.request_id, None)
        self._metrics.replies.labels("error").inc()
        ticket.report(error)

    def _record(self, ticket: Ticket, update: Update) -> None:
        now = time.perf_counter()
        ticket.builder.add(update)
        pieces = [ticket.builder.pieces.popleft() for _ in update.tokens]
        ticket.unreported.append(Pass(pieces, update.logprobs, update.drafted, update.cached, now))
        self._metrics.record_pass(update, prefill=ticket.reported_at is None)
        if reply := pieces[-1].reply:
            del self._tickets[update.request_id]
            self._metrics.record_reply(reply.finish_reason, reply.stats)
        if reply or ticket.reported_at is None or now - ticket.reported_at >= _REPORT_SECONDS:
            ticket.report(ticket.unreported)
            ticket.unreported, ticket.reported_at = [], now
