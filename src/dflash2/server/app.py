"""The routes."""

import asyncio
import base64
import hashlib
import re
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import NoReturn

import jinja2
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from dflash2.server.apis.base import Body
from dflash2.server.apis.chat import ChatBody
from dflash2.server.apis.completions import CompletionBody
from dflash2.server.apis.messages import MessagesBody
from dflash2.server.apis.page import PageBody
from dflash2.server.apis.responses import ResponsesBody
from dflash2.server.errors import ApiError, Json
from dflash2.server.guard import Guard, read_body
from dflash2.server.handler import Handler
from dflash2.server.service import Service

_APIS: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/page/chat": PageBody,
}


def build_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
    app.add_middleware(Guard, service.settings, service.metrics)
    for path, kind in _APIS.items():
        app.post(path)(_endpoint(service, kind))
    page = jinja2.Environment(loader=jinja2.PackageLoader("dflash2.server", "page")).get_template("index.html").render()
    page_headers = {"Content-Security-Policy": _policy(page), "X-Content-Type-Options": "nosniff"}

    async def counted(request: Request, kind: type[MessagesBody | ResponsesBody]) -> Json:
        def count(raw: bytes) -> int:
            return service.runner.prompts.count_tokens(kind.parse(raw, service.settings.ignored).chat())

        with service.admission.take(1):
            return {"input_tokens": await asyncio.to_thread(count, await read_body(request))}

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Json:
        return await counted(request, MessagesBody)

    @app.post("/v1/responses/input_tokens")
    async def input_tokens(request: Request) -> Json:
        return {"object": "response.input_tokens"} | await counted(request, ResponsesBody)

    @app.get("/v1/models")
    @app.get("/v1/models/")
    async def models() -> Json:
        ends = {"has_more": False, "first_id": service.model, "last_id": service.model}
        return {"object": "list", "data": [_model(service)]} | ends

    @app.get("/v1/models/{name:path}")
    async def model() -> Json:
        return _model(service)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.api_route("/", methods=["GET", "HEAD"])
    async def home() -> Response:
        return HTMLResponse(page, headers=page_headers)

    return app


def _endpoint(service: Service, kind: type[Body]) -> Callable[[], Awaitable[Response]]:
    async def answer() -> Response:
        return Handler(service, kind)

    return answer


async def _no_route(request: Request, error: HTTPException) -> NoReturn:
    paths = ", ".join(path for path in _APIS if path.startswith("/v1/"))
    advice = f"POST to {paths}."
    asked = request.scope["path"]
    if not asked.startswith("/v1/") or asked.startswith(("/v1/v1/", "/v1//")):
        advice += " A base URL ends in /v1 for OpenAI's clients, and has no path for Anthropic's."
    raise ApiError(error.status_code, f"There is no {request.method} {asked!r:.80}. {advice}")


def _model(service: Service) -> Json:
    """Both APIs have this path, so it has the fields of both."""
    name = service.model
    context = service.plan.context
    openai = {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "dflash2",
        "max_model_len": context,
    }
    created = datetime.fromtimestamp(service.started, UTC).isoformat()
    anthropic = {"type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}
    return openai | anthropic | {"max_input_tokens": context}


def _policy(page: str) -> str:
    """The page may run its own script and style, call this server, and do nothing else."""
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'", "base-uri 'none'"]
    for tag, source in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        rules.append(f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'")
    return "; ".join(rules)
