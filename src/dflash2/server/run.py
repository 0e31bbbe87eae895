"""A server's life: take the port, load, serve, and drain."""

import asyncio
import gc
import ipaddress
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from dflash2.config.options import ModelOptions, Speculation
from dflash2.config.serving import ServeSettings
from dflash2.errors import DFlash2Error, first_line, notices
from dflash2.loader.model import LoadedModel, load_model
from dflash2.server.app import build_app
from dflash2.server.service import Learning, Service

DRAIN_SECONDS = 120


class _DrainingServer(uvicorn.Server):
    """Ends a drain by closing the connections. uvicorn would cancel their tasks, and log a traceback for each."""

    drop_connections = False

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = time.monotonic() + DRAIN_SECONDS
        draining = asyncio.create_task(super().shutdown(sockets))
        while not draining.done():
            if self.drop_connections or time.monotonic() > deadline:
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
            await asyncio.wait([draining], timeout=0.05)


class Server:
    """HTTP runs on a thread of its own, and the engine on the caller's."""

    def __init__(self, service: Service, listener: socket.socket) -> None:
        self._service = service
        self._listener = listener
        host, port, *_ = listener.getsockname()
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        config = uvicorn.Config(
            build_app(service),
            http=Connection,
            log_config=None,
            log_level="error",
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,  # longer than clients keep an idle connection, or one would close under them
        )
        self._http = _DrainingServer(config)
        with _explained(host, port):
            listener.listen()

    def run(self) -> None:
        thread = threading.Thread(target=self._serve_http, name="http", daemon=True)
        thread.start()
        self._service.worker.run()
        thread.join()
        if self._service.learning:
            self._service.learning.close()

    def stop(self) -> None:
        """Take no new requests, and finish those under way. A second call drops them."""
        self._http.drop_connections = self._http.should_exit
        self._http.should_exit = True

    def _serve_http(self) -> None:
        try:
            self._http.run([self._listener])
        finally:
            self._service.worker.stop()


def serve(
    settings: ServeSettings,
    options: ModelOptions,
    speculation: Speculation,
    learning: Callable[[LoadedModel, Speculation, ServeSettings], Learning] | None = None,
) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    with bind(settings.host, settings.port) as listener:  # before loading, which may take minutes
        if not settings.api_keys and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            notices.warning("Anyone who can reach %s can use this server. Set --api-key.", settings.host)
        loaded = load_model(options, speculation)
        service = Service(loaded, speculation, settings, learning(loaded, speculation, settings) if learning else None)
        with suppress(DFlash2Error):  # built on first use, it would hold the GIL and stall every stream
            service.runner.vocabulary()
        description = service.describe()
        server = Server(service, listener)

        def stop(*_: object) -> None:
            server.stop()
            with suppress(RuntimeError):  # raised if this signal interrupted the handler of another
                print("Finishing the requests under way. Signal again to drop them.", file=sys.stderr)

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, stop)
        print(f"{description}\nServing {service.model.name} at {server.url}", file=sys.stderr, flush=True)
        if settings.record:
            notices.warning("Requests and replies are recorded in %s, in the clear.", settings.record)
        if settings.learn:
            notices.warning("The drafter learns from traffic while idle, and is saved in %s.", settings.learn)
        gc.freeze()  # or each full collection would scan torch and the model, and stall every stream
        server.run()


def bind(host: str, port: int) -> socket.socket:
    """A socket on the port, which refuses connections until a `Server` has it."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
    try:
        with _explained(host, port):
            listener.bind((host, port))
    except DFlash2Error:
        listener.close()
        raise
    return listener


@contextmanager
def _explained(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, TypeError) as error:
        raise DFlash2Error(
            f"Cannot listen on {host}, port {port} ({first_line(error)}). Choose another --port or --host."
        ) from None


STALL_SECONDS = 30


class Connection(H11Protocol):
    """uvicorn would wait for such a client for ever. Dropping it ends its request as a disconnect does."""

    _stall_timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=0)  # pause whenever the socket takes less than all

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_progress()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stall_timer.cancel()

    def _watch_progress(self, unsent_before: int | None = None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.transport.abort()
        else:
            self._stall_timer = self.loop.call_later(STALL_SECONDS, self._watch_progress, unsent)
