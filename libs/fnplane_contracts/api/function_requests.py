"""Requests that register and update a function version, with the validation rules that span several fields."""

from datetime import timedelta
from typing import Annotated, Self

from pydantic import AfterValidator, ConfigDict, Field, field_validator, model_validator

from fnplane_contracts.api.functions import (
    DEFAULT_PORT,
    Annotations,
    FunctionDefinition,
    FunctionHealth,
    FunctionModel,
    FunctionType,
    HealthProtocol,
    LlmConfig,
    LlmInvocationConfig,
    Name,
    Uri,
)
from fnplane_contracts.api.llm import SharedLlmSettings
from fnplane_contracts.base import ApiModel
from fnplane_contracts.definitions import NamedSecrets, Tags, require_unique, without_blanks
from fnplane_contracts.llm import RoutingMethod
from fnplane_contracts.rate_limits import RateLimit, parse_token_rate

_DEFAULT_TRITON_ARGS = "tritonserver --model-repository=/config/models"


def _validate_routing_method(name: str) -> str:
    try:
        return name.strip() and RoutingMethod(name).value
    except ValueError:
        raise ValueError(f"must be one of {', '.join(RoutingMethod)}") from None


def _validate_token_rate(rate: str) -> str:
    if rate := rate.strip():
        parse_token_rate(rate)
    return rate


RoutingMethodOrBlank = Annotated[str, AfterValidator(_validate_routing_method)]
TokenRateOrBlank = Annotated[str, Field(max_length=128), AfterValidator(_validate_token_rate)]


class NewLlmConfig(LlmConfig):
    """A model's LLM settings in a request to register a version."""

    routing_method: RoutingMethodOrBlank | None = None
    """How calls to this model are balanced across instances. A blank value is treated as if it were omitted."""
    token_rate_limit: TokenRateOrBlank | None = None
    """The model's token rate limits, such as `1000-M,20000-H` for 1,000 per minute and 20,000 per hour.

    The limits apply to each calling account separately, and count both input and output tokens. A blank value is
    treated as if it were omitted.
    """

    @field_validator("routing_method", "token_rate_limit")
    @classmethod
    def _blank_is_absent(cls, value: str | None) -> str | None:
        return value or None


class NewModel(FunctionModel):
    """A model in a request to register a version."""

    llm_config: NewLlmConfig | None = None
    """How calls to the model are routed and limited. Only LLM functions have it."""


class NewFunction(FunctionDefinition):
    """A request to register a function version."""

    model_config = ConfigDict(extra="ignore")

    health_uri: Uri | None = None
    """The URL path for health checks. It is ignored if `health` is given."""
    secrets: NamedSecrets | None = None
    """Secrets for the function to read from its secrets file, at most 32 KiB of JSON in all."""
    models: list[NewModel] | None = None  # type: ignore[assignment] # The model is frozen, so narrowing is safe.
    """The models to download for each instance, or the models that an LLM function serves."""

    _blank_is_absent = model_validator(mode="before")(without_blanks)

    @model_validator(mode="after")
    def _has_one_thing_to_run(self) -> Self:
        if not (self.container_image or self.helm_chart or self.models):
            raise ValueError("one of containerImage, helmChart and models is required")
        if self.helm_chart and (self.container_image or self.container_args or self.container_environment):
            raise ValueError("helmChart cannot be given with containerImage, containerArgs or containerEnvironment")
        if bool(self.helm_chart) != bool(self.helm_chart_service_name):
            raise ValueError("helmChartServiceName is required with helmChart, and refused without it")
        self.check_command()
        return self

    @model_validator(mode="after")
    def _takes_direct_calls(self) -> Self:
        if self.inference_url == "/grpc" and (self.session_affinity or self.host_header):
            raise ValueError("sessionAffinity and hostHeader are not for a gRPC function")
        return self

    @model_validator(mode="after")
    def _has_valid_models(self) -> Self:
        models, is_llm = self.models or [], self.function_type is FunctionType.LLM
        require_unique("models", (model.name for model in models))
        if is_llm and not (models and all(model.llm_config for model in models)):
            raise ValueError("an LLM function needs models, each with an llmConfig")
        if not is_llm and not all(model.version and model.uri and not model.llm_config for model in models):
            raise ValueError("models need a version and a uri, and only an LLM function's take an llmConfig")
        if not is_llm and self.llm_invocation_config and self.llm_invocation_config.priority:
            raise ValueError("llmInvocationConfig is only for LLM functions")
        return self

    def to_definition(self) -> FunctionDefinition:
        """Return the function definition to store, with defaults filled in.

        The description defaults to the function's name, and a missing health check gets a default too. If the function
        lists models but has no image and no Helm chart, its container arguments default to a command that starts the
        Triton inference server.
        """
        default_health = FunctionHealth(
            protocol=HealthProtocol.GRPC if self.inference_url == "/grpc" else HealthProtocol.HTTP,
            uri=self.health_uri or "/v2/health/ready",
            port=self.inference_port or DEFAULT_PORT,
            timeout=timedelta(seconds=10),
            expected_status_code=200,
        )
        only_models = not (self.container_image or self.helm_chart)
        return FunctionDefinition.from_request(
            self,
            description=self.description or self.name,
            health=(self.health or default_health).model_dump(),
            container_args=self.container_args or (_DEFAULT_TRITON_ARGS if only_models else None),
            **{name: None for name, value in self if value == []},
        )


