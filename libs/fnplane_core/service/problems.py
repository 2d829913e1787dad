"""Turns exceptions into HTTP problem responses. No other module maps errors to statuses."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from fnplane_core import errors
from fnplane_core.service.twins import sent_path

STATUS: dict[type[Exception], int] = {
    errors.Invalid: 400,
    errors.Unauthenticated: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.PreconditionFailed: 412,
    errors.TooLarge: 413,
    errors.Overloaded: 429,
    errors.HeadTooLarge: 431,
    errors.Unavailable: 503,
    errors.Misconfigured: 503,
    errors.TimedOut: 504,
}
_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_MOST_FAULTS_SHOWN = 10


def problem_body(status: int, detail: str, *, source: str | None = "nv-boot") -> dict[str, Any]:
    """Build a problem document in NVCF's format. Clients match on its `type`, which includes the `source`."""
    title = _PHRASES.get(status, "Error")
    kind = f"urn:{source}:problem-details:{title.lower().replace(' ', '-')}" if source else "about:blank"
    return {"type": kind, "title": title, "status": status, "detail": detail}


def problem(
    status: int, detail: str, path: str, *, source: str | None = "nv-boot", headers: Mapping[str, str] | None = None
) -> JSONResponse:
    body = problem_body(status, detail, source=source) | {"instance": path}
    return JSONResponse(body, status, headers, media_type="application/problem+json")


def status_of(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    if isinstance(error, RequestValidationError | ClientDisconnect):
        return 400
    return next((STATUS[kind] for kind in type(error).__mro__ if kind in STATUS), 500)


def as_problem(error: Exception, path: str) -> JSONResponse:
    """Return the problem response for an error, with `Retry-After` or `WWW-Authenticate` where they apply."""
    headers = {}
    if isinstance(error, errors.Retryable):
        headers["retry-after"] = str(error.retry_after)
    if isinstance(error, errors.Unauthenticated):
        headers["www-authenticate"] = "Bearer"
    return problem(status_of(error), str(error), path, headers=headers)


def describe_faults(faults: Any) -> str:
    """Describe each invalid field in a list of pydantic errors. Values are omitted, as they may be secrets."""
    described = []
    for fault in faults[:_MOST_FAULTS_SHOWN]:
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:64]}" for part in fault["loc"])
        described.append(f"{field.lstrip('.') or 'body'}: {fault['msg'].removeprefix('Value error, ')}")
    return f"Validation failed: {'; '.join(described)}"


def install(app: FastAPI) -> None:
    """Register the exception handlers that make an app respond with problem documents."""

    async def refused(request: Request, error: Exception) -> JSONResponse:
        return as_problem(error, sent_path(request.scope))

    for kind in STATUS:
        app.add_exception_handler(kind, refused)

    @app.exception_handler(RequestValidationError)
    async def malformed(request: Request, error: RequestValidationError) -> JSONResponse:
        # Drop the first element of each location, which is "body", "path", "query" or "header".
        faults = [fault | {"loc": fault["loc"][1:]} for fault in error.errors()]
        return problem(400, describe_faults(faults), sent_path(request.scope), source=None)

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> JSONResponse:
        path = sent_path(request.scope)
        detail = f"There is no route {request.method} {path}." if error.status_code in (404, 405) else error.detail
        return problem(error.status_code, detail, path, headers=error.headers)

    @app.exception_handler(ClientDisconnect)
    async def abandoned(request: Request, error: ClientDisconnect) -> JSONResponse:
        return problem(400, "The request ended before its body did.", sent_path(request.scope))
