"""The short description of a function, and the same in the API's own words."""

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
    path: Uri = "/health"
    port: Port | None = None
    timeout: Span = timedelta(seconds=10)
    status: Annotated[Integer, Field(ge=200, le=599)] = 200
    protocol: Protocol | None = None


class Llm(Wire):
    models: Annotated[list[Name], Field(min_length=1), Listed]
    routes: Annotated[list[Uri], Field(min_length=1), Listed] = Field(["/v1/chat/completions", "/v1/completions"])
    routing: MethodOrBlank | None = None
    token_limit: TokenRateOrBlank | None = None
    priority: Priority | None = None


class Description(Wire):
    name: definitions.WorkloadName
    description: definitions.Description | None = None
    tags: Annotated[definitions.Tags, Listed] | None = None

    command: Annotated[definitions.Args, BeforeValidator(_joined)] | None = None
    directory: Text | None = None
    ignore: Annotated[list[Text], Listed] | None = None
    image: definitions.Image | None = None
    chart: ChartUrl | None = None
    service: Annotated[str, Field(pattern=r"^[a-z]([a-z0-9-]*[a-z0-9])?$", max_length=63)] | None = None
    values: Values | None = None
    chart_policy: Annotated[ChartPolicy, _short_for("name")] | None = None

    port: Port | None = None
    path: Uri = "/"
    health: Annotated[Health, _short_for("path")] = Health()
    llm: Annotated[Llm, _short_for("models")] | None = None
    rate_limit: Annotated[RateLimit, _short_for("rateLimit")] | None = None

    env: dict[VariableName, Text] | None = None
    secrets: Annotated[list[Annotated[str, Field(max_length=48)]], BeforeValidator(_only_names)] | None = None
    models: list[Artifact] | None = None
    resources: list[Artifact] | None = None
    volumes: dict[VolumeName, str] | None = None
    telemetries: Telemetries | None = None

    gpu: Word = "CPU"
    gpu_count: Annotated[Integer, Field(ge=1)] | None = None
    instance_type: Word | None = None
    clusters: Annotated[list[Word], Listed] | None = None
    regions: Annotated[list[Word], Listed] | None = None
    attributes: Annotated[list[Word], Listed] | None = None

    min_instances: MinInstances = 0
    max_instances: MaxInstances | None = None
    concurrency: Concurrency = 1
    scale_to_zero_after: Span | None = None
    startup_timeout: Span | None = None
    drain_timeout: Span | None = None
    autoscaling: Autoscaling | None = None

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
        """It is a process, whose code is beside the file."""
        return not (self.image or self.chart)

    def definition(self, image: str | None) -> dict[str, Any]:
        """Without its secrets."""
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
