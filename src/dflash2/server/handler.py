"""One request from its body to the end of its response, whole or streamed."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from dflash2.api.base import Body, GenerationRequest, ResponseWriter
from dflash2.api.choices import Choice, Delta
from dflash2.api.errors import ApiError
from dflash2.config.serving import BENCHMARK_HEADER
from dflash2.runner.generation import Progress
from dflash2.server.guard import KEY_SALT, read_body
from dflash2.server.request_log import log_replies
from dflash2.server.service import Service

_QUIET_SECONDS = 10  # a long prompt or call streams nothing, and clients give up on silence
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

# A choice's progress, a failure, or None when the stream has been silent for too long.
_Event = tuple[Choice, Progress] | Exception | None


class Handler(Response):
    def __init__(self, service: Service, body_type: type[Body]) -> None:
        super().__init__()
        self._service = service
        self._body_type = body_type
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[_Event] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        http = Request(scope, receive)
        benchmark = BENCHMARK_HEADER in http.headers
        with service.admission.take(1):
            request, writer = await asyncio.to_thread(self._prepare, await read_body(http), scope[KEY_SALT], benchmark)
        await self._respond(writer, scope, receive, send, partial(log_replies, scope["path"], writer.choices))
        if service.traffic and not benchmark:
            await asyncio.to_thread(service.record, request, [choice.generation for choice in writer.choices])

    async def _respond(
        self, writer: ResponseWriter[Body], scope: Scope, receive: Receive, send: Send, log: Callable[..., None]
    ) -> None:
        service = self._service
        with service.admission.take(len(writer.choices)), contextlib.ExitStack() as cleanup:
            cleanup.callback(asyncio.create_task(self._watch_client(receive)).cancel)
            for choice in writer.choices:
                cleanup.callback(service.worker.cancel, choice.generation)
                service.worker.submit(choice.generation, partial(self._deliver, choice))
            try:
                if writer.body.stream:
                    await self._stream(writer, send, log)
                    return
                while not writer.finished:
                    await self._next_delta()
            except ClientDisconnect:
                log()
                raise
        body = await asyncio.to_thread(lambda: json.dumps(writer.whole()))
        log()
        await Response(body, media_type="application/json")(scope, receive, send)

    def _prepare(self, raw: bytes, key_salt: str, benchmark: bool) -> tuple[GenerationRequest, ResponseWriter[Body]]:
        service = self._service
        body = self._body_type.parse(raw, service.settings.ignored)
        request = replace(body.request(service.model), cache_salt=key_salt + body.cache_salt, benchmark=benchmark)
        service.admission.check_size(len(request.inputs) * request.n)  # before any prompt is tokenized
        return request, body.writer(
            service.model, [Choice(*numbered) for numbered in enumerate(service.prepare(request))]
        )

    def _deliver(self, choice: Choice, progress: Progress | Exception) -> None:
        """Called on the engine's thread."""
        event = progress if isinstance(progress, Exception) else (choice, progress)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def _watch_client(self, receive: Receive) -> None:
        while True:
            try:
                async with asyncio.timeout(_QUIET_SECONDS):
                    if (await receive())["type"] == "http.disconnect":
                        return self._events.put_nowait(ClientDisconnect())
            except TimeoutError:
                self._events.put_nowait(None)

    async def _next_delta(self) -> Delta | None:
        event = await self._events.get()
        if isinstance(event, Exception):
            raise event
        if event is None:
            return None
        choice, progress = event
        return choice.add(progress)

    async def _stream(self, writer: ResponseWriter[Body], send: Send, log: Callable[..., None]) -> None:
        async def write(events: Iterable[str], *, last: bool = False) -> None:
            if (body := "".join(events).encode()) or last:
                await send({"type": "http.response.body", "body": body, "more_body": not last})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await write(writer.opening())
            while not writer.finished:
                delta = await self._next_delta()
                events = writer.events(delta) if delta else writer.keep_alive()
                if delta and delta.outputs[0].update.prompt_logprobs:  # megabytes, which would stall other streams
                    events = await asyncio.to_thread(list, events)
                await write(events)
            log()
            await write(writer.closing(), last=True)
        except ClientDisconnect:
            raise
        except Exception as error:
            failure = ApiError.of(error)
            self._service.metrics.errors.labels(failure.status).inc()
            log(error=failure)
            await write(writer.failure(failure), last=True)
