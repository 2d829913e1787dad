"""The schema of `fnplane.yaml`, the file that describes a function to `fnplane deploy`.

This module also translates that file into the API's JSON for a function definition and a deployment.
"""

from datetime import timedelta
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from fnplane.deploy.field_types import (
    ONE_OR_MANY,
    Command,
    Labels,
    Python,
    SecretNames,
    ShortDuration,
    Variables,
    Volumes,
    not_a_switch,
    shorthand_for,
)
from fnplane.deploy.notation import parse_gpu
from fnplane.deploy.shell_syntax import CommandRules
from fnplane.deploy.validation import ConfigError, as_error_of
from fnplane_contracts import definitions
from fnplane_contracts.api.deployments import Concurrency, GpuSpecFields, ShortString
from fnplane_contracts.api.function_requests import RoutingMethodOrBlank, TokenRateOrBlank
from fnplane_contracts.api.functions import DEFAULT_PORT, FunctionResource, HealthProtocol, Name, Port, Uri
from fnplane_contracts.base import ApiModel, Integer, Text
from fnplane_contracts.charts import ChartPolicy, ChartUrl, Values
from fnplane_contracts.enums import BundleRuntime
from fnplane_contracts.llm import Priority
from fnplane_contracts.rate_limits import RateLimit
from fnplane_contracts.telemetries import Telemetries
from fnplane_contracts.web import HostHeader, SessionAffinity
from fnplane_contracts.workloads import (
    PROCESS_SCHEME,
    PROCESS_VARIABLES,
    Autoscaling,
    MaxInstances,
    MinInstances,
)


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

    models: Annotated[list[Annotated[Name, not_a_switch("the model's name")]], Field(min_length=1), ONE_OR_MANY]
    """The names of the models that the function serves."""
    routes: Annotated[list[Uri], Field(min_length=1), ONE_OR_MANY] = Field(["/v1/chat/completions", "/v1/completions"])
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
    tags: Annotated[definitions.Tags, ONE_OR_MANY] | None = None
    """The version's tags."""

    command: Command | None = None
    """The command that starts the function, as one string or a list of words.

    Without `image`, the command runs in the uploaded folder, and `$HOST` and `$PORT` in it say where to listen. With
    `image`, it replaces the image's CMD. No shell runs it, so write `sh -c '...'` for `&&`, a pipe or another variable.
    """
    directory: Text | None = None
    """The folder to upload, relative to this YAML file. The default is the folder that holds this file."""
    ignore: Annotated[list[Text], ONE_OR_MANY] | None = None
    """Patterns, in the syntax of `.gitignore`, for what to leave out of the upload."""
    requirements: Text | None = None
    """The file in the folder that lists the Python packages to install, or `none`.

    The default is `requirements.txt`, or else a `pyproject.toml` with dependencies.
    """
    python: Python | None = None
    """The Python version to run the folder with, such as `3.12`."""
    base_image: definitions.Image | None = None
    """The image to run the folder in, in place of the control plane's default."""
    runtime: BundleRuntime | None = None
    """Whether the folder runs as a `process` or in a `container`.

    The default is a process if the credential may run one and a fitting cluster offers that.
    """
    image: definitions.Image | None = None
    """The container image that each instance runs, in place of an uploaded folder."""
    build: Annotated[Text, not_a_switch("the folder with the Dockerfile, such as `.`")] | None = None
    """The folder with the Dockerfile from which to build and push `image`, relative to this YAML file."""
    chart: ChartUrl | None = None
    """The URL of the Helm chart that is installed for each instance."""
    service: Annotated[str, Field(pattern=r"^[a-z]([a-z0-9-]*[a-z0-9])?$", max_length=63)] | None = None
    """The name of the chart's Service that receives calls."""
    values: Values | None = None
    """The chart's values."""
    chart_policy: Annotated[ChartPolicy, shorthand_for("name", ChartPolicy)] | None = None
    """The policy against which the Helm chart is validated. The API calls it `helmValidationPolicy`."""

    port: Port | None = None
    """The port that the function's container listens on. The default is 8000.

    A process cannot set this, and must listen on `$PORT`. So a folder with this field runs in a container.
    """
    path: Uri = "/"
    """The URL path on the function's server to which calls are posted. `/grpc` makes it a gRPC function."""
    health: Annotated[
        HealthDescription, shorthand_for("path", HealthDescription), not_a_switch("a path, such as /health")
    ] = HealthDescription()
    """The health check's settings. A plain string is shorthand for the URL path to check."""
    llm: (
        Annotated[
            LlmDescription,
            shorthand_for("models", LlmDescription),
            not_a_switch("the name of the model, as in `llm: acme/tiny`"),
        ]
        | None
    ) = None
    """The settings that make this an LLM function. A plain string is shorthand for its model's name."""
    rate_limit: Annotated[RateLimit, shorthand_for("rateLimit", RateLimit)] | None = None
    """The rate limit on each account's calls.

    It is a string such as `10-S,300-M` (10 calls a second and 300 a minute), or the API's whole `rateLimit` object.
    """
    session_affinity: Annotated[SessionAffinity, not_a_switch("`{header: NAME}` or `{cookie: NAME}`")] | None = None
    """A header or cookie whose session ids keep calls on one instance, as `Mcp-Session-Id` always does."""
    host_header: HostHeader | None = None
    """Whether `Host` has the function's `public` host or the `instance`'s address. By default, fnplane chooses."""

    env: Variables | None = None
    """Environment variables for the function's instances, as a mapping or as a list of `NAME=value`.

    Nothing in a value is expanded, so `${NAME}` is refused. Write `$${NAME}` for that text.
    """
    secrets: SecretNames | None = None
    """The names of the function's secrets, which it gets as environment variables and in its secrets file.

    A value comes from `envFile`, or else from the shell's variable of that name. None is needed once the function has
    the secret.
    """
    env_file: Annotated[Text, Field(min_length=1), not_a_switch("the file's name, such as .env")] | None = None
    """A file of `NAME=value` lines with the secrets' values, relative to this YAML file. It is never uploaded.

    If `secrets` is not given, every variable in the file is a secret.
    """
    models: list[FunctionResource] | None = None
    """The models to download for each instance."""
    resources: list[FunctionResource] | None = None
    """Files other than models to download for each instance."""
    volumes: Volumes | None = None
    """The volumes to mount, as a mapping from a volume's name to its mount path.

    The cluster's owner must have declared each volume for this account.
    """
    telemetries: Telemetries | None = None
    """The saved destinations for the function's logs, metrics and traces, in the API's `telemetries` format."""

    gpu: ShortString = "CPU"
    """The GPU model of each instance, or `CPU`. It may have a count, as in `H100:2`."""
    gpu_count: Annotated[Integer, Field(ge=1)] | None = None
    """The number of GPUs of each instance. The default is 1."""
    instance_type: ShortString | None = None
    """The name of the instance type, which must be one for the GPU model in `gpu`.

    It implies a number of GPUs, so it cannot be given with `gpuCount`.
    """
    clusters: Labels[ShortString] | None = None
    """The clusters that may run instances. The default is any."""
    regions: Labels[ShortString] | None = None
    """The regions that may run instances. The default is any."""
    attributes: Labels[ShortString] | None = None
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

    @model_validator(mode="before")
    @classmethod
    def _read_command_and_gpu(cls, data: Any) -> Any:
        """Bring the two fields whose meaning depends on others into their one form."""
        if not isinstance(data, dict):
            return data
        data, image = dict(data), str(data.get("image") or "")
        rules = CommandRules.of(image, is_folder=not image)
        with as_error_of("command"):
            if isinstance(command := data.get("command"), str):
                data["command"] = rules.check_text(command)
            elif isinstance(command, list):
                if not all(isinstance(word, str) for word in command):
                    raise ValueError("each word must be text; quote one that has `: ` in it, or is empty, ~ or null")
                data["command"] = rules.check_words(command)
        if isinstance(data.get("gpu"), str):
            with as_error_of("gpu"):
                data["gpu"], count = parse_gpu(data["gpu"])
                if count and (data.get("instanceType") or str(data.get("gpuCount") or count) != str(count)):
                    raise ValueError("has a count, so it cannot be given with gpuCount or instanceType")
            data |= {"gpuCount": count} if count else {}
        return data

    @model_validator(mode="after")
    def _check_field_combinations(self) -> Self:
        if not ((self.command or "").strip() or self.image or self.chart):
            raise ConfigError((), "one of command, image and chart is required")
        if self.chart and not self.service:
            raise ConfigError(("chart",), "needs service, the name of its Service that takes calls")
        is_process = self._is_process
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
            if self._is_reserved(key):
                raise ConfigError(("env", key), "is set by the platform")
        for index, name in enumerate(self.secrets or ()):
            if problem := self.secret_name_problem(name):
                raise ConfigError(("secrets", index), f"{name} {problem}")
        for field_path, names in ((("llm", "models"), self.llm and self.llm.models), (("secrets",), self.secrets)):
            if names and len(set(names)) < len(names):
                raise ConfigError(field_path, "has a name twice")
        if self.max_instances and self.min_instances > self.max_instances:
            raise ConfigError(("minInstances",), "must not be more than maxInstances")
        return self

    def secret_name_problem(self, name: str) -> str:
        """Return why a secret cannot become the environment variable `name`, or an empty string if it can."""
        if self._is_reserved(name) and not self.chart:
            return "is set by the platform"
        return "is also in `env`" if name in (self.env or ()) else ""

    def _is_reserved(self, variable: str) -> bool:
        is_set_by_agent = (self._is_process and variable in PROCESS_VARIABLES) or (
            self.runs_folder and variable == "PORT"
        )
        return is_set_by_agent or variable.startswith("NVCF_")

    @property
    def _is_process(self) -> bool:
        return self.runtime is BundleRuntime.PROCESS or (self.image or "").startswith(PROCESS_SCHEME)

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
        copied = {"name", "description", "tags", "rate_limit", "resources", "telemetries"}
        return self.model_dump(include=copied | {"session_affinity", "host_header"}) | {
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
