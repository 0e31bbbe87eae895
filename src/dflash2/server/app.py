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
from fastapi.responses import HTMLResponse, JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from dflash2.api import tokenize
from dflash2.api.anthropic import MessagesBody
from dflash2.api.base import Body, ServedModel
from dflash2.api.completions import CompletionBody
from dflash2.api.errors import ApiError
from dflash2.api.infill import InfillBody
from dflash2.api.objects import Json
from dflash2.api.openai_chat import ChatBody
from dflash2.api.page import PageBody
from dflash2.api.responses import ResponsesBody
from dflash2.server.guard import Guard, read_body
from dflash2.server.handler import Handler
from dflash2.server.request_log import log_request
from dflash2.server.service import Service

_APIS: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/infill": InfillBody,
    "/page/chat": PageBody,
}
_TOKEN_ROUTES = {
    "/v1/messages/count_tokens": tokenize.count_message_tokens,
    "/v1/responses/input_tokens": tokenize.count_response_tokens,
    "/tokenize": tokenize.tokenize,
    "/detokenize": tokenize.detokenize,
}


def build_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
    app.add_middleware(Guard, service.settings, service.metrics)
    if origins := list(service.settings.allowed_origins):  # outside the guard, since a preflight has no key
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    for path, kind in _APIS.items():
        app.post(path)(_endpoint(service, kind))
    for path, answer in _TOKEN_ROUTES.items():
        app.post(path)(_token_endpoint(service, answer))
    templates = jinja2.Environment(loader=jinja2.PackageLoader("dflash2.server", "page"))
    page = templates.get_template("index.html").render(
        sampling=service.model.sampling, speculates=service.runner.engine.speculates
    )
    page_headers = {"Content-Security-Policy": _policy(page), "X-Content-Type-Options": "nosniff"}

    @app.get("/v1/responses")
    async def websocket() -> None:
        """Codex tries a WebSocket first. On this status it turns to POST at once, and on any other it retries."""
        raise ApiError(426, "This server has no WebSocket. POST to /v1/responses.")

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Json:
        return tokenize.tokenizer_info(service.model)

    @app.get("/v1/models")
    @app.get("/v1/models/")
    async def models() -> Json:
        ends = {"has_more": False, "first_id": service.model.name, "last_id": service.model.name}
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


def _token_endpoint(
    service: Service, answer: Callable[[ServedModel, bytes], Json]
) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        with service.admission.take(1):
            raw = await read_body(request)
            response = await asyncio.to_thread(lambda: JSONResponse(answer(service.model, raw)))
        log_request(request.scope["path"], 200)
        return response

    return endpoint


async def _no_route(request: Request, error: HTTPException) -> NoReturn:
    paths = ", ".join(path for path in _APIS if path.startswith("/v1/"))
    advice = f"POST to {paths}."
    asked = request.scope["path"]
    if not asked.startswith("/v1/") or asked.startswith(("/v1/v1/", "/v1//")):
        advice += " A base URL ends in /v1 for OpenAI's clients, and has no path for Anthropic's."
    raise ApiError(error.status_code, f"There is no {request.method} {asked!r:.80}. {advice}")


def _model(service: Service) -> Json:
    """The model's description. OpenAI's and Anthropic's APIs share its path, so it has the fields of both."""
    name = service.model.name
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
