"""What every request passes first: authentication, the checks on Host and Origin, and the size limits."""

import asyncio
import hashlib
import ipaddress
import json
import re
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from dflash2.api.errors import ApiError
from dflash2.config.serving import ServeSettings
from dflash2.server.metrics import Metrics
from dflash2.server.request_log import log_refusal

MAX_BODY = 8 << 20
KEY_SALT = "dflash2.key_salt"  # in a request's scope: what keeps the caches of its API key apart from the others'
_BODY_SECONDS = 30
_OPEN_PATHS = ("/", "/health")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Guard:
    """Checks the caller, and turns whatever is raised into a response in the shape of the API that was called."""

    def __init__(self, app: ASGIApp, settings: ServeSettings, metrics: Metrics) -> None:
        self._app = app
        self._keys = settings.api_keys
        self._metrics = metrics
        self._origins = settings.allowed_origins
        allowed = (re.sub("^https?://|/.*", "", name.lower()) for name in settings.allowed_hosts)  # a URL will do
        self._hosts = {"localhost", settings.host.lower(), *map(_name_of, allowed)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            headers = Headers(scope=scope)
            self._check_site(headers)
            scope[KEY_SALT] = ""
            if self._keys and scope["path"] not in _OPEN_PATHS:
                scope[KEY_SALT] = hashlib.sha256(_offered_key(headers, self._keys)).hexdigest()
            await self._app(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = ApiError.of(error)
            self._metrics.errors.labels(failure.status).inc()
            log_refusal(scope["path"], failure)
            body = failure.anthropic() if scope["path"].startswith("/v1/messages") else failure.openai()
            response = Response(json.dumps(body), failure.status, _HEADERS.get(failure.status), "application/json")
            await response(scope, receive, send)

    def _check_site(self, headers: Headers) -> None:
        """A web page can reach a local server by DNS rebinding (Host) or by a cross-site request (Origin)."""
        host = headers.get("host", "").lower()
        name = _name_of(host)
        if name not in self._hosts and not _is_address(name):
            raise ApiError(403, f"This server is not known as {name!r:.80}. Start it with --allow-host and that name.")
        if (origin := headers.get("origin")) is not None and origin.lower() not in (
            f"http://{host}",
            f"https://{host}",
            *self._origins,
        ):
            raise ApiError(403, f"Pages from {origin!r:.80} may not call this server, unless it has --allow-origin.")


class AdmissionLimit:
    """Counts the replies that are being prepared, waiting or running."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.taken = 0

    def check_size(self, count: int) -> None:
        if count > self._count:
            message = f"The request asks for {count:,} replies, and this server holds {self._count}."
            raise ApiError(400, f"{message} Lower `n`, or send fewer prompts at once.")

    @contextmanager
    def take(self, count: int) -> Iterator[None]:
        if self.taken + count > self._count:
            raise ApiError(429, f"The server is full, with {self._count} replies running or queued. Try again shortly.")
        self.taken += count
        try:
            yield
        finally:
            self.taken -= count


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"The request is larger than {MAX_BODY >> 20} MiB. Shorten it.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"The request did not arrive within {_BODY_SECONDS} seconds. Send it again.") from None
    return bytes(body)


def _offered_key(headers: Headers, keys: Collection[str]) -> bytes:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    for offered in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
        if any(secrets.compare_digest(offered.encode("latin-1"), key.encode()) for key in keys):
            return offered.encode("latin-1")
    message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
    raise ApiError(401, message, code="invalid_api_key")


def _name_of(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
