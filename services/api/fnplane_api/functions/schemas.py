"""Response models of the function routes. The request models are in `fnplane_contracts`."""

from datetime import datetime, timedelta
from typing import Annotated, Literal, Self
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
from fnplane_api.store import Version
from fnplane_core.clients.api import FunctionStatus
from fnplane_core.clients.icms import InstanceView, WorkloadView
from fnplane_core.definitions import NamedSecrets, Tags, check_program, require_unique, without_blanks
from fnplane_core.llm import RoutingMethod
from fnplane_core.rates import RateLimit, token_windows_of
from fnplane_core.wire import Wire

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
    """How calls to this model are balanced across instances. A blank value is the same as none."""
    token_rate_limit: TokenRateOrBlank | None = None
    """The model's token limits, as `COUNT-UNIT` pairs separated by commas. A blank value is the same as none."""

    @field_validator("routing_method", "token_rate_limit")
    @classmethod
    def _blank_is_absent(cls, value: str | None) -> str | None:
        return value or None


class NewModel(Model):
    llm_config: NewLlmConfig | None = None
    """How calls to the model are routed and limited. Only LLM functions have it."""


class NewFunction(Definition):
    """A request to register a function version."""

    model_config = ConfigDict(extra="ignore")

    health_uri: Uri | None = None
    """The path of the default health check. It is ignored if `health` is given."""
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
        """Return the definition to store, with defaults for its description, health check and Triton arguments."""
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
    """A change to a model's LLM settings. A blank value unsets its field."""

    routing_method: MethodOrBlank | None = None
    """How calls to this model are balanced across instances. A blank value unsets it."""
    token_rate_limit: TokenRateOrBlank | None = None
    """The model's token limits, as `COUNT-UNIT` pairs separated by commas. A blank value unsets them."""

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("needs routingMethod or tokenRateLimit")
        return self


class ModelUpdate(Wire):
    model_name: Name
    """The name of the model to change."""
    llm_config: LlmConfigUpdate
    """The settings to change."""


class FunctionUpdate(Wire):
    tags: Tags | None = None
    """Tags that replace the version's tags. An empty list removes them."""
    annotations: Annotations | None = None
    """Annotations that replace the version's annotations. An empty object removes them."""
    rate_limit: RateLimit | None = None
    """A rate limit that replaces the version's rate limit."""
    model_updates: list[ModelUpdate] | None = None
    """Changes to the settings of an LLM function's models. They apply to every version."""
    llm_invocation_config: LlmInvocationConfig | None = None
    """Call priorities for every version of an LLM function. An empty object removes them."""

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        require_unique("modelUpdates", (update.model_name for update in self.model_updates or ()))
        if not (self.changes() or self.shared()):
            raise ValueError("one of tags, rateLimit, modelUpdates, llmInvocationConfig and annotations is required")
        return self

    def changes(self) -> dict[str, object]:
        """Return the new values of this version's own fields, by name. Each one replaces the old value entirely."""
        labels: dict[str, object] = {"tags": self.tags, "annotations": self.annotations}
        labels = {name: value or None for name, value in labels.items() if value is not None}
        return labels | ({"rate_limit": RateLimit.of_request(self.rate_limit)} if self.rate_limit else {})

    def shared(self) -> Shared:
        """Return the LLM settings in this request, which apply to every version of the function."""
        models = {
            update.model_name: {field: value or None for field, value in update.llm_config if value is not None}
            for update in self.model_updates or ()
        }
        invocation = self.llm_invocation_config
        return Shared(models, LlmInvocationConfig.of_request(invocation) if invocation else None)


class ActiveInstance(Wire):
    instance_id: str
    """The instance's id."""
    function_id: UUID
    """The function's id."""
    function_version_id: UUID
    """The version's id."""
    nca_id: str
    """The id of the account that owns the function."""
    instance_type: str
    """The instance's type."""
    gpu: str
    """The name of the instance's GPU."""
    backend: str
    """The cluster group that the instance runs in."""
    location: str
    """The name of the cluster that the instance runs on."""
    instance_status: str
    """The instance's state: `STARTING`, `RUNNING` or `TERMINATING`."""
    icms_request_id: UUID
    """The id of the GPU specification that the instance belongs to."""
    instance_created_at: datetime
    """When the instance was created."""
    instance_updated_at: datetime
    """When the instance's state last changed."""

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
    """A function version, as its owner sees it."""

    id: UUID
    """The function's id."""
    version_id: UUID
    """The version's id."""
    nca_id: str
    """The id of the account that owns the function."""
    status: FunctionStatus
    """The version's deployment status."""
    created_at: datetime
    """When the version was registered."""
    health_uri: str
    """The path of the health check, the same as `health.uri`."""
    secrets: list[str] | None = None
    """The names of the version's secrets. Their values are never returned."""
    active_instances: list[ActiveInstance] | None = None
    """The version's instances. Only a request for a single version returns them."""

    @classmethod
    def of(cls, version: Version, fleet: list[WorkloadView] | None = None, *, with_secrets: bool = False) -> Self:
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
    """A function version, as an account other than its owner sees it.

    The fields are an allowlist, so a field that is added to versions stays hidden until it is added here.
    """

    id: UUID
    """The function's id."""
    version_id: UUID
    """The version's id."""
    nca_id: str
    """The id of the account that owns the function."""
    name: str
    """The function's name."""
    description: str | None = None
    """A description of the function."""
    status: FunctionStatus
    """The version's deployment status."""
    function_type: FunctionType
    """The kind of function."""
    api_body_format: BodyFormat
    """The format of request bodies."""
    health: Health
    """The version's health check."""
    health_uri: str
    """The path of the health check, the same as `health.uri`."""
    tags: list[str] | None = None
    """The version's tags."""
    created_at: datetime
    """When the version was registered."""
    owned_by_different_account: Literal[True]
    """Always true, because another account owns the function."""


def view_for(account: str, version: Version) -> FunctionView | SharedView:
    """Return the full view of a version for its owner, and the restricted view for any other account."""
    whole = FunctionView.of(version)
    if version.account == account:
        return whole
    return SharedView.model_validate(whole.model_dump() | {"ownedByDifferentAccount": True})


class OneFunction(Wire):
    function: FunctionView | SharedView
    """The function version."""


class FunctionList(Wire):
    functions: list[FunctionView | SharedView]
    """One entry for each function version."""


class FunctionIds(Wire):
    function_ids: list[UUID]
    """The ids of the functions."""
