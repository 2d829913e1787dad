"""Requests and replies of the function routes, and the rules that span several fields."""

from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Literal, Self
from uuid import UUID

from pydantic import AfterValidator, ConfigDict, Field, field_validator, model_validator

from fnplane_api.functions.llm import Shared
from fnplane_api.functions.model import (
    DEFAULT_PORT,
    Annotations,
    BodyFormat,
    Definition,
    FunctionType,
    Health,
    LlmConfig,
    LlmInvocationConfig,
    Model,
    Name,
    Protocol,
    Uri,
)
from fnplane_core.clients.api import FunctionStatus
from fnplane_core.clients.icms import InstanceView, WorkloadView
from fnplane_core.definitions import NamedSecrets, Tags, check_program, require_unique, without_blanks
from fnplane_core.llm import RoutingMethod
from fnplane_core.rates import RateLimit, token_windows_of
from fnplane_core.wire import Wire

if TYPE_CHECKING:  # `fnplane deploy` checks files with these models, and should not wait for the store to load.
    from fnplane_api.store import Version

_TRITON = "tritonserver --model-repository=/config/models"


def _is_a_method(name: str) -> str:
    try:
        return name.strip() and RoutingMethod(name).value
    except ValueError:
        raise ValueError(f"must be one of {', '.join(RoutingMethod)}") from None


def _is_a_token_rate(rate: str) -> str:
    if rate := rate.strip():
        token_windows_of(rate)
    return rate


MethodOrBlank = Annotated[str, AfterValidator(_is_a_method)]
TokenRateOrBlank = Annotated[str, Field(max_length=128), AfterValidator(_is_a_token_rate)]


class NewLlmConfig(LlmConfig):
    routing_method: MethodOrBlank | None = None
    token_rate_limit: TokenRateOrBlank | None = None

    @field_validator("routing_method", "token_rate_limit")
    @classmethod
    def _blank_is_absent(cls, value: str | None) -> str | None:
        return value or None


class NewModel(Model):
    llm_config: NewLlmConfig | None = None


class NewFunction(Definition):
    model_config = ConfigDict(extra="ignore")

    health_uri: Uri | None = None
    secrets: NamedSecrets | None = None
    models: list[NewModel] | None = None  # type: ignore[assignment] # It is frozen, so a narrower list is safe.

    _blank_is_absent = model_validator(mode="before")(without_blanks)

    @model_validator(mode="after")
    def _has_one_thing_to_run(self) -> Self:
        if not (self.container_image or self.helm_chart or self.models):
            raise ValueError("one of containerImage, helmChart and models is required")
        if self.helm_chart and (self.container_image or self.container_args or self.container_environment):
            raise ValueError("helmChart cannot be given with containerImage, containerArgs or containerEnvironment")
        if bool(self.helm_chart) != bool(self.helm_chart_service_name):
            raise ValueError("helmChartServiceName is required with helmChart, and refused without it")
        check_program(self.container_image, self.container_args, self.container_environment or [], ("NVCF_",))
        return self

    @model_validator(mode="after")
    def _has_whole_models(self) -> Self:
        models, is_llm = self.models or [], self.function_type is FunctionType.LLM
        require_unique("models", (model.name for model in models))
        if is_llm and not (models and all(model.llm_config for model in models)):
            raise ValueError("an LLM function needs models, each with an llmConfig")
        if not is_llm and not all(model.version and model.uri and not model.llm_config for model in models):
            raise ValueError("models need a version and a uri, and only an LLM function's take an llmConfig")
        if not is_llm and self.llm_invocation_config and self.llm_invocation_config.priority:
            raise ValueError("llmInvocationConfig is only for LLM functions")
        return self

    def to_definition(self) -> Definition:
        default_health = Health(
            protocol=Protocol.GRPC if self.inference_url == "/grpc" else Protocol.HTTP,
            uri=self.health_uri or "/v2/health/ready",
            port=self.inference_port or DEFAULT_PORT,
            timeout=timedelta(seconds=10),
            expected_status_code=200,
        )
        only_models = not (self.container_image or self.helm_chart)
        return Definition.of_request(
            self,
            description=self.description or self.name,
            health=(self.health or default_health).model_dump(),
            container_args=self.container_args or (_TRITON if only_models else None),
            **{name: None for name, value in self if value == []},
        )