class LlmConfigUpdate(ApiModel):
    """A change to a model's LLM settings. A blank value unsets its field."""

    routing_method: RoutingMethodOrBlank | None = None
    """How calls to this model are balanced across instances. A blank value unsets it."""
    token_rate_limit: TokenRateOrBlank | None = None
    """The model's token rate limits, such as `1000-M,20000-H` for 1,000 per minute and 20,000 per hour.

    The limits apply to each calling account separately, and count both input and output tokens. A blank value removes
    the limits.
    """

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("needs routingMethod or tokenRateLimit")
        return self


class ModelUpdate(ApiModel):
    """A change to one of an LLM function's models."""

    model_name: Name
    """The name of the model to change."""
    llm_config: LlmConfigUpdate
    """The changes to the model's LLM settings, such as its token rate limit."""


class FunctionUpdate(ApiModel):
    """A request to change a function version. A field that is omitted keeps its value."""

    tags: Tags | None = None
    """Tags that replace the version's tags. An empty list removes them."""
    annotations: Annotations | None = None
    """Annotations that replace the version's annotations. An empty object removes them."""
    rate_limit: RateLimit | None = None
    """A rate limit that replaces the version's rate limit."""
    model_updates: list[ModelUpdate] | None = None
    """Changes to the settings of an LLM function's models. They apply to every version."""
    llm_invocation_config: LlmInvocationConfig | None = None
    """The priorities that decide which account's queued calls to an LLM function are served first.

    The new priorities apply to every version of the function. Send an empty object to remove the priorities.
    """

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        require_unique("modelUpdates", (update.model_name for update in self.model_updates or ()))
        if not (self.changes() or self.shared_llm_settings()):
            raise ValueError("one of tags, rateLimit, modelUpdates, llmInvocationConfig and annotations is required")
        return self

    def changes(self) -> dict[str, object]:
        """Return the new tags, annotations and rate limit that this request sets, by field name.

        The caller applies them to one version, where each value replaces the old one entirely. Empty tags or
        annotations are returned as None, which removes them. The request's LLM settings are not returned, because those
        must be applied to every version of the function.
        """
        labels: dict[str, object] = {"tags": self.tags, "annotations": self.annotations}
        labels = {name: value or None for name, value in labels.items() if value is not None}
        return labels | ({"rate_limit": RateLimit.from_request(self.rate_limit)} if self.rate_limit else {})

    def shared_llm_settings(self) -> SharedLlmSettings:
        """Return the LLM settings in this request, which apply to every version of the function."""
        models = {
            update.model_name: {field: value or None for field, value in update.llm_config if value is not None}
            for update in self.model_updates or ()
        }
        invocation = self.llm_invocation_config
        return SharedLlmSettings(models, LlmInvocationConfig.from_request(invocation) if invocation else None)
