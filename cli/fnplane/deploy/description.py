"""The schema of `fnplane.yaml`, the file that describes a function to `fnplane deploy`.

This module also translates that file into the API's JSON for a function definition and a deployment.
"""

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
from fnplane_contracts.bundles import PythonVersion
from fnplane_contracts.charts import ChartPolicy, ChartUrl, Values
from fnplane_contracts.enums import BundleRuntime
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
    """Return a pydantic validator that expands a plain string `s` to the mapping `{field: s}`."""
    return BeforeValidator(lambda value: {field: value} if isinstance(value, str) else value)


def _join_words(value: Any) -> Any:
    is_words = isinstance(value, list) and all(isinstance(word, str) for word in value)
    return shlex.join(value) if is_words else value


def _require_variable_names(value: Any) -> Any:
    if not (isinstance(value, list) and all(isinstance(name, str) and name.isidentifier() for name in value)):
        raise ValueError("must be a list of the names of environment variables, such as [HF_TOKEN], with no values")
    return value


def _require_python_version(value: Any) -> Any:
    try:
        return TypeAdapter(PythonVersion).validate_python(value)
    except ValidationError:
        raise ValueError("must be a version of Python from 3.9 on, such as 3.12") from None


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
    """The method that chooses an instance for each LLM request."""
    token_limit: TokenRateOrBlank | None = None
    """The limit on the LLM tokens that each calling account may use, such as `5000-M` for 5,000 a minute.

    Each of the function's models is counted separately.
    """
    priority: Priority | None = None
    """The priority of each calling account, which decides the order of queued requests."""