class LlmConfigUpdate(Wire):
    """A blank value unsets its field."""

    routing_method: MethodOrBlank | None = None
    token_rate_limit: TokenRateOrBlank | None = None

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("needs routingMethod or tokenRateLimit")
        return self


class ModelUpdate(Wire):
    model_name: Name
    llm_config: LlmConfigUpdate


class FunctionUpdate(Wire):
    tags: Tags | None = None
    annotations: Annotations | None = None
    rate_limit: RateLimit | None = None
    model_updates: list[ModelUpdate] | None = None
    llm_invocation_config: LlmInvocationConfig | None = None

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        require_unique("modelUpdates", (update.model_name for update in self.model_updates or ()))
        if not (self.changes() or self.shared()):
            raise ValueError("one of tags, rateLimit, modelUpdates, llmInvocationConfig and annotations is required")
        return self

    def changes(self) -> dict[str, object]:
        """Each field that is given is replaced whole."""
        labels: dict[str, object] = {"tags": self.tags, "annotations": self.annotations}
        labels = {name: value or None for name, value in labels.items() if value is not None}
        return labels | ({"rate_limit": RateLimit.of_request(self.rate_limit)} if self.rate_limit else {})

    def shared(self) -> Shared:
        models = {
            update.model_name: {field: value or None for field, value in update.llm_config if value is not None}
            for update in self.model_updates or ()
        }
        invocation = self.llm_invocation_config
        return Shared(models, LlmInvocationConfig.of_request(invocation) if invocation else None)


class ActiveInstance(Wire):
    instance_id: str
    function_id: UUID
    function_version_id: UUID
    nca_id: str
    instance_type: str
    gpu: str
    backend: str
    location: str
    instance_status: str
    icms_request_id: UUID
    instance_created_at: datetime
    instance_updated_at: datetime

    @classmethod
    def of(cls, workload: WorkloadView, instance: InstanceView) -> Self:
        launch, placement = workload.spec.launch, workload.spec.placement
        return cls(
            instance_id=instance.id,
            function_id=launch.function_id,
            function_version_id=launch.version_id,
            nca_id=launch.account,
            instance_type=placement.instance_type,
            gpu=placement.gpu,
            backend=instance.backend,
            location=instance.location,
            instance_status=instance.shown_state,
            icms_request_id=workload.id,
            instance_created_at=instance.created_at,
            instance_updated_at=instance.updated_at,
        )


class FunctionView(Definition):
    id: UUID
    version_id: UUID
    nca_id: str
    status: FunctionStatus
    created_at: datetime
    health_uri: str
    secrets: list[str] | None = None
    """Names only."""
    active_instances: list[ActiveInstance] | None = None

    @classmethod
    def of(cls, version: "Version", fleet: list[WorkloadView] | None = None, *, with_secrets: bool = False) -> Self:
        assert version.definition.health
        instances = [ActiveInstance.of(workload, each) for workload in fleet or () for each in workload.instances]
        return cls(
            **dict(version.definition.changed(annotations=None)),
            id=version.function_id,
            version_id=version.id,
            nca_id=version.account,
            status=version.status,
            created_at=version.created_at,
            health_uri=version.definition.health.uri,
            secrets=(version.secret_names or None) if with_secrets else None,
            active_instances=None if fleet is None else instances,
        )


class SharedView(Wire):
    """All that another account sees. A field that versions gain is hidden until it is listed here."""

    id: UUID
    version_id: UUID
    nca_id: str
    name: str
    description: str | None = None
    status: FunctionStatus
    function_type: FunctionType
    api_body_format: BodyFormat
    health: Health
    health_uri: str
    tags: list[str] | None = None
    created_at: datetime
    owned_by_different_account: Literal[True]


def view_for(account: str, version: "Version") -> FunctionView | SharedView:
    whole = FunctionView.of(version)
    if version.account == account:
        return whole
    return SharedView.model_validate(whole.model_dump() | {"ownedByDifferentAccount": True})


class OneFunction(Wire):
    function: FunctionView | SharedView


class FunctionList(Wire):
    functions: list[FunctionView | SharedView]


class FunctionIds(Wire):
    function_ids: list[UUID]
