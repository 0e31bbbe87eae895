"""One request from its body to the end of its answer, whole or streamed."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Iterable

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from dflash2.server.apis.base import Body, ResponseWriter
from dflash2.server.choices import Choice, Delta
from dflash2.server.errors import ApiError
from dflash2.server.guard import read_body
from dflash2.server.service import Service
from dflash2.server.worker import Pass, Ticket

_QUIET_SECONDS = 10  # a long prompt or call streams nothing, and clients give up on silence
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

_News = tuple[Choice, list[Pass]] | Exception | None


class Handler(Response):
    def __init__(self, service: Service, kind: type[Body]) -> None:
        super().__init__()
        self._service, self._kind = service, kind
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[_News] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        with service.places.take(1):
            writer, tickets = await asyncio.to_thread(self._prepare, await read_body(Request(scope, receive)))
        with service.places.take(len(tickets)), contextlib.ExitStack() as cleanup:
            cleanup.callback(asyncio.create_task(self._watch(receive)).cancel)
            for ticket in tickets:
                cleanup.callback(service.worker.cancel, ticket)
                service.worker.submit(ticket)
            if writer.body.stream:
                await self._stream(writer, send)
                return
            while not writer.finished:
                await self._hear(lambda _: ())
        await Response(json.dumps(writer.whole()), media_type="application/json")(scope, receive, send)

    def _prepare(self, raw: bytes) -> tuple[ResponseWriter[Body], list[Ticket]]:
        body = self._kind.parse(raw, self._service.settings.ignored)
        choices, tickets = zip(*self._service.tickets(body.order(self._service), self._report), strict=True)
        return body.writer(self._service, choices), list(tickets)

    def _report(self, choice: Choice, news: list[Pass] | Exception) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(
                self._news.put_nowait, news if isinstance(news, Exception) else (choice, news)
            )

    async def _watch(self, receive: Receive) -> None:
        while True:
            try:
                async with asyncio.timeout(_QUIET_SECONDS):
                    if (await receive())["type"] == "http.disconnect":
                        return self._news.put_nowait(ClientDisconnect())
            except TimeoutError:
                self._news.put_nowait(None)

    async def _hear(self, events: Callable[[Delta], Iterable[str]]) -> Iterable[str]:
        news = await self._news.get()
        if isinstance(news, Exception):
            raise news
        return events(news[0].add(news[1])) if news else [": working\n\n"]

    async def _stream(self, writer: ResponseWriter[Body], send: Send) -> None:
        async def write(events: Iterable[str], *, last: bool = False) -> None:
            if (body := "".join(events).encode()) or last:
                await send({"type": "http.response.body", "body": body, "more_body": not last})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await write(writer.opening())
            while not writer.finished:
                await write(await self._hear(writer.events))
            await write(writer.closing(), last=True)
        except ClientDisconnect:
            raise
        except Exception as error:
            failure = ApiError.of(error)
            self._service.metrics.errors.labels(failure.status).inc()
            await write(writer.failure(failure), last=True)
