"""The server's routes."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from importlib.resources import files
from typing import Any

from fastapi import Depends, FastAPI
from fastapi import Request as HttpRequest
from fastapi.responses import HTMLResponse, Response
from fastapi.staticfiles import StaticFiles
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from counterview.core.errors import CounterviewError
from counterview.core.image_io import read_image
from counterview.core.method import Method
from counterview.entrypoints.server.admission_control import AdmissionController
from counterview.entrypoints.server.auth import authorize_request
from counterview.entrypoints.server.chat_completions import ChatCompletionHandler
from counterview.entrypoints.server.config import ServerConfig
from counterview.entrypoints.server.errors import ApiError, to_api_error
from counterview.entrypoints.server.metrics import ServerMetrics
from counterview.entrypoints.server.protocol import get_served_method
from counterview.pipeline import Pipeline
from counterview.reports import make_thumbnail_url

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
MAX_PREVIEW_PIXELS = 1_000_000


def create_app(pipeline: Pipeline, model_name: str, methods: Mapping[str, Method], config: ServerConfig) -> FastAPI:
    """Serve `methods` as OpenAI models, with `model_name` as their `root`."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        # One thread per request, so large images that wait for the decoder's lock cannot block small ones.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2 * config.max_queue))
        yield

    async def handle_error(_: HttpRequest, error: Exception) -> Response:
        return to_api_error(error).to_response()

    async def require_authorization(request: HttpRequest) -> None:
        authorize_request(request, config.api_key)

    def build_model_card(method: Method) -> dict[str, Any]:
        extensions = {"root": model_name, "description": method.description}
        return {"id": method.name, "object": "model", "created": 0, "owned_by": "counterview"} | extensions

    admission, auth_dependencies = AdmissionController(config), [Depends(require_authorization)]
    metrics = ServerMetrics(lambda: admission.in_flight_count, lambda: pipeline.engine.running_count)
    error_handlers: Any = dict.fromkeys([ApiError, HTTPException, CounterviewError, ClientDisconnect], handle_error)
    app = FastAPI(openapi_url=None, exception_handlers=error_handlers, lifespan=lifespan)
    completion_handler: Any = ChatCompletionHandler(pipeline, methods, config, admission, metrics)
    app.add_route("/v1/chat/completions", completion_handler, methods=["POST"])
    app.mount("/page", StaticFiles(packages=[(__package__, "static")]))

    @app.get("/v1/models", dependencies=auth_dependencies)
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": list(map(build_model_card, methods.values()))}

    @app.get("/v1/models/{name}", dependencies=auth_dependencies)
    async def get_model(name: str) -> dict[str, Any]:
        return build_model_card(get_served_method(name, methods))

    @app.get("/metrics", dependencies=auth_dependencies)
    async def get_metrics(request: HttpRequest) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), media_type=media_type)

    @app.get("/health")
    async def get_health() -> dict[str, Any]:
        return {"status": "ok", "requests": admission.in_flight_count, "decoding": pipeline.engine.running_count}

    @app.get("/")
    async def get_demo_page() -> Response:
        html = (files(__package__) / "static" / "index.html").read_text("utf-8")
        return HTMLResponse(html, headers={"Content-Security-Policy": CONTENT_SECURITY_POLICY})

    @app.post("/preview")
    async def create_preview(request: HttpRequest) -> dict[str, str]:
        """Transcode an image that the browser cannot decode, for the demo page."""
        async with admission.admit_request(request) as body:
            return {"url": await asyncio.to_thread(lambda: make_thumbnail_url(read_image(body, MAX_PREVIEW_PIXELS)))}

    return app
