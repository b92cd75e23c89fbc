"""The Starlette application: routes, template rendering, and protection against other sites and injected markup."""

import math
import secrets
import socket
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import jinja2
import uvicorn
from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from ..pipeline.storage.run_store import RunStore
from ..schemas.errors import LexidetError, summarize_error
from ..schemas.io.object_store import replace_mirror_paths
from ..schemas.scoring.reports import format_percent
from . import geometry, template_filters
from .authentication import TokenMiddleware, matches_token
from .data.watcher import RunWatcher, Snapshot
from .thumbnails import ThumbnailQuery, encode_thumbnail
from .views import concept, concepts, errors, evaluation, excluded, sample, samples, shards, stages, thresholds, verify
from .views.common import PagedQuery, TemplateContext

PACKAGE_DIRECTORY = Path(__file__).parent
HOST = "127.0.0.1"
SECURITY_HEADERS = {
    # No inline script runs, nothing is fetched from another origin, and no other site may frame or embed a response.
    "Content-Security-Policy": "default-src 'self'; style-src-attr 'unsafe-inline'; object-src 'none'; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}
TEMPLATE_FILTERS = (
    template_filters.format_number,
    template_filters.format_fraction,
    template_filters.format_duration,
    template_filters.quote_path,
    format_percent,
)
TEMPLATE_FUNCTIONS = (
    template_filters.build_url,
    template_filters.compute_hue,
    geometry.compute_crop_region,
    geometry.format_box_style,
    geometry.format_polyline,
    math.log1p,
)


def _create_template_environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(PACKAGE_DIRECTORY / "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {function.__name__: function for function in TEMPLATE_FILTERS}
    functions = {function.__name__: function for function in TEMPLATE_FUNCTIONS}
    environment.globals |= functions | {"FULL_IMAGE_REGION": geometry.FULL_IMAGE_REGION}
    return environment


def _parse_query[Query: BaseModel](request: Request, query_type: type[Query]) -> Query:
    return query_type.model_validate({key: value for key, value in request.query_params.items() if value})


def _format_validation_error(error: ValidationError) -> str:
    first_error = error.errors()[0]
    return f"{'.'.join(map(str, first_error['loc'][:1]))}: {first_error['msg']}"


class Dashboard:
    def __init__(self, store: RunStore, other_stores: Sequence[RunStore] = ()) -> None:
        self.store, self.watcher, self.templates = store, RunWatcher(store), _create_template_environment()
        self.access_token = secrets.token_urlsafe()
        # Pages on the host's other ports can make a browser send the cookie, but cannot read this token to POST with.
        self.csrf_token = secrets.token_urlsafe()
        build_evaluation_context = partial(evaluation.build_context, other_stores=other_stores)
        verification = verify.VerificationViews(store)
        self.app = Starlette(
            routes=[
                self._create_page_route("stages", PagedQuery, stages.build_context, path="/"),
                self._create_page_route("excluded", excluded.ExcludedQuery, excluded.build_context),
                self._create_page_route("shards", shards.ShardsQuery, shards.build_context),
                self._create_page_route("concepts", concepts.ConceptsQuery, concepts.build_context),
                self._create_page_route("concept", concept.ConceptQuery, concept.build_context),
                self._create_page_route("samples", samples.SamplesQuery, samples.build_context),
                self._create_page_route("sample", sample.SampleQuery, sample.build_context),
                self._create_page_route("thresholds", thresholds.ThresholdsQuery, thresholds.build_context),
                self._create_page_route("evaluation", evaluation.EvaluationQuery, build_evaluation_context),
                self._create_page_route("errors", errors.ErrorsQuery, errors.build_context),
                self._create_page_route("verify", verify.VerifyQuery, verification.build_verify_context),
                self._create_page_route("mistakes", PagedQuery, verification.build_mistakes_context),
                Route("/thumbnail", self._get_thumbnail),
                self._create_save_route("/threshold", partial(thresholds.save_threshold, store)),
                self._create_save_route(
                    "/verdicts", lambda body: verification.save_verdicts(self.watcher.get_snapshot(), body)
                ),
                Mount("/static", StaticFiles(directory=PACKAGE_DIRECTORY / "static")),
            ],
            middleware=[
                # Against DNS rebinding: a site whose name resolves to this machine still sends that name as Host.
                Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"]),
                Middleware(TokenMiddleware, token=self.access_token),
            ],
        )

    def serve(self, listener: socket.socket) -> None:
        """Serve requests on `listener` until SIGINT or SIGTERM."""
        headers = list(SECURITY_HEADERS.items())
        config = uvicorn.Config(self.app, log_level="warning", headers=headers, ws="none", lifespan="off")
        try:
            self.watcher.start_refresh()
            uvicorn.Server(config).run([listener])
        finally:
            self.watcher.close()

    def _create_page_route[Query: BaseModel](
        self,
        name: str,
        query_type: type[Query],
        build_context: Callable[[Snapshot, Query], TemplateContext],
        path: str = "",
    ) -> Route:
        def get_page(request: Request) -> Response:
            context: TemplateContext = {
                "page_name": name,
                "path": request.url.path,
                "run_directory": self.store.directory,
                "csrf_token": self.csrf_token,
            }
            try:
                snapshot, is_refreshing = self.watcher.wait_for_snapshot()
            except LexidetError as error:
                return self._render_template("message", 503, **context, message=str(error), is_refreshing=True)
            try:
                query = _parse_query(request, query_type)
                context |= {
                    "snapshot": snapshot,
                    "is_refreshing": is_refreshing,
                    "query": query,
                    "parameters": query.model_dump(exclude_defaults=True),
                }
                return self._render_template(name, 200, **context, **build_context(snapshot, query))
            except ValidationError as error:
                return self._render_template("message", 400, **context, message=_format_validation_error(error))
            except LexidetError as error:
                return self._render_template("message", 404, **context, message=str(error))
            except (OSError, duckdb.IOException) as error:  # a file was removed during the request
                context |= {"is_refreshing": True}
                return self._render_template("message", 503, **context, message=summarize_error(error))

        return Route(path or f"/{name}", get_page)

    def _render_template(self, name: str, status_code: int, /, **context: Any) -> Response:
        html = self.templates.get_template(f"{name}.html").render(context)
        return HTMLResponse(replace_mirror_paths(html), status_code, {"Cache-Control": "no-store"})

    def _get_thumbnail(self, request: Request) -> Response:
        try:
            jpeg = encode_thumbnail(self.watcher.get_snapshot().results, _parse_query(request, ThumbnailQuery))
        except ValidationError, LexidetError, OSError:
            return Response(status_code=404)
        return Response(jpeg, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=86400"})

    def _create_save_route(self, path: str, save_body: Callable[[bytes], None]) -> Route:
        async def post_body(request: Request) -> Response:
            if not matches_token(request.headers.get("X-Token", ""), self.csrf_token):
                return JSONResponse({"error": "Reload the page, then save again"}, 403)
            try:
                await run_in_threadpool(save_body, await request.body())
            except ValidationError as error:
                return JSONResponse({"error": _format_validation_error(error)}, 400)
            except (LexidetError, OSError) as error:
                return JSONResponse({"error": str(error)}, 409)
            return JSONResponse({})

        return Route(path, post_body, methods=["POST"])
