"""Generates the JSON Schema of `fnplane.yaml`, for editors."""

import json
import re
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from fnplane.deploy.description import FunctionDescription
from fnplane_contracts.enums import CaseInsensitiveEnum
from fnplane_core.docstrings import attribute_docstring

_NULL = {"type": "null"}
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}


class _SchemaOfYaml(GenerateJsonSchema):
    """Describes values as an editor sees them, with YAML's types, although fnplane reads each scalar as text."""

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        """Translate the numeric bounds that follow a validator, which pydantic leaves under its own names."""
        described = super().generate_inner(schema)
        numbers = {name: value for name, value in described.items() if isinstance(value, int | float)}
        bounds = {keyword: numbers[name] for name, keyword in _BOUNDS.items() if name in numbers}
        return {name: value for name, value in described.items() if name not in _BOUNDS} | bounds

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        return super().str_schema(schema) | {"type": ["string", "number", "boolean"]}

    def int_schema(self, schema: core_schema.IntSchema) -> JsonSchemaValue:
        return super().int_schema(schema) | {
            "type": ["integer", "string"],
            "pattern": r"^\s*\+?[0-9][0-9_]*(\.0*)?\s*$",
        }

    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        return super().float_schema(schema) | {"type": ["number", "string"], "pattern": r"^[0-9_.eE+ -]+$"}

    def bool_schema(self, schema: core_schema.BoolSchema) -> JsonSchemaValue:
        words = _any_case("true|false|yes|no|on|off|t|f|y|n|1|0")
        return {"anyOf": [{"type": "boolean"}, {"enum": [0, 1]}, words]}

    def enum_schema(self, schema: core_schema.EnumSchema) -> JsonSchemaValue:
        exact = {"enum": [member.value for member in schema["members"]]}
        if not issubclass(schema["cls"], CaseInsensitiveEnum):
            return exact
        return {"anyOf": [exact, _any_case("|".join(exact["enum"]))]}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """Allow null, which means that the field is absent."""
        described = super().default_schema(schema)
        default = {"default": value} if (value := described.pop("default", None)) is not None else {}
        return (described if _NULL in described.get("anyOf", ()) else {"anyOf": [described, _NULL]}) | default

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described, model = super().model_schema(schema), schema["cls"]
        for name, field in model.model_fields.items():
            if text := attribute_docstring(model, name):
                described["properties"][field.alias]["description"] = re.sub(r"(?<!\n)\n(?!\n)", " ", text)
        return described | {"additionalProperties": False}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _any_case(words: str) -> JsonSchemaValue:
    either_case = re.sub("[A-Za-z]", lambda letter: f"[{letter[0].upper()}{letter[0].lower()}]", words)
    return {"type": "string", "pattern": f"^({either_case})$"}


def render() -> str:
    # Draft 7 is the newest that every editor knows.
    schema = FunctionDescription.model_json_schema(ref_template="#/definitions/{model}", schema_generator=_SchemaOfYaml)
    head = {"$schema": "http://json-schema.org/draft-07/schema#"}
    tail = {"title": "fnplane.yaml", "patternProperties": {"^x-": {}}, "definitions": schema.pop("$defs")}
    return json.dumps(head | schema | tail, indent=2) + "\n"
