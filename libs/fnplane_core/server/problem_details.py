"""Builds the `application/problem+json` documents in which fnplane's API reports errors."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from starlette.responses import JSONResponse

_PHRASES = {status.value: status.phrase for status in HTTPStatus}


def problem_body(status: int, detail: str, *, source: str | None = "nv-boot") -> dict[str, Any]:
    """Build the body of an error response (a problem document) in NVCF's format.

    `source` names the component that failed. It becomes part of the `type` field, by which clients recognize errors.
    """
    title = _PHRASES.get(status, "Error")
    kind = f"urn:{source}:problem-details:{title.lower().replace(' ', '-')}" if source else "about:blank"
    return {"type": kind, "title": title, "status": status, "detail": detail}


def problem_response(
    status: int, detail: str, path: str, *, source: str | None = "nv-boot", headers: Mapping[str, str] | None = None
) -> JSONResponse:
    body = problem_body(status, detail, source=source) | {"instance": path}
    return JSONResponse(body, status, headers, media_type="application/problem+json")
