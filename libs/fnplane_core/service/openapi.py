"""Adds descriptions and fnplane's error responses to the OpenAPI document that FastAPI generates.

It also marks nullable fields as optional.
"""

from functools import cache
from typing import Any

from fastapi import FastAPI

from fnplane_core.service.deferred_routes import build_now
from fnplane_core.service.descriptions import describe_fields, describe_path_ids

_ANY_CONTENT: dict[str, Any] = {"*/*": {}}
_UNTYPED: dict[str, Any] = {"application/json": {"schema": {}}}
_PROBLEM = {
    "type": "object",
    "description": "An error response, in the format of RFC 9457.",
    "required": ["type", "title", "status", "detail"],
    "properties": {
        "status": {"type": "integer", "description": "The response's HTTP status."},
        "type": {"type": "string", "description": "A URI that identifies the kind of error."},
        "title": {"type": "string", "description": "The name of the HTTP status."},
        "detail": {"type": "string", "description": "What went wrong, in words for a person to read."},
        "instance": {"type": "string", "description": "The path of the request that failed."},
    },
}
_PROBLEM_RESPONSE = {"content": {"application/problem+json": {"schema": {"$ref": "#/components/schemas/Problem"}}}}

INVOCATION_RESPONSES: dict[int | str, dict[str, Any]] = {
    202: {"description": "The call is still in progress. Poll for it with its NVCF-REQID."},
    302: {"description": "The result is large, and Location has its link."},
    "default": {"description": "The function's own response, or a problem document.", "content": _ANY_CONTENT},
}
"""The OpenAPI `responses` of routes that relay a function's response."""


def install(app: FastAPI) -> None:
    """Make the app add descriptions and corrections to its OpenAPI document when the document is first requested."""
    generate = app.openapi

    @cache
    def complete_document() -> dict[str, Any]:
        build_now(app.router)
        document = generate()
        describe_fields(document, app)
        describe_path_ids(document)
        _correct_document(document)
        return document

    app.openapi = complete_document  # type: ignore[method-assign]  # As FastAPI's manual says.


def _correct_document(document: dict[str, Any]) -> None:
    """Correct, in place, two things that FastAPI's generated OpenAPI document gets wrong for fnplane.

    FastAPI's 422 validation responses are replaced with fnplane's own error format, the problem document. Nullable
    fields are marked as optional, because responses omit a field whose value is null.
    """
    schemas = document["components"]["schemas"]
    for operations in document["paths"].values():
        for operation in operations.values():
            _correct_responses(operation["responses"])
    for unused in ("HTTPValidationError", "ValidationError"):
        schemas.pop(unused, None)
    for schema in schemas.values():
        if "required" in schema:  # Responses omit null fields, so a nullable field is not required.
            fields = schema["properties"]
            schema["required"] = [
                name for name in schema["required"] if {"type": "null"} not in fields[name].get("anyOf", ())
            ]
    schemas["Problem"] = _PROBLEM


def _correct_responses(responses: dict[str, Any]) -> None:
    responses.pop("422", None)
    for response in responses.values():
        if response.get("content") == _UNTYPED:  # The route builds its own response, which need not be JSON.
            response["content"] = _ANY_CONTENT
    if "default" not in responses:
        responses["4XX"] = _PROBLEM_RESPONSE | {"description": "The request is refused."}
        responses["5XX"] = _PROBLEM_RESPONSE | {
            "description": "A backend or service that the request needs is down or too slow."
        }
