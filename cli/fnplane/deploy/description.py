"""The schema of `fnplane.yaml`, and its translation to the API's definition and deployment specification."""

import re
import shlex
from datetime import timedelta
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, model_validator

from fnplane.deploy.config_file import ConfigError
from fnplane_contracts import definitions
from fnplane_contracts.api.deployments import Concurrency, GpuSpecFields, ShortString
from fnplane_contracts.api.function_requests import RoutingMethodOrBlank, TokenRateOrBlank
from fnplane_contracts.api.functions import DEFAULT_PORT, FunctionResource, HealthProtocol, Name, Port, Uri
from fnplane_contracts.base import ApiModel, Integer, Text
from fnplane_contracts.charts import ChartPolicy, ChartUrl, Values
from fnplane_contracts.llm import Priority
from fnplane_contracts.rate_limits import RateLimit
from fnplane_contracts.telemetries import Telemetries
from fnplane_contracts.workloads import (
    PROCESS_SCHEME,
    PROCESS_VARIABLES,
    Autoscaling,
    MaxInstances,
    MinInstances,
    VolumeName,
)

_SHORT_DURATION = re.compile(r"(?:(\d{1,3})d)?(?:(\d{1,6})h)?(?:(\d{1,6})m)?(?:(\d{1,8})s)?")


def parse_duration(value: object) -> timedelta:
    """Parse a duration such as `90s`, `1h30m` or ISO 8601. Raise `ValueError` unless it is from 1s to 364d."""
    text = str(value).replace(" ", "")
    if parts := _SHORT_DURATION.fullmatch(text):
        text = "P{}DT{}H{}M{}S".format(*parts.groups("0"))
    try:
        duration = TypeAdapter(timedelta).validate_python(text.upper()) if text[0] in "Pp" else None
    except ValidationError:
        duration = None
    if duration is None or not timedelta(seconds=1) <= duration <= timedelta(days=364):
        raise ValueError("must be a time with its unit, such as 90s, 30m or 1h30m, from 1s to 364d")
    return duration


def _shorthand_for(field: str) -> BeforeValidator:
    """Return a validator that accepts a plain string as shorthand for the mapping `{field: string}`."""
    return BeforeValidator(lambda value: {field: value} if isinstance(value, str) else value)


def _join_words(value: Any) -> Any:
    is_words = isinstance(value, list) and all(isinstance(word, str) for word in value)
    return shlex.join(value) if is_words else value


def _require_variable_names(value: Any) -> Any:
    if not (isinstance(value, list) and all(isinstance(name, str) and name.isidentifier() for name in value)):
        raise ValueError("must be a list of the names of environment variables, such as [HF_TOKEN], with no values")
    return value


ShortDuration = Annotated[timedelta, BeforeValidator(parse_duration)]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_.-]*$", max_length=256)]
OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class HealthDescription(ApiModel):
    """The health check of a function's instances."""

    path: Uri = "/health"
    """The path to check."""
    port: Port | None = None
    """The port to check. The default is the function's port."""
    timeout: ShortDuration = timedelta(seconds=10)
    """How long to wait for the check's response."""
    status: Annotated[Integer, Field(ge=200, le=599)] = 200
    """The HTTP status that means healthy."""
    protocol: HealthProtocol | None = None
    """The check's protocol. The default is gRPC if the function's path is `/grpc`, and otherwise HTTP."""


class LlmDescription(ApiModel):
    """The settings that make a function an LLM function."""

    models: Annotated[list[Name], Field(min_length=1), OneOrMany]
    """The names of the models that the function serves."""
    routes: Annotated[list[Uri], Field(min_length=1), OneOrMany] = Field(["/v1/chat/completions", "/v1/completions"])
    """The OpenAI routes that the function serves."""
    routing: RoutingMethodOrBlank | None = None
    """The method by which requests are routed to instances."""
    token_limit: TokenRateOrBlank | None = None
    """The rate limit on tokens."""
    priority: Priority | None = None
    """The priorities of callers' requests."""


