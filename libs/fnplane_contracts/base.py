"""The base classes and field types of all API models. They follow the JSON conventions of NVCF's API."""

from datetime import timedelta
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    create_model,
    model_validator,
)
from pydantic.alias_generators import to_camel

_DURATION = TypeAdapter(timedelta)


class ApiModel(BaseModel):
    """The base class of JSON objects with camelCase names. Unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data

    def changed(self, **fields: Any) -> Self:
        """Return a copy with the given fields replaced. The new values are not validated."""
        return self.model_copy(update=fields)

    def fields_of(self, base: type["ApiModel"]) -> dict[str, Any]:
        """Return the values of the fields that this model inherits from `base`, by name."""
        return {name: getattr(self, name) for name in base.model_fields}


class ExtensibleModel(ApiModel):
    """A model that keeps unknown fields.

    The fields that a newer release has added therefore survive when this release stores or forwards the model.
    """

    model_config = ConfigDict(extra="allow")

    @classmethod
    def from_request(cls, request: BaseModel, **changes: Any) -> Self:
        """Build this model from the fields of `request`, with `changes` overriding them.

        Fields that the model does not declare are dropped, so that a user's unknown fields are not stored.
        """
        # Use aliases, so that an unknown field spelled like one of the model's attributes cannot replace it.
        fields = request.model_dump(exclude_none=True) | {to_camel(name): value for name, value in changes.items()}
        return cls.model_validate(fields, extra="ignore")


def _reject_booleans(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _require_iso_8601(value: Any) -> Any:
    if isinstance(value, timedelta) or (isinstance(value, str) and value.upper().startswith("P")):
        return value.upper() if isinstance(value, str) else value
    raise ValueError("must be an ISO 8601 duration, such as PT30S")


def _reject_nul(value: str) -> str:
    if "\0" in value:
        raise ValueError("must not contain a NUL character")
    return value


def optional_fields(model: type[ApiModel]) -> Any:
    """Return a subclass of `model` in which every field is optional, for the body of a `PATCH` request.

    Each field keeps its validation rules, but defaults to None.
    """
    fields: dict[str, Any] = {
        name: (field.rebuild_annotation() | None, None) for name, field in model.model_fields.items()
    }
    return create_model(f"Optional{model.__name__}", __base__=model, **fields)


def unsupported_field(reason: str) -> BeforeValidator:
    """Return a validator that rejects any non-empty value with `reason`.

    Use it as `Annotated[None, unsupported_field(...)]` for an NVCF field that would have no effect in fnplane.
    """

    def reject(value: Any) -> None:
        if value:
            raise ValueError(reason)

    return BeforeValidator(reject)


Integer = Annotated[int, Field(ge=-(2**63), lt=2**63), BeforeValidator(_reject_booleans)]
Number = Annotated[float, BeforeValidator(_reject_booleans)]
Text = Annotated[str, AfterValidator(_reject_nul)]
# The limit is under a year, as a year would be written "P1Y", which NVCF's Java clients cannot parse.
Duration = Annotated[timedelta, Field(le=timedelta(days=364)), BeforeValidator(_require_iso_8601)]


def iso_duration(duration: timedelta) -> str:
    return str(_DURATION.dump_python(duration, mode="json"))
