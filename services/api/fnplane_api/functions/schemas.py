"""Requests and replies of the function routes, and the rules that span several fields."""

import shlex
from datetime import datetime, timedelta
from typing import Annotated, Any, Self
from uuid import UUID

from pydantic import ConfigDict, field_validator, model_validator

from fnplane_api.functions.model import (
    DEFAULT_PORT,
    Definition,
    FunctionType,
    Health,
    Protocol,
    Tags,
    Uri,
    require_unique,
)
from fnplane_api.secrets.schemas import NamedSecrets
from fnplane_api.store import Version
from fnplane_core.clients.api import FunctionStatus
from fnplane_core.clients.icms import InstanceView, WorkloadView
from fnplane_core.rates import RateLimit
from fnplane_core.wire import Choice, Wire, refused
from fnplane_core.workloads import PROCESS_SCHEME, PROCESS_VARIABLES, InstanceState

_ENVIRONMENT_BYTES = 120 * 1024
_TRITON = "tritonserver --model-repository=/config/models"

NoLlmRouting = Annotated[None, refused("LLM routing is not supported")]


class Telemetries(Wire):
    logs_telemetry_id: UUID | None = None
    metrics_telemetry_id: UUID | None = None
    traces_telemetry_id: UUID | None = None

    @model_validator(mode="after")
    def _names_one(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("needs logsTelemetryId, metricsTelemetryId or tracesTelemetryId")
        return self


class NewFunction(Definition):
    model_config = ConfigDict(extra="ignore")

    health_uri: Uri | None = None
    secrets: NamedSecrets | None = None
    telemetries: Telemetries | None = None
    llm_invocation_config: NoLlmRouting = None

    @model_validator(mode="before")
    @classmethod
    def _blank_is_absent(cls, given: Any) -> Any:
        """Go clients send an empty string for a field that they have not set."""
        return {name: value for name, value in given.items() if value != ""} if isinstance(given, dict) else given

    @field_validator("container_args")
    @classmethod
    def _splits(cls, args: str | None) -> str | None:
        try:
            shlex.split(args or "")
        except ValueError as error:
            raise ValueError(f"must split as a shell would ({str(error).lower()})") from error
        return args

    @model_validator(mode="after")
    def _has_one_thing_to_run(self) -> Self:
        if not (self.container_image or self.helm_chart or self.models):
            raise ValueError("one of containerImage, helmChart and models is required")
        if self.helm_chart and (self.container_image or self.container_args or self.container_environment):
            raise ValueError("helmChart cannot be given with containerImage, containerArgs or containerEnvironment")
        if bool(self.helm_chart) != bool(self.helm_chart_service_name):
            raise ValueError("helmChartServiceName is required with helmChart, and refused without it")
        if self.is_process and not (self.container_image or "").startswith(f"{PROCESS_SCHEME}/"):
            raise ValueError(f"containerImage must be {PROCESS_SCHEME} and an absolute directory")
        if self.is_process and not any(shlex.split(self.container_args or "")[:1]):
            raise ValueError(f"containerArgs must give the command of a {PROCESS_SCHEME} function")
        return self

    @model_validator(mode="after")
    def _sets_only_its_own_variables(self) -> Self:
        variables = self.container_environment or []
        if sum(len(f"{variable.key}={variable.value}".encode()) for variable in variables) > _ENVIRONMENT_BYTES:
            raise ValueError(f"containerEnvironment can hold {_ENVIRONMENT_BYTES} bytes in all")
        keys = [variable.key for variable in variables]
        require_unique("containerEnvironment", keys)
        for key in keys:
            if key.startswith("NVCF_") or (self.is_process and key in PROCESS_VARIABLES):
                raise ValueError(f"containerEnvironment cannot set {key}, which is reserved for the platform")
        return self

    @model_validator(mode="after")
    def _has_whole_models(self) -> Self:
        models, is_llm = self.models or [], self.function_type is FunctionType.LLM
        require_unique("models", (model.name for model in models))
        if is_llm and not (models and all(model.llm_config for model in models)):
            raise ValueError("an LLM function needs models, each with an llmConfig")
        if not is_llm and not all(model.version and model.uri and not model.llm_config for model in models):
            raise ValueError("models need a version and a uri, and only an LLM function's take an llmConfig")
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


class FunctionUpdate(Wire):
    tags: Tags | None = None
    rate_limit: RateLimit | None = None
    model_updates: NoLlmRouting = None
    llm_invocation_config: NoLlmRouting = None

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not self.changes():
            raise ValueError("one of tags, rateLimit, modelUpdates and llmInvocationConfig is required")
        return self

    def changes(self) -> dict[str, object]:
        """Each field that is given is replaced whole."""
        tags: dict[str, object] = {} if self.tags is None else {"tags": self.tags or None}
        return tags | ({"rate_limit": RateLimit.of_request(self.rate_limit)} if self.rate_limit else {})


class Visibility(Choice):
    PRIVATE = "private"
    AUTHORIZED = "authorized"
    PUBLIC = "public"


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
        shown_as_is = instance.state in (InstanceState.RUNNING, InstanceState.TERMINATING)
        return cls(
            instance_id=instance.id,
            function_id=launch.function_id,
            function_version_id=launch.version_id,
            nca_id=launch.account,
            instance_type=placement.instance_type,
            gpu=placement.gpu,
            backend=instance.backend,
            location=instance.location,
            instance_status=instance.state if shown_as_is else InstanceState.STARTING,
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
    def of(cls, version: Version, fleet: list[WorkloadView] | None = None, *, with_secrets: bool = False) -> Self:
        assert version.definition.health
        instances = [ActiveInstance.of(workload, each) for workload in fleet or () for each in workload.instances]
        return cls(
            **dict(version.definition),
            id=version.function_id,
            version_id=version.id,
            nca_id=version.account,
            status=version.status,
            created_at=version.created_at,
            health_uri=version.definition.health.uri,
            secrets=(version.secret_names or None) if with_secrets else None,
            active_instances=None if fleet is None else instances,
        )


class OneFunction(Wire):
    function: FunctionView


class FunctionList(Wire):
    functions: list[FunctionView]


class FunctionIds(Wire):
    function_ids: list[UUID]
