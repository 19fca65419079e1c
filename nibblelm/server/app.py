"""The routes."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.staticfiles import StaticFiles

from nibblelm.runtime.model import Model, responder_of
from nibblelm.server.access_log import AccessLog
from nibblelm.server.driver import Driver
from nibblelm.server.errors import ApiError
from nibblelm.server.generation import GenerationEndpoint
from nibblelm.server.guards import SiteGuard, check_key
from nibblelm.server.metrics import Metrics
from nibblelm.server.model_card import ModelCard
from nibblelm.server.schemas import ROUTES
from nibblelm.server.settings import Settings
from nibblelm.server.visits import refuse

PAGE = Path(__file__).with_name("page")
PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # or an upgrade could leave a browser with a mix of versions
}


def create_app(model: Model, driver: Driver, settings: Settings, is_local: bool) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its documentation pages load scripts from the network
    app.add_middleware(
        CORSMiddleware,
        allow_origins=settings.allowed_origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
    )
    app.add_middleware(SiteGuard, settings=settings, is_local=is_local)  # the last added goes first
    metrics = Metrics()
    app.add_middleware(AccessLog, routes=app.routes, on_end=metrics.count)  # type: ignore[arg-type]

    generation = GenerationEndpoint(model, driver, settings)
    for path in ROUTES:
        app.add_route(path, generation, methods=["POST"])  # type: ignore[arg-type]
    files = StaticFiles(directory=PAGE, check_dir=False)
    card = ModelCard(model, settings.model_file)
    metrics.watch("active_requests", "Requests running or waiting.", lambda: generation.requests)
    metrics.watch("active_sequences", "Their unfinished choices.", lambda: driver.sequences)
    metrics.watch("failing", "1 from a failure until the model runs.", lambda: driver.is_failing)

    @app.get("/v1/models")
    async def list_models(request: Request) -> dict[str, Any]:
        check_key(request, settings.api_key)
        return {"object": "list", "data": [await card.read()]}

    @app.get("/v1/models/{name:path}")
    async def get_model(request: Request, name: str) -> dict[str, Any]:
        check_key(request, settings.api_key)
        if name != model.manifest.model:
            message = f"This server has only the model {model.manifest.model!r}."
            raise ApiError(message, "model", status=404, code="model_not_found")
        return await card.read()

    @app.get("/health")
    async def health(response: Response) -> dict[str, Any]:
        if driver.is_failing and not driver.sequences:  # the fault may have been one request's
            probe = responder_of(model).make_reply([0], {"max_new_tokens": 1})
            with suppress(ApiError), driver.running([probe]) as job:
                async for _ in job:
                    pass
        status, response.status_code = ("failing", 503) if driver.is_failing else ("ok", 200)
        return {"status": status, "requests": generation.requests, "sequences": driver.sequences}

    @app.get("/metrics")
    async def read_metrics(request: Request) -> Response:
        check_key(request, settings.api_key)
        return metrics.response()

    @app.get("/")
    @app.get("/{name}")
    async def page(request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        response = await files.get_response(name, request.scope)
        response.headers.update(PAGE_HEADERS)
        return response

    @app.exception_handler(ApiError)
    async def refuse_request(request: Request, error: ApiError) -> Response:
        return refuse(request.scope, error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']!r}."
        response = refuse(request.scope, ApiError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response

    return app
