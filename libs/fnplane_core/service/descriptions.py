"""Adds descriptions to a service's OpenAPI document.

A model's field is described by its docstring. A common path parameter, such as `function_id`, gets a standard text.
"""

from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any, get_args, get_origin, get_type_hints

from fastapi import FastAPI
from fastapi.dependencies.models import Dependant
from fastapi.openapi.utils import get_fields_from_routes
from fastapi.routing import APIRoute, iter_route_contexts
from pydantic import BaseModel
from pydantic.alias_generators import to_snake

from fnplane_core.docstrings import attribute_docstring

_MERGED_FROM = "x-merged-from"
_PATH_IDS = {
    "account": "The account's id.",
    "asset_id": "The asset's id.",
    "client_id": "The client's id, which is the subject of its tokens.",
    "cluster_id": "The cluster's id.",
    "deployment_id": "The deployment's id.",
    "function_id": "The function's id.",
    "gpu_specification_id": "The id of one of the deployment's GPU specifications.",
    "instance_id": "The instance's id.",
    "key_id": "The API key's id.",
    "nca_id": "The account's id.",
    "registry_credential_id": "The registry credential's id.",
    "request_id": "The call's id, from the `NVCF-REQID` header of its response.",
    "reservation_id": "The reservation's id.",
    "result_id": "The id of one of the task's results.",
    "rollout_id": "The rollout's id.",
    "task_id": "The task's id.",
    "telemetry_id": "The telemetry's id.",
    "version_id": "The function version's id.",
    "workload_id": "The workload's id.",
}
"""The OpenAPI descriptions of the ids that appear in many routes' paths, by parameter name.

A path parameter that is not listed here must declare its own description.
"""


def describe_path_ids(document: dict[str, Any]) -> None:
    """Add the standard descriptions of common path parameters, such as `function_id`, to an OpenAPI document.

    The document is changed in place. A parameter's name may be in snake case or camel case.
    """
    for operations in document["paths"].values():
        for operation in operations.values():
            for parameter in operation.get("parameters", ()):
                if parameter["in"] == "path" and (text := _PATH_IDS.get(to_snake(parameter["name"]))):
                    parameter.setdefault("description", text)


def describe_fields(document: dict[str, Any], app: FastAPI) -> None:
    """Copy the docstrings of model fields into an OpenAPI document, which is changed in place.

    A docstring becomes the description of the schema property, query parameter or header that comes from its field. A
    description that a field declares explicitly is kept.
    """
    inputs: set[type] = set()
    outputs: set[type] = set()
    for field in get_fields_from_routes(app.routes):
        _collect_models(field.field_info.annotation, inputs if field.mode == "validation" else outputs)
    for key, schema in document["components"]["schemas"].items():
        # Pydantic adds a suffix where a name has one schema in requests and another in responses.
        models = {"Input": inputs, "Output": outputs}.get(key.rpartition("-")[2], inputs | outputs)
        if model := _model_of(key, schema.get("title"), models):
            _describe(schema.get("properties", {}), model)
        for merged in _merged_schemas(schema):
            for title in merged.pop(_MERGED_FROM):
                if model := _model_of(key, title, models):
                    _describe(merged["properties"], model)
    for route in iter_route_contexts(app.routes):
        if isinstance(route.original_route, APIRoute) and route.include_in_schema:
            for method in route.methods or ():
                parameters = document["paths"][route.path_format][method.lower()].get("parameters", ())
                for model in _parameter_models(route.dependant):
                    _describe({it["name"]: it for it in parameters if it["in"] != "path"}, model)


def _merged_schemas(node: Any) -> Iterator[dict[str, Any]]:
    """Yield the schemas under `node` that combine the fields of several models, and list those models' names."""
    if isinstance(node, dict) and _MERGED_FROM in node:
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _merged_schemas(child)


def _collect_models(annotation: Any, models: set[type]) -> None:
    """Add the models and dataclasses that a type refers to, at any depth, to `models`."""
    for argument in get_args(annotation):
        _collect_models(argument, models)
    if get_origin(annotation) or not isinstance(annotation, type) or annotation in models:
        return
    if issubclass(annotation, BaseModel):
        types = [field.annotation for field in annotation.model_fields.values()]
        types += [field.return_type for field in annotation.model_computed_fields.values()]
    elif is_dataclass(annotation):
        types = list(get_type_hints(annotation).values())
    else:
        return
    models.add(annotation)
    for field_type in types:
        _collect_models(field_type, models)


def _model_of(key: str, title: str | None, models: set[type]) -> type | None:
    """Return the class in `models` from which an OpenAPI schema was generated, or None.

    The schema's title is the class's name. If several classes have that name, the module decides between them. In that
    case pydantic has put the module's name at the start of `key`, the schema's name in the OpenAPI document.
    """
    named = [model for model in models if model.__name__ == title]
    if len(named) > 1:
        named = [model for model in named if key.startswith(f"{model.__module__}.{model.__name__}".replace(".", "__"))]
    return named[0] if named else None


def _parameter_models(dependant: Dependant) -> Iterator[type]:
    """Yield the models whose fields are a route's query or header parameters."""
    for parameter in (*dependant.query_params, *dependant.header_params):
        annotation = parameter.field_info.annotation
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            yield annotation
    for dependency in dependant.dependencies:
        yield from _parameter_models(dependency)


def _describe(entries: dict[str, dict[str, Any]], model: type) -> None:
    """Give each OpenAPI property or parameter that has no description the docstring of its field in `model`.

    `entries` holds the properties or parameters by their JSON names.
    """
    attributes = {name: name for name in entries}
    if issubclass(model, BaseModel):
        for attribute, field in model.model_fields.items():
            aliases = (field.alias, field.validation_alias, field.serialization_alias)
            attributes |= {alias: attribute for alias in aliases if isinstance(alias, str)}
    for name, entry in entries.items():
        if text := attribute_docstring(model, attributes[name]):
            entry.setdefault("description", text)
