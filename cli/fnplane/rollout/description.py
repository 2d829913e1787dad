"""The schema of `fnplane.yaml`, and its translation to the API's definition and deployment specification."""

import shlex
from datetime import timedelta
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from fnplane.rollout.durations import duration_of
from fnplane.rollout.source import Mistake
from fnplane_api.deployments.model import Concurrency, MaxInstances, MinInstances, Word
from fnplane_api.functions.model import DEFAULT_PORT, Artifact, Name, Port, Protocol, Uri
from fnplane_api.functions.schemas import MethodOrBlank, TokenRateOrBlank
from fnplane_core import definitions
from fnplane_core.charts import ChartPolicy, ChartUrl, Values
from fnplane_core.llm import Priority
from fnplane_core.rates import RateLimit
from fnplane_core.telemetries import Telemetries
from fnplane_core.wire import Integer, Text, Wire
from fnplane_core.workloads import PROCESS_SCHEME, PROCESS_VARIABLES, Autoscaling, VolumeName


def _short_for(field: str) -> BeforeValidator:
    """Return a validator that accepts a plain string as shorthand for the mapping `{field: string}`."""
    return BeforeValidator(lambda given: {field: given} if isinstance(given, str) else given)


def _joined(given: Any) -> Any:
    is_words = isinstance(given, list) and all(isinstance(word, str) for word in given)
    return shlex.join(given) if is_words else given


def _only_names(given: Any) -> Any:
    if not (isinstance(given, list) and all(isinstance(it, str) and it.isidentifier() for it in given)):
        raise ValueError("must be a list of the names of environment variables, such as [HF_TOKEN], with no values")
    return given


Span = Annotated[timedelta, BeforeValidator(duration_of)]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_.-]*$", max_length=256)]
Listed = BeforeValidator(lambda given: [given] if isinstance(given, str) else given)


class Health(Wire):
    """The health check of a function's instances."""

    path: Uri = "/health"
    """The path to check."""
    port: Port | None = None
    """The port to check. The default is the function's port."""
    timeout: Span = timedelta(seconds=10)
    """How long to wait for the check's response."""
    status: Annotated[Integer, Field(ge=200, le=599)] = 200
    """The HTTP status that means healthy."""
    protocol: Protocol | None = None
    """The check's protocol. The default is gRPC if the function's path is `/grpc`, and otherwise HTTP."""


class Llm(Wire):
    """The settings that make a function an LLM function."""

    models: Annotated[list[Name], Field(min_length=1), Listed]
    """The names of the models that the function serves."""
    routes: Annotated[list[Uri], Field(min_length=1), Listed] = Field(["/v1/chat/completions", "/v1/completions"])
    """The OpenAI routes that the function serves."""
    routing: MethodOrBlank | None = None
    """The method by which requests are routed to instances."""
    token_limit: TokenRateOrBlank | None = None
    """The rate limit on tokens."""
    priority: Priority | None = None
    """The priorities of callers' requests."""