class FunctionDescription(ApiModel):
    """The contents of `fnplane.yaml`: what a function runs, and how it is deployed."""

    name: definitions.WorkloadName
    """The function's name. A later `fnplane deploy` with the same name updates the same function."""
    description: definitions.Description | None = None
    """A description of the function, for people."""
    tags: Annotated[definitions.Tags, OneOrMany] | None = None
    """The version's tags."""

    command: Annotated[definitions.Args, BeforeValidator(_join_words)] | None = None
    """The command that starts the function, as one string or a list of words.

    Without `image`, the command runs in the uploaded folder, and `$PORT` in it is the port to listen on. With `image`,
    it replaces the image's CMD.
    """
    directory: Text | None = None
    """The folder to upload, relative to this YAML file. The default is the folder that holds this file."""
    ignore: Annotated[list[Text], OneOrMany] | None = None
    """Patterns, in the syntax of `.gitignore`, for what to leave out of the upload."""
    requirements: Text | None = None
    """The file in the folder that lists the Python packages to install, or `none`.

    The default is `requirements.txt`, or else a `pyproject.toml` with dependencies.
    """
    python: Annotated[str, BeforeValidator(_require_python_version)] | None = None
    """The Python version to run the folder with, such as `3.12`."""
    base_image: definitions.Image | None = None
    """The image to run the folder in, in place of the control plane's default."""
    runtime: BundleRuntime | None = None
    """Whether the folder runs as a `process` or in a `container`.

    The default is a process if the credential may run one and a fitting cluster offers that.
    """
    image: definitions.Image | None = None
    """The container image that each instance runs, in place of an uploaded folder."""
    build: Text | None = None
    """The folder with the Dockerfile from which to build and push `image`, relative to this YAML file."""
    chart: ChartUrl | None = None
    """The URL of the Helm chart that is installed for each instance."""
    service: Annotated[str, Field(pattern=r"^[a-z]([a-z0-9-]*[a-z0-9])?$", max_length=63)] | None = None
    """The name of the chart's Service that receives calls."""
    values: Values | None = None
    """The chart's values."""
    chart_policy: Annotated[ChartPolicy, _shorthand_for("name")] | None = None
    """The policy against which the Helm chart is validated. The API calls it `helmValidationPolicy`."""

    port: Port | None = None
    """The port that the function's container listens on. The default is 8000.

    A process cannot set this, and must listen on `$PORT`. So a folder with this field runs in a container.
    """
    path: Uri = "/"
    """The URL path on the function's server to which calls are posted. `/grpc` makes it a gRPC function."""
    health: Annotated[HealthDescription, _shorthand_for("path")] = HealthDescription()
    """The health check's settings. A plain string is shorthand for the URL path to check."""
    llm: Annotated[LlmDescription, _shorthand_for("models")] | None = None
    """The settings that make this an LLM function. A plain string is shorthand for its model's name."""
    rate_limit: Annotated[RateLimit, _shorthand_for("rateLimit")] | None = None
    """The rate limit on each account's calls.

    It is a string such as `10-S,300-M` (10 calls a second and 300 a minute), or the API's whole `rateLimit` object.
    """

    env: dict[VariableName, Text] | None = None
    """Environment variables for the function's instances. The values are used literally, with no expansion."""
    secrets: Annotated[list[Annotated[str, Field(max_length=48)]], BeforeValidator(_require_variable_names)] | None = (
        None
    )
    """The names of the function's secrets.

    Each secret's value is read from the environment variable of the same name, in the shell that runs `fnplane deploy`.
    """
    models: list[FunctionResource] | None = None
    """The models to download for each instance."""
    resources: list[FunctionResource] | None = None
    """Files other than models to download for each instance."""
    volumes: dict[VolumeName, str] | None = None
    """The volumes to mount, as a mapping from a volume's name to its mount path.

    The cluster's owner must have declared each volume for this account.
    """
    telemetries: Telemetries | None = None
    """The saved destinations for the function's logs, metrics and traces, in the API's `telemetries` format."""

    gpu: ShortString = "CPU"
    """The GPU model of each instance, or `CPU`."""
    gpu_count: Annotated[Integer, Field(ge=1)] | None = None
    """The number of GPUs of each instance. The default is 1."""
    instance_type: ShortString | None = None
    """The name of the instance type, which must be one for the GPU model in `gpu`.

    It implies a number of GPUs, so it cannot be given with `gpuCount`.
    """
    clusters: Annotated[list[ShortString], OneOrMany] | None = None
    """The clusters that may run instances. The default is any."""
    regions: Annotated[list[ShortString], OneOrMany] | None = None
    """The regions that may run instances. The default is any."""
    attributes: Annotated[list[ShortString], OneOrMany] | None = None
    """The attributes (labels that describe a cluster) that a cluster must have to run the instances."""

    min_instances: MinInstances = 0
    """The minimum number of instances."""
    max_instances: MaxInstances | None = None
    """The maximum number of instances. The default is `minInstances`, or 1 if `minInstances` is 0."""
    concurrency: Concurrency = 1
    """The maximum number of calls that an instance handles at once."""
    scale_to_zero_after: ShortDuration | None = None
    """How long the function may go without a call before it scales down to `minInstances`.

    Despite this field's name, the function scales to zero only if `minInstances` is 0.
    """
    startup_timeout: ShortDuration | None = None
    """How long an instance may take to become healthy."""
    drain_timeout: ShortDuration | None = None
    """How long a stopping instance may take to finish its calls."""
    autoscaling: Autoscaling | None = None
    """The autoscaling settings, in the format of the API's `autoscalingConfiguration`."""

    @model_validator(mode="after")
    def _check_field_combinations(self) -> Self:
        if not ((self.command or "").strip() or self.image or self.chart):
            raise ConfigError((), "one of command, image and chart is required")
        if self.chart and not self.service:
            raise ConfigError(("chart",), "needs service, the name of its Service that takes calls")
        is_process = self.runtime is BundleRuntime.PROCESS or (self.image or "").startswith(PROCESS_SCHEME)
        folder_fields = ("directory", "ignore", "requirements", "python", "baseImage", "runtime")
        for fields, is_refused, reason in (
            (("image", "command", "env", "volumes"), self.chart, "cannot be given with chart, which has values"),
            (("service", "values", "chartPolicy"), not self.chart, "is only for a chart"),
            (folder_fields, not self.runs_folder, "is only for a command without an image"),
            (("build",), is_process or not self.image, "needs image, the name under which to push what is built"),
            (("baseImage",), is_process, "is not for a process, which runs without an image"),
            (("port",), is_process, "is not for a process, which listens on $PORT"),
            (("volumes",), is_process, "is not for a process, which sees its machine's files"),
            (("gpuCount",), self.instance_type, "cannot be given with instanceType, which has its own"),
        ):
            if is_refused and (present := [name for name in fields if name in self.model_dump(exclude_none=True)]):
                raise ConfigError((present[0],), reason)
        for key in self.env or ():
            if (
                key.startswith("NVCF_")
                or (is_process and key in PROCESS_VARIABLES)
                or (self.runs_folder and key == "PORT")
            ):
                raise ConfigError(("env", key), "is set by the platform")
        for field_path, names in ((("llm", "models"), self.llm and self.llm.models), (("secrets",), self.secrets)):
            if names and len(set(names)) < len(names):
                raise ConfigError(field_path, "has a name twice")
        if self.max_instances and self.min_instances > self.max_instances:
            raise ConfigError(("minInstances",), "must not be more than maxInstances")
        return self

    @property
    def runs_folder(self) -> bool:
        """Whether the function runs an uploaded folder, rather than an image or a chart."""
        return not (self.image or self.chart)

    @property
    def wanted_runtime(self) -> BundleRuntime | None:
        """The runtime that the file asks for, by name or with a field that only containers have."""
        return BundleRuntime.CONTAINER if self.port or self.volumes else self.runtime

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
        """Return the API's JSON for how the function is deployed: one item of `deploymentSpecifications`.

        Fields that have the same name in `fnplane.yaml` and in the API are copied unchanged, except those that this
        method sets explicitly.
        """
        return self.model_dump(include=set(GpuSpecFields.model_fields)) | {
            "gpu": gpu,
            "instanceType": instance_type,
            "maxInstances": self.max_instances or max(1, self.min_instances),
            "maxRequestConcurrency": self.concurrency,
            "volumes": [{"name": name, "mountPath": path} for name, path in sorted((self.volumes or {}).items())]
            or None,
            "configuration": self.values,
            "helmValidationPolicy": self.chart_policy,
            "autoscalingConfiguration": self.autoscaling,
        }
