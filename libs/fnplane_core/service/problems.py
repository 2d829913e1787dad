"""Turns exceptions into HTTP problem responses, and defines the status of each of fnplane's common errors."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from fnplane_contracts import errors
from fnplane_core.server.problem_details import problem_response
from fnplane_core.service.admin_routes import original_path

STATUS_BY_ERROR: dict[type[Exception], int] = {
    errors.Invalid: 400,
    errors.Unauthenticated: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.PreconditionFailed: 412,
    errors.TooLarge: 413,
    errors.Overloaded: 429,
    errors.HeadersTooLarge: 431,
    errors.Unavailable: 503,
    errors.Misconfigured: 503,
    errors.TimedOut: 504,
}
_MAX_ERRORS_SHOWN = 10


def status_of(error: Exception) -> int:
    """Return the HTTP status for an exception, or 500 if its class is not a known error."""
    if isinstance(error, HTTPException):
        return error.status_code
    if isinstance(error, RequestValidationError | ClientDisconnect):
        return 400
    return next((STATUS_BY_ERROR[kind] for kind in type(error).__mro__ if kind in STATUS_BY_ERROR), 500)


def as_problem(error: Exception, path: str) -> JSONResponse:
    """Return the problem response for an error, with `Retry-After` or `WWW-Authenticate` where they apply."""
    headers = {}
    if isinstance(error, errors.Retryable):
        headers["retry-after"] = str(error.retry_after)
    if isinstance(error, errors.Unauthenticated):
        headers["www-authenticate"] = "Bearer"
    return problem_response(status_of(error), str(error), path, headers=headers)


def describe_validation_errors(validation_errors: Any) -> str:
    """Return one message that describes the first ten errors in a list of pydantic validation errors.

    The message names each invalid field but omits its value, which may be a secret.
    """
    descriptions = []
    for invalid in validation_errors[:_MAX_ERRORS_SHOWN]:
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:64]}" for part in invalid["loc"])
        descriptions.append(f"{field.lstrip('.') or 'body'}: {invalid['msg'].removeprefix('Value error, ')}")
    return f"Validation failed: {'; '.join(descriptions)}"


def install(app: FastAPI) -> None:
    """Register the exception handlers that make an app respond with problem documents."""

    async def on_domain_error(request: Request, error: Exception) -> JSONResponse:
        return as_problem(error, original_path(request.scope))

    for kind in STATUS_BY_ERROR:
        app.add_exception_handler(kind, on_domain_error)

    @app.exception_handler(RequestValidationError)
    async def on_validation_error(request: Request, error: RequestValidationError) -> JSONResponse:
        # Drop the first element of each location, which is "body", "path", "query" or "header".
        validation_errors = [invalid | {"loc": invalid["loc"][1:]} for invalid in error.errors()]
        return problem_response(
            400, describe_validation_errors(validation_errors), original_path(request.scope), source=None
        )

    @app.exception_handler(HTTPException)
    async def on_http_exception(request: Request, error: HTTPException) -> JSONResponse:
        path = original_path(request.scope)
        detail = f"There is no route {request.method} {path}." if error.status_code in (404, 405) else error.detail
        return problem_response(error.status_code, detail, path, headers=error.headers)

    @app.exception_handler(ClientDisconnect)
    async def on_client_disconnect(request: Request, error: ClientDisconnect) -> JSONResponse:
        return problem_response(400, "The request ended before its body did.", original_path(request.scope))