class FunctionDescription(ApiModel):
    """The contents of `fnplane.yaml`: what a function runs, and how it is deployed."""

    name: definitions.WorkloadName
    """The function's name, by which later deploys find it."""
    description: definitions.Description | None = None
    """A description of the function, for people."""
    tags: Annotated[definitions.Tags, OneOrMany] | None = None
    """The version's tags."""

    command: Annotated[definitions.Args, BeforeValidator(_join_words)] | None = None
    """The command, as text or a list of words.

    Alone it runs as a process, and with `image` it replaces the image's CMD.
    """
    directory: Text | None = None
    """The directory of a process's code, relative to the file. The default is the file's own directory."""
    ignore: Annotated[list[Text], OneOrMany] | None = None
    """Patterns for entries in the directory that are not code."""
    image: definitions.Image | None = None
    """A container image."""
    chart: ChartUrl | None = None
    """The URL of a Helm chart."""
    service: Annotated[str, Field(pattern=r"^[a-z]([a-z0-9-]*[a-z0-9])?$", max_length=63)] | None = None
    """The name of the chart's Service that receives calls."""
    values: Values | None = None
    """The chart's values."""
    chart_policy: Annotated[ChartPolicy, _shorthand_for("name")] | None = None
    """The chart's `helmValidationPolicy`."""

    port: Port | None = None
    """The port that a container listens on. The default is 8000. A process listens on `$PORT`."""
    path: Uri = "/"
    """The path that calls are posted to. `/grpc` makes it a gRPC function."""
    health: Annotated[HealthDescription, _shorthand_for("path")] = HealthDescription()
    """The health check, or just its path."""
    llm: Annotated[LlmDescription, _shorthand_for("models")] | None = None
    """The settings of an LLM function, or just its model's name."""
    rate_limit: Annotated[RateLimit, _shorthand_for("rateLimit")] | None = None
    """The rate limit on calls, such as `10-S,300-M`, or the API's whole mapping."""

    env: dict[VariableName, Text] | None = None
    """Environment variables. Their values are taken as written."""
    secrets: Annotated[list[Annotated[str, Field(max_length=48)]], BeforeValidator(_require_variable_names)] | None = (
        None
    )
    """The names of variables in the environment of `fnplane deploy`, whose values become the function's secrets."""
    models: list[FunctionResource] | None = None
    """The models to download."""
    resources: list[FunctionResource] | None = None
    """Other files to download."""
    volumes: dict[VolumeName, str] | None = None
    """The mount path for each named volume."""
    telemetries: Telemetries | None = None
    """The telemetry endpoints, as in the API."""

    gpu: ShortString = "CPU"
    """The GPU model of each instance, or `CPU`."""
    gpu_count: Annotated[Integer, Field(ge=1)] | None = None
    """The number of GPUs of each instance. The default is 1."""
    instance_type: ShortString | None = None
    """The instance type, as an alternative to `gpuCount`."""
    clusters: Annotated[list[ShortString], OneOrMany] | None = None
    """The clusters that may run instances. The default is any."""
    regions: Annotated[list[ShortString], OneOrMany] | None = None
    """The regions that may run instances. The default is any."""
    attributes: Annotated[list[ShortString], OneOrMany] | None = None
    """The attributes that a cluster must have."""

    min_instances: MinInstances = 0
    """The minimum number of instances."""
    max_instances: MaxInstances | None = None
    """The maximum number of instances. The default is the minimum, or 1 if that is 0."""
    concurrency: Concurrency = 1
    """The maximum number of calls that an instance handles at once."""
    scale_to_zero_after: ShortDuration | None = None
    """How long the function may be idle before it scales to zero."""
    startup_timeout: ShortDuration | None = None
    """How long an instance may take to become healthy."""
    drain_timeout: ShortDuration | None = None
    """How long a stopping instance may take to finish its calls."""
    autoscaling: Autoscaling | None = None
    """The API's `autoscalingConfiguration`."""

    @model_validator(mode="after")
    def _check_field_combinations(self) -> Self:
        if not (self.command or self.image or self.chart):
            raise ConfigError((), "one of command, image and chart is required")
        if self.chart and not self.service:
            raise ConfigError(("chart",), "needs service, the name of its Service that takes calls")
        is_process = self.is_local or (self.image or "").startswith(PROCESS_SCHEME)
        for fields, is_refused, reason in (
            (("image", "command", "env", "volumes"), self.chart, "cannot be given with chart, which has values"),
            (("service", "values", "chartPolicy"), not self.chart, "is only for a chart"),
            (("directory", "ignore"), not self.is_local, "is only for a command without an image"),
            (("port",), is_process, "is not for a process, which listens on $PORT"),
            (("volumes",), is_process, "is not for a process, which sees its machine's files"),
            (("gpuCount",), self.instance_type, "cannot be given with instanceType, which has its own"),
        ):
            if is_refused and (present := [name for name in fields if name in self.model_dump(exclude_none=True)]):
                raise ConfigError((present[0],), reason)
        for key in self.env or ():
            if key.startswith("NVCF_") or (is_process and key in PROCESS_VARIABLES):
                raise ConfigError(("env", key), "is set by the platform")
        for field_path, names in ((("llm", "models"), self.llm and self.llm.models), (("secrets",), self.secrets)):
            if names and len(set(names)) < len(names):
                raise ConfigError(field_path, "has a name twice")
        if self.max_instances and self.min_instances > self.max_instances:
            raise ConfigError(("minInstances",), "must not be more than maxInstances")
        return self

    @property
    def is_local(self) -> bool:
        """Whether the function is a process whose code is in a local directory."""
        return not (self.image or self.chart)

    def to_api_definition(self, image: str | None) -> dict[str, Any]:
        """Return the API's JSON for the function's definition, without its secrets."""
        health = self.health
        return self.model_dump(include={"name", "description", "tags", "rate_limit", "resources", "telemetries"}) | {
            "functionType": "LLM" if self.llm else "DEFAULT",
            "containerImage": image,
            "containerArgs": self.command,
            "containerEnvironment": [{"key": key, "value": value} for key, value in sorted((self.env or {}).items())],
            "helmChart": self.chart,
            "helmChartServiceName": self.service,
            "inferenceUrl": self.path,
            "inferencePort": self.port,
            "health": {
                "protocol": health.protocol or (HealthProtocol.GRPC if self.path == "/grpc" else HealthProtocol.HTTP),
                "uri": health.path,
                "port": health.port or self.port or DEFAULT_PORT,
                "timeout": health.timeout,
                "expectedStatusCode": health.status,
            },
            "models": self._models(),
            "llmInvocationConfig": {"priority": self.llm.priority} if self.llm and self.llm.priority else None,
        }

    def _models(self) -> list[dict[str, Any]]:
        models = [model.model_dump() for model in self.models or ()]
        if not (llm := self.llm):
            return models
        if unserved := [n for n, model in enumerate(models) if model["name"] not in llm.models]:
            raise ConfigError(("models", unserved[0]), "must be one of llm.models; other downloads go under resources")
        config = {"uris": llm.routes, "routingMethod": llm.routing, "tokenRateLimit": llm.token_limit}
        downloads = {model["name"]: model for model in models}
        return [downloads.get(name, {}) | {"name": name, "llmConfig": config} for name in llm.models]

    def to_api_specification(self, gpu: str, instance_type: str) -> dict[str, Any]:
        """Return the API's JSON for the function's one deployment specification.

        A field with the same name in both is copied, unless it is translated here.
        """
        return self.model_dump(include=set(GpuSpecFields.model_fields)) | {
            "gpu": gpu,
            "instanceType": instance_type,
            "maxInstances": self.max_instances or max(1, self.min_instances),
            "maxRequestConcurrency": self.concurrency,
            "volumes": [{"name": name, "mountPath": path} for name, path in sorted((self.volumes or {}).items())],
            "configuration": self.values,
            "helmValidationPolicy": self.chart_policy,
            "autoscalingConfiguration": self.autoscaling,
        }