class Description(Wire):
    """The contents of `fnplane.yaml`: what a function runs, and how it is deployed."""

    name: definitions.WorkloadName
    """The function's name, by which later deploys find it."""
    description: definitions.Description | None = None
    """A description of the function, for people."""
    tags: Annotated[definitions.Tags, Listed] | None = None
    """The version's tags."""

    command: Annotated[definitions.Args, BeforeValidator(_joined)] | None = None
    """The command, as text or a list of words.

    Alone it runs as a process, and with `image` it replaces the image's CMD.
    """
    directory: Text | None = None
    """The directory of a process's code, relative to the file. The default is the file's own directory."""
    ignore: Annotated[list[Text], Listed] | None = None
    """Patterns for entries in the directory that are not code."""
    image: definitions.Image | None = None
    """A container image."""
    chart: ChartUrl | None = None
    """The URL of a Helm chart."""
    service: Annotated[str, Field(pattern=r"^[a-z]([a-z0-9-]*[a-z0-9])?$", max_length=63)] | None = None
    """The name of the chart's Service that receives calls."""
    values: Values | None = None
    """The chart's values."""
    chart_policy: Annotated[ChartPolicy, _short_for("name")] | None = None
    """The chart's `helmValidationPolicy`."""

    port: Port | None = None
    """The port that a container listens on. The default is 8000. A process listens on `$PORT`."""
    path: Uri = "/"
    """The path that calls are posted to. `/grpc` makes it a gRPC function."""
    health: Annotated[Health, _short_for("path")] = Health()
    """The health check, or just its path."""
    llm: Annotated[Llm, _short_for("models")] | None = None
    """The settings of an LLM function, or just its model's name."""
    rate_limit: Annotated[RateLimit, _short_for("rateLimit")] | None = None
    """The rate limit on calls, such as `10-S,300-M`, or the API's whole mapping."""

    env: dict[VariableName, Text] | None = None
    """Environment variables. Their values are taken as written."""
    secrets: Annotated[list[Annotated[str, Field(max_length=48)]], BeforeValidator(_only_names)] | None = None
    """The names of variables in the environment of `fnplane deploy`, whose values become the function's secrets."""
    models: list[Artifact] | None = None
    """The models to download."""
    resources: list[Artifact] | None = None
    """Other files to download."""
    volumes: dict[VolumeName, str] | None = None
    """The mount path for each named volume."""
    telemetries: Telemetries | None = None
    """The telemetry endpoints, as in the API."""

    gpu: Word = "CPU"
    """The GPU model of each instance, or `CPU`."""
    gpu_count: Annotated[Integer, Field(ge=1)] | None = None
    """The number of GPUs of each instance. The default is 1."""
    instance_type: Word | None = None
    """The instance type, as an alternative to `gpuCount`."""
    clusters: Annotated[list[Word], Listed] | None = None
    """The clusters that may run instances. The default is any."""
    regions: Annotated[list[Word], Listed] | None = None
    """The regions that may run instances. The default is any."""
    attributes: Annotated[list[Word], Listed] | None = None
    """The attributes that a cluster must have."""

    min_instances: MinInstances = 0
    """The minimum number of instances."""
    max_instances: MaxInstances | None = None
    """The maximum number of instances. The default is the minimum, or 1 if that is 0."""
    concurrency: Concurrency = 1
    """The maximum number of calls that an instance handles at once."""
    scale_to_zero_after: Span | None = None
    """How long the function may be idle before it scales to zero."""
    startup_timeout: Span | None = None
    """How long an instance may take to become healthy."""
    drain_timeout: Span | None = None
    """How long a stopping instance may take to finish its calls."""
    autoscaling: Autoscaling | None = None
    """The API's `autoscalingConfiguration`."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not (self.command or self.image or self.chart):
            raise Mistake((), "one of command, image and chart is required")
        if self.chart and not self.service:
            raise Mistake(("chart",), "needs service, the name of its Service that takes calls")
        is_process = self.is_local or (self.image or "").startswith(PROCESS_SCHEME)
        for fields, is_refused, why in (
            (("image", "command", "env", "volumes"), self.chart, "cannot be given with chart, which has values"),
            (("service", "values", "chartPolicy"), not self.chart, "is only for a chart"),
            (("directory", "ignore"), not self.is_local, "is only for a command without an image"),
            (("port",), is_process, "is not for a process, which listens on $PORT"),
            (("volumes",), is_process, "is not for a process, which sees its machine's files"),
            (("gpuCount",), self.instance_type, "cannot be given with instanceType, which has its own"),
        ):
            if is_refused and (given := [it for it in fields if it in self.model_dump(exclude_none=True)]):
                raise Mistake((given[0],), why)
        for key in self.env or ():
            if key.startswith("NVCF_") or (is_process and key in PROCESS_VARIABLES):
                raise Mistake(("env", key), "is set by the platform")
        for place, names in ((("llm", "models"), self.llm and self.llm.models), (("secrets",), self.secrets)):
            if names and len(set(names)) < len(names):
                raise Mistake(place, "has a name twice")
        if self.max_instances and self.min_instances > self.max_instances:
            raise Mistake(("minInstances",), "must not be more than maxInstances")
        return self

    @property
    def is_local(self) -> bool:
        """Whether the function is a process whose code is in a local directory."""
        return not (self.image or self.chart)

    def definition(self, image: str | None) -> dict[str, Any]:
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
                "protocol": health.protocol or (Protocol.GRPC if self.path == "/grpc" else Protocol.HTTP),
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
            raise Mistake(("models", unserved[0]), "must be one of llm.models; other downloads go under resources")
        config = {"uris": llm.routes, "routingMethod": llm.routing, "tokenRateLimit": llm.token_limit}
        downloads = {model["name"]: model for model in models}
        return [downloads.get(name, {}) | {"name": name, "llmConfig": config} for name in llm.models]

    def specification(self, gpu: str, instance_type: str) -> dict[str, Any]:
        """Return the API's JSON for the function's one deployment specification."""
        alike = {"clusters", "regions", "attributes", "scale_to_zero_after", "startup_timeout", "drain_timeout"}
        return self.model_dump(include=alike) | {
            "gpu": gpu,
            "instanceType": instance_type,
            "minInstances": self.min_instances,
            "maxInstances": self.max_instances or max(1, self.min_instances),
            "maxRequestConcurrency": self.concurrency,
            "volumes": [{"name": name, "mountPath": path} for name, path in sorted((self.volumes or {}).items())],
            "configuration": self.values,
            "helmValidationPolicy": self.chart_policy,
            "autoscalingConfiguration": self.autoscaling,
        }
