"""Generates a chart's values.schema.json from a pydantic model of its values."""

import json
from typing import Any, Literal

from pydantic import Field
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from fnplane_contracts.cluster_options import StrictOptions
from fnplane_kube.options import Toleration

Switch = Literal[True, False, "auto"]
"""The type of a Helm value that turns a feature on (true) or off (false), or lets the chart decide (`auto`)."""


class SecretReference(StrictOptions):
    """A reference to a Kubernetes Secret."""

    name: str = Field(min_length=1)


class ChartValues(StrictOptions):
    """The values that every chart with a generated schema accepts."""

    image_pull_secrets: list[SecretReference]
    node_selector: dict[str, str]
    tolerations: list[Toleration]
    parent: dict[str, Any] | None = Field(None, alias="global")
    """The global values, which Helm adds to a subchart's values."""


class _HelmSchemaGenerator(GenerateJsonSchema):
    """Generates a JSON schema for a Helm chart's values, without null alternatives and without defaults.

    An optional value's type is written as `X` rather than `X or null`. Helm drops null values before it validates, so
    the null alternative is not needed. It would also add a confusing second error whenever a value is invalid.

    Defaults are left out because Helm does not apply a schema's defaults.
    """

    def nullable_schema(self, schema: Any) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def timedelta_schema(self, schema: Any) -> JsonSchemaValue:
        return {"type": "string", "pattern": "^P[0-9.DTHMS]+$"}

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        generated = super().dict_schema(schema)
        return generated | {"additionalProperties": False} if "patternProperties" in generated else generated

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def values_schema(values: type[ChartValues]) -> str:
    """Return the text of values.schema.json for a model of a chart's values."""
    schema = values.model_json_schema(schema_generator=_HelmSchemaGenerator)
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "$comment": "Made by `python -m helm.generate`."}
    return json.dumps(header | schema, indent=2) + "\n"
