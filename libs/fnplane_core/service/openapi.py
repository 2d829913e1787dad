"""Corrects the parts of a service's OpenAPI document that FastAPI cannot infer."""

from typing import Any

_ANY_CONTENT: dict[str, Any] = {"*/*": {}}
_UNTYPED: dict[str, Any] = {"application/json": {"schema": {}}}
_PROBLEM = {
    "type": "object",
    "required": ["type", "title", "status", "detail"],
    "properties": {
        "status": {"type": "integer"},
        **{name: {"type": "string"} for name in ("type", "title", "detail", "instance")},
    },
}
_PROBLEM_RESPONSE = {"content": {"application/problem+json": {"schema": {"$ref": "#/components/schemas/Problem"}}}}

INVOCATION_RESPONSES: dict[int | str, dict[str, Any]] = {
    202: {"description": "The call is still in progress. Poll for it with its NVCF-REQID."},
    302: {"description": "The result is large, and Location has its link."},
    "default": {"description": "The function's own response, or a problem document.", "content": _ANY_CONTENT},
}
"""The OpenAPI `responses` of routes that relay a function's response."""


def correct_document(document: dict[str, Any]) -> dict[str, Any]:
    """Replace FastAPI's 422 responses with problem documents, and make nullable fields optional, in place."""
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
                it for it in schema["required"] if {"type": "null"} not in fields[it].get("anyOf", ())
            ]
    schemas["Problem"] = _PROBLEM
    return document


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
